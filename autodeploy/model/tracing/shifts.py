"""Turn token shifts and causal convolutions into our `causal_conv` op, which keeps its history for each sequence.

Models write these by slicing, padding and joining along the token axis, in many orders. So each tensor on the way is
described as a `_Span` of a tensor that has one entry for each token. Once a span is as long as the sequence again and
reads no later token, it is a delay of that tensor. Spans that never get there are left for the gate to refuse.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from autodeploy.custom_ops.recurrent.causal_conv import causal_conv
from autodeploy.model.tracing.axes import NEAR, family, graph_input, long_axes, permutation, permute, tensors
from autodeploy.model.tracing.evaluate import Evaluator, NotComputableError
from autodeploy.model.tracing.token_wise import is_elementwise
from autodeploy.transforms.graph import TOKENS, argument, call, constants, is_call, reshape, value

aten = torch.ops.aten


class _Span(NamedTuple):
    """Entry i along the token axis is that of token `i + offset` in `whole`, or zero before the first token."""

    whole: Node
    offset: int = 0
    known: int = 0  # That holds only for the entries before `tokens + known`. Later ones depend on the length.


class _NotAShiftError(Exception):
    pass


def recognize_shifts(graph: Graph, buffers: Mapping[str, Tensor]) -> None:
    finder = _Finder(graph, buffers)
    for node in list(graph.nodes):
        if node.op == "call_function" and tensors(node) and len(long_axes(tensors(node)[0])) == 1:
            try:
                finder.visit(node)
            except (_NotAShiftError, RuntimeError):  # torch raises that for an op that is tied to its input's length.
                continue


def _axis(node: Node) -> int:
    axes = long_axes(tensors(node)[0]) if tensors(node) else []
    if len(axes) != 1:
        raise _NotAShiftError
    return axes[0]


def _surplus(node: Node) -> int:
    """How many more entries than tokens the node has."""
    return tensors(node)[0].shape[_axis(node)] - TOKENS


def _fixed(number: object) -> int:
    if not isinstance(number, int):
        raise _NotAShiftError
    return number


def _is_along_tokens(node: Node, dim: int) -> bool:
    return dim % tensors(node)[0].ndim == _axis(node)


class _Finder:
    def __init__(self, graph: Graph, buffers: Mapping[str, Tensor]) -> None:
        self._buffers = buffers
        self._positions = graph_input(graph, "positions")
        self._tokens = graph_input(graph, "tokens")
        self._constant = constants(graph)
        self._spans: dict[Node, _Span] = {}
        self._rules: dict[str, Callable[[Node], _Span | None]] = {
            "slice": self._slice,
            "narrow": self._slice,
            "pad": self._pad,
            "constant_pad_nd": self._pad,
            "cat": self._cat,
            "concat": self._cat,
            "slice_scatter": self._scatter,
            "select_scatter": self._scatter,
            "roll": self._roll,
            "conv1d": self._convolution,
            "unfold": self._unfold,
        }

    def visit(self, node: Node) -> None:
        if node in self._constant:
            return
        rule = self._rules.get(family(node))
        span = (rule(node) if rule else None) or self._other_op(node)
        if span is None:
            return
        span = span._replace(known=min(span.known, _surplus(node), -span.offset))
        if _surplus(node) == 0 and span.known == 0:
            node.replace_all_uses_with(self._delay(node, span.whole, -span.offset))
        else:
            self._spans[node] = span

    def _span(self, node: Node) -> _Span:
        if node in self._spans:
            return self._spans[node]
        if _surplus(node):
            raise _NotAShiftError
        return _Span(node)

    def _slice(self, node: Node) -> _Span | None:
        """x[:, start:end]"""
        if not _is_along_tokens(node, argument(node, "dim")):
            return None
        source = node.all_input_nodes[0]
        start = argument(node, "start")
        start, _, _ = slice(value(start) if isinstance(start, Node) else start, None).indices(TOKENS + _surplus(source))
        if start > NEAR or (family(node) == "slice" and argument(node, "step") != 1):
            raise _NotAShiftError
        if start and (span := self._within_head(node, source, start)):
            return span
        whole, offset, known = self._span(source)
        return _Span(whole, offset + start, known - start)

    def _within_head(self, node: Node, joined: Node, start: int) -> _Span | None:
        """torch.cat([head, x], 1)[:, start:], where only some of a constant head is cut off"""
        if family(joined) not in ("cat", "concat") or joined not in self._spans:
            return None
        axis = _axis(joined)
        head, *others = argument(joined, "tensors")
        if len(others) != 1 or not _is_along_tokens(joined, argument(joined, "dim")) or head not in self._constant:
            return None
        left = value(head).shape[axis] - start
        if left < 0 or _is_zero(head):
            return None
        rest = self._span(others[0])
        if not left:
            return rest
        kept = call(node, aten.slice.Tensor, head, axis, start)
        self._constant.add(kept)
        return self._prepend(node, rest, left, self._head(node, kept, left))

    def _pad(self, node: Node) -> _Span | None:
        """F.pad(x, (0, 0, left, right))"""
        pads = list(argument(node, "pad"))
        first = 2 * (value(node).ndim - 1 - _axis(node))
        if not any(pads[first : first + 2]):
            return None
        left, _ = map(_fixed, pads[first : first + 2])
        if any(pads[:first] + pads[first + 2 :]):
            raise _NotAShiftError
        span = self._span(node.all_input_nodes[0])
        fill = argument(node, "value")
        mode = argument(node, "mode") if family(node) == "pad" else "constant"
        if mode != "constant" and not (mode == "replicate" and left == 1 and span.offset == 0):
            raise _NotAShiftError
        if left > 0 and mode == "replicate":
            return self._prepend(node, span, left, span.whole)
        if left > 0 and fill:
            return self._prepend(node, span, left, call(node, aten.full_like.default, span.whole, fill))
        return self._prepend_zeros(node, span, left)

    def _cat(self, node: Node) -> _Span | None:
        """torch.cat([head, x[:, :-k]], 1)"""
        if not _is_along_tokens(node, argument(node, "dim")):
            return None
        *heads, rest = argument(node, "tensors")
        if (
            any(long_axes(value(head)) or not value(head).numel() for head in heads)
            or value(rest).dtype != value(node).dtype
        ):
            raise _NotAShiftError
        span = self._span(rest)
        for head in reversed(heads):
            count = value(head).shape[_axis(node)]
            if _is_zero(head):
                span = self._prepend_zeros(node, span, count)
            else:
                span = self._prepend(node, span, count, self._head(node, head, count))
        return span

    def _scatter(self, node: Node) -> _Span | None:
        """shifted[:, k:] = x[:, :-k], or shifted[:, :k] = 0"""
        if not _is_along_tokens(node, argument(node, "dim")):
            return None
        base, written = node.args[:2]
        assert isinstance(base, Node) and isinstance(written, Node)
        is_slice = family(node) == "slice_scatter"
        start = _fixed(argument(node, "start" if is_slice else "index") or 0)
        if base in self._spans or _surplus(base) or start < 0 or (is_slice and argument(node, "step") != 1):
            raise _NotAShiftError
        if long_axes(value(written)):
            if _surplus(written) != -start:
                raise _NotAShiftError
            return self._prepend(node, self._span(written), start, base)
        if start:
            raise _NotAShiftError
        count = value(written).shape[_axis(node)] if is_slice else 1
        head = self._head(node, written, count if is_slice else None)
        # x.roll(k, 1) brings the last tokens to the front, which is harmless where those are overwritten.
        if is_call(base, aten.roll.default) and len(dims := argument(base, "dims")) == 1:
            [steps] = argument(base, "shifts")
            if _is_along_tokens(base, dims[0]) and 0 < _fixed(steps) <= count:
                base = self._delay(node, base.all_input_nodes[0], steps)
        return _Span(self._first_tokens_from(node, head, count, base))

    def _roll(self, node: Node) -> _Span | None:
        """x.roll(k, 1) * (torch.arange(tokens) >= k)[:, None], or the same with `where` or `masked_fill`"""
        dims = argument(node, "dims")
        if len(dims) != 1 or not _is_along_tokens(node, dims[0]):
            return None
        steps = _fixed(argument(node, "shifts")[0])
        if steps < 1 or _surplus(node) or not all(self._drops_first(user, node, steps) for user in node.users):
            raise _NotAShiftError
        whole, offset, known = self._span(node.all_input_nodes[0])
        return _Span(whole, offset - steps, known + steps)

    def _drops_first(self, user: Node, rolled: Node, count: int) -> bool:
        """Whether the op's result ignores the first entries of `rolled`, by a mask that is made from positions."""
        if is_call(user, aten.mul.Tensor) and len(user.all_input_nodes) == 2:
            [mask] = set(user.all_input_nodes) - {rolled}
            dropped = False
        elif family(user) == "masked_fill" and user.args[0] is rolled:
            mask = argument(user, "mask")
            dropped = True
        elif family(user) == "where" and user.args[1:].count(rolled) == 1:
            mask = user.all_input_nodes[0]
            dropped = user.args[2] is rolled
        else:
            return False
        try:
            lengths = (count + 1, 2 * count + 7)
            masks = [Evaluator(self._buffers, length).whole(mask).movedim(_axis(mask), 0) for length in lengths]
        except NotComputableError:
            return False
        return all((each[:count].bool() == dropped).all() for each in masks)

    def _convolution(self, node: Node) -> _Span | None:
        """F.conv1d(x, weight, bias, padding=padding, dilation=dilation, groups=groups)"""
        x, weight, bias = (argument(node, name) for name in ("input", "weight", "bias"))
        padding, [dilation], groups = (argument(node, name) for name in ("padding", "dilation", "groups"))
        outputs, inputs, taps = value(weight).shape
        if not _is_along_tokens(node, -1) or (taps == 1 and _surplus(node) == _surplus(x)):
            return None
        history = (taps - 1) * dilation
        is_fixed = weight in self._constant and (bias is None or bias in self._constant)
        if list(argument(node, "stride")) != [1] or not is_fixed or not history:
            raise _NotAShiftError
        # Heads that share a convolution come as a batch, which is the same as more groups.
        if (batch := math.prod(value(x).shape[:-2])) > 1:
            weight = call(node, aten.repeat.default, weight, [batch, 1, 1])
            bias = bias and call(node, aten.repeat.default, bias, [batch])
            outputs *= batch
            groups *= batch
        left = {"valid": 0, "same": history // 2}[padding] if isinstance(padding, str) else padding[0]
        whole, offset, known = self._prepend_zeros(node, self._span(x), left)
        # An entry of the result belongs to the token under the kernel's last tap.
        whole, offset, known = self._from_first_token(node, _Span(whole, offset + history, known - history))
        rows = call(node, aten.transpose.int, reshape(node, whole, (groups * inputs, TOKENS)), 0, 1)
        if inputs == 1 and outputs == groups:
            filters = reshape(node, weight, (outputs, taps))
            result = call(node, causal_conv, rows, filters, bias, self._positions, dilation=dilation, silu=False)
        else:
            delayed = [self._delay(node, rows, dilation * back) for back in reversed(range(taps))]
            result = _grouped_linear(node, call(node, aten.stack.default, delayed, 2), weight, bias, groups)
        columns = call(node, aten.transpose.int, result, 0, 1)
        return _Span(reshape(node, columns, (*value(node).shape[:-1], TOKENS)), offset, known)

    def _unfold(self, node: Node) -> _Span | None:
        """x.unfold(1, size, 1)"""
        source = node.all_input_nodes[0]
        if not _is_along_tokens(source, argument(node, "dimension")):
            return None
        if argument(node, "step") != 1:
            raise _NotAShiftError
        (whole, offset, known) = self._span(source)
        history = argument(node, "size") - 1
        delayed = [self._delay(node, whole, back) for back in range(history, -1, -1)]
        return _Span(call(node, aten.stack.default, delayed, -1), offset + history, known - history)

    def _other_op(self, node: Node) -> _Span | None:
        """The same op on the whole tensors. The gate then checks that it keeps the tokens apart."""
        sources = [source for source in node.all_input_nodes if source not in self._constant]
        if not _surplus(node) or not sources or any(source not in self._spans for source in sources):
            return None
        if any(_surplus(source) != _surplus(node) for source in sources):
            return None
        spans = [self._spans[source] for source in sources]
        keeps_zeros = permutation(node) or family(node) in ("reshape", "unsqueeze", "squeeze", "to")
        offset = spans[0].offset if keeps_zeros else max(0, *(span.offset for span in spans))
        wholes = {
            source: self._delay(node, span.whole, offset - span.offset)
            for source, span in zip(sources, spans, strict=True)
        }
        if family(node) == "reshape":
            shape = list(value(node).shape)
            shape[_axis(node)] = TOKENS
            whole = reshape(node, wholes[sources[0]], shape)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: wholes.get(source, source))
            assert callable(node.target)
            whole = call(node, node.target, *args, **kwargs)
        return _Span(whole, offset, min(span.known for span in spans))

    def _prepend_zeros(self, before: Node, span: _Span, count: int) -> _Span:
        whole, offset, known = span
        if count > 0 and offset > 0:  # The tokens that were cut off must not come back.
            zeros = call(before, aten.zeros_like.default, whole)
            whole = self._first_tokens_from(before, zeros, offset, whole)
        return _Span(whole, offset - count, known + count)

    def _prepend(self, before: Node, span: _Span, count: int, head: Node) -> _Span:
        """The first `count` entries of `head`, and then the span."""
        whole, offset, known = span
        if offset > count:
            raise _NotAShiftError
        rest = self._delay(before, whole, count - offset)
        return _Span(self._first_tokens_from(before, head, count, rest), 0, known + count)

    def _from_first_token(self, before: Node, span: _Span) -> _Span:
        """The same span with no entries before the first token, for an op that would not keep those at zero."""
        if span.offset >= 0:
            return span
        return _Span(self._delay(before, span.whole, -span.offset), 0, span.known)

    def _head(self, before: Node, head: Node, count: int | None) -> Node:
        """A tensor that starts with `head`, which is a constant or is made from the first tokens.

        `head` broadcasts to `count` entries. With None it is one entry, and has no token axis.
        """
        has_axis = count is not None
        axis = _axis(before)
        if head in self._constant:
            if not has_axis and value(head).ndim > value(before).ndim - 1 - axis:
                return call(before, aten.unsqueeze.default, head, axis - value(before).ndim)
            dim = axis - value(before).ndim
            if not has_axis or value(head).ndim < -dim or value(head).shape[dim] == 1:
                return head
            rows = call(before, aten.clamp.default, self._positions, None, value(head).shape[dim] - 1)
            return call(before, aten.index_select.default, head, dim, rows)
        if family(head) in ("copy", "fill"):
            written = head.args[1]
            if isinstance(written, Node):
                return self._head(before, written, count)
            return call(before, aten.full_like.default, before.args[0], written)
        if is_elementwise(head):
            args, kwargs = map_arg((head.args, head.kwargs), lambda source: self._head(before, source, count))
            assert callable(head.target)
            return call(before, head.target, *args, **kwargs)
        if family(head) == ("slice" if has_axis else "select"):
            source = head.all_input_nodes[0]
            from_start = not argument(head, "start" if has_axis else "index")
            is_plain = not has_axis or argument(head, "step") == 1
            is_aligned = value(source).ndim == value(before).ndim and _axis(source) == axis
            if from_start and is_plain and is_aligned and _is_along_tokens(source, argument(head, "dim")):
                span = self._span(source)
                # x[:, :1] may broadcast over several entries, which would then all be the first token's.
                if span.offset == 0 and (not has_axis or value(head).shape[axis] == count):
                    return span.whole
        raise _NotAShiftError

    def _first_tokens_from(self, before: Node, head: Node, count: int, rest: Node) -> Node:
        """torch.where(positions < count, head, rest)"""
        shape = [size if axis == _axis(rest) else 1 for axis, size in enumerate(value(rest).shape)]
        is_first = reshape(before, call(before, aten.lt.Scalar, self._positions, count), shape)
        if value(head).dtype != value(rest).dtype:
            head = call(before, aten.to.dtype, head, value(rest).dtype)
        return call(before, aten.where.self, is_first, head, rest)

    def _delay(self, before: Node, whole: Node, count: int) -> Node:
        """Each token gets the entries of the token `count` places back: a convolution with the taps 1 and 0."""
        if not count:
            return whole
        if not isinstance(value(whole), torch.Tensor):
            raise _NotAShiftError
        dtype = value(whole).dtype
        if not dtype.is_floating_point:
            # The state is in float32, which holds any token id exactly, but not any integer.
            if dtype.is_complex:
                raise _NotAShiftError
            if dtype.itemsize > 2 and _unviewed(whole) is not self._tokens:
                return self._delay_in_pieces(before, whole, count)
            delayed = self._delay(before, call(before, aten.to.dtype, whole, torch.float32), count)
            return call(before, aten.to.dtype, delayed, dtype)
        axis = _axis(whole)
        order = list(range(value(whole).ndim))
        if any(size > 1 for size in value(whole).shape[:axis]):
            order[0] = axis
            order[axis] = 0
        moved = permute(before, whole, order)
        channels = value(whole).numel() // TOKENS
        taps = call(before, aten.eye.m, 1, 2, dtype=dtype, device=torch.device("cpu"))
        filters = call(before, aten.repeat.default, taps, [channels, 1])
        rows = reshape(before, moved, (TOKENS, channels))
        delayed = call(before, causal_conv, rows, filters, None, self._positions, dilation=count, silu=False)
        return permute(before, reshape(before, delayed, value(moved).shape), order)

    def _delay_in_pieces(self, before: Node, integers: Node, count: int) -> Node:
        """Wide integers, such as a hash of token ids, go through the state 16 bits at a time."""
        do = partial(call, before)
        dtype = value(integers).dtype
        result = None
        for first_bit in range(0, 8 * dtype.itemsize, 16):
            piece = do(aten.to.dtype, do(aten.__rshift__.Scalar, integers, first_bit), torch.int16)
            delayed = do(aten.bitwise_and.Scalar, do(aten.to.dtype, self._delay(before, piece, count), dtype), 0xFFFF)
            placed = do(aten.__lshift__.Scalar, delayed, first_bit)
            result = do(aten.bitwise_or.Tensor, result, placed) if result else placed
        assert result
        return result


def _grouped_linear(before: Node, x: Node, weight: Node, bias: Node | None, groups: int) -> Node:
    """A convolution's product for x of [tokens, channels, taps]."""
    outputs, inputs, taps = value(weight).shape
    if groups == 1:
        rows = reshape(before, x, (TOKENS, inputs * taps))
        return call(before, aten.linear.default, rows, reshape(before, weight, (outputs, inputs * taps)), bias)
    rows = reshape(before, x, (TOKENS, groups, inputs * taps))
    filters = reshape(before, weight, (groups, outputs // groups, inputs * taps))
    result = reshape(before, call(before, aten.einsum.default, "tgi,goi->tgo", [rows, filters]), (TOKENS, outputs))
    return call(before, aten.add.Tensor, result, bias) if bias else result


def _is_zero(node: Node) -> bool:
    node = _unviewed(node)
    return family(node) == "zeros" or (family(node) == "full" and argument(node, "fill_value") == 0)


def _unviewed(node: Node) -> Node:
    while family(node) in ("reshape", "unsqueeze", "squeeze", "expand", "to"):
        node = node.all_input_nodes[0]
    return node
