"""How an op computes a part of its result from parts of its inputs.

Each rule is an identity, so splitting can never change a result. An op that has no rule for a part is computed whole.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Node

from autodeploy.custom_ops.attention import attention
from autodeploy.custom_ops.causal_conv import causal_conv
from autodeploy.custom_ops.scan import scan
from autodeploy.transforms.graph import TOKENS, argument, is_call, token_axis, value

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Part:
    """The entries of one axis that each rank holds. Knowing all ranks' lets each come to the same decisions."""

    axis: int
    mask: NDArray[np.bool_]  # [ranks, the size of the axis]; of the token axis, the size for one token

    @classmethod
    def even(cls, axis: int, size: int, ranks: int) -> Self:
        """Equal stretches in rank order. Where `size` does not divide, the last overlaps the one before."""
        width = -(-size // ranks)
        offsets = np.arange(size) - np.minimum(np.arange(ranks) * width, size - width)[:, None]
        return cls(axis, (offsets >= 0) & (offsets < width))

    @property
    def size(self) -> int:
        """How many entries a rank holds, or 0 if that differs between them."""
        counts = self.mask.sum(1)
        return int(counts[0]) if (counts == counts[0]).all() else 0

    def on(self, axis: int) -> Self:
        return replace(self, axis=axis)


@dataclass(frozen=True)
class Need:
    """An argument of which only a part is read. Without a part, only its dtype and device are."""

    source: Node
    part: Part | None


class Local(NamedTuple):
    """The call that a rank makes in a node's place. Nodes among its arguments are read whole."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Linear(NamedTuple):
    """The names of a linear layer's arguments, and the axis of its weight that counts outputs."""

    x: str
    weight: str
    bias: str | None
    outputs: int


LINEARS: dict[Any, Linear] = {
    aten.linear.default: Linear("input", "weight", "bias", 0),
    aten.addmm.default: Linear("mat1", "mat2", "self", 1),
    aten.matmul.default: Linear("self", "other", None, 1),
}

Rule = Callable[[Node, Part], Local | None]
_rules: dict[Any, Rule] = {}
_ELEMENTWISE = aten.to.dtype, aten.copy.default, aten.masked_fill.Scalar, aten.zeros_like.default


def local_call(node: Node, part: Part) -> Local | None:
    """The call that gives `part` of the node's result, if there is one."""
    rule = _pointwise if is_pointwise(node) else _rules.get(node.target)
    if part.axis == token_axis(node) and rule not in (_pointwise, _reshape, _reduction, _norm):
        return None  # heads that are folded into the tokens, as for a norm of each
    return rule(node, part) if rule else None


def is_pointwise(node: Node) -> bool:
    return node.target in _ELEMENTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ())


def changed(node: Node, /, **changes: Any) -> Local:
    """The node's call with other values for these arguments. A Part stands for that part of the present value."""
    args, kwargs = list(node.args), dict(node.kwargs)
    names = [declared.name for declared in node.target._schema.arguments]  # type: ignore[union-attr]
    for name, new in changes.items():
        if isinstance(new, Part):
            if (source := argument(node, name)) is None:
                continue
            new = Need(source, new)
        if (index := names.index(name)) < len(args):
            args[index] = new
        else:
            kwargs[name] = new
    return Local(node.target, tuple(args), kwargs)


def _rule(*targets: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(targets, rule))
        return rule

    return register


def _first(node: Node, part: Part, *rest: Any) -> Local:
    """The node's call on a part of its first argument, and on `rest` if that is given."""
    return Local(node.target, (Need(node.all_input_nodes[0], part), *(rest or node.args[1:])), dict(node.kwargs))


def _axis(node: Node, name: str = "dim") -> int:
    """The op's argument that names an axis of its result."""
    return argument(node, name) % value(node).ndim


def _broadcast(source: Any, node: Node, part: Part) -> Any:
    """What `part` of the node reads of an input that is broadcast to its shape."""
    if not isinstance(source, Node) or not isinstance(value(source), torch.Tensor):
        return source
    axis = part.axis - value(node).ndim + value(source).ndim
    return Need(source, part.on(axis)) if axis >= 0 and value(source).shape[axis] > 1 else source


def _pointwise(node: Node, part: Part) -> Local:
    kwargs = {name: _broadcast(given, node, part) for name, given in node.kwargs.items()}
    return Local(node.target, tuple(_broadcast(given, node, part) for given in node.args), kwargs)


@_rule(*LINEARS)
def _columns(node: Node, part: Part) -> Local | None:
    names = LINEARS[node.target]
    if part.axis != value(node).ndim - 1 or value(argument(node, names.weight)).ndim != 2:
        return None
    bias = {names.bias: _broadcast(argument(node, names.bias), node, part)} if names.bias else {}
    return changed(node, **{names.weight: part.on(names.outputs)}, **bias)


def _groups(heads: Part, source: Node) -> Part | None:
    """The heads of `source` that `heads` read, where neighbours share one. Each must serve equally many."""
    counts = heads.mask.reshape(len(heads.mask), value(source).shape[1], -1).sum(2)
    return Part(1, counts > 0) if np.isin(counts, (0, counts.max())).all() else None


@_rule(attention)
def _attention(node: Node, heads: Part) -> Local | None:
    shared = heads.axis == 1 and _groups(heads, argument(node, "key"))
    return changed(node, query=heads, key=shared, value=shared, sinks=heads.on(0)) if shared else None


@_rule(scan)
def _scan(node: Node, heads: Part) -> Local | None:
    if heads.axis != 1:
        return None
    parts = {name: _groups(heads, argument(node, name)) for name in ("query", "key", "value", "step", "decay")}
    return changed(node, **parts, rate=heads.on(0), skip=heads.on(0)) if all(parts.values()) else None


@_rule(causal_conv)
def _causal_conv(node: Node, part: Part) -> Local | None:
    return changed(node, x=part, weight=part.on(0), bias=part.on(0)) if part.axis == 1 else None


@_rule(aten.reshape.default)
def _reshape(node: Node, part: Part) -> Local | None:
    source, ranks = node.all_input_nodes[0], len(part.mask)
    if value(source).shape[: part.axis + 1] == value(node).shape[: part.axis + 1]:
        return _first(node, part, _sized(node, "shape", part))
    was, now = _of_one_token(source), _of_one_token(node)
    if not was or not now:
        return None
    spread = part.mask.reshape(ranks, *(size if axis == part.axis else 1 for axis, size in enumerate(now)))
    held = np.broadcast_to(spread, (ranks, *now)).reshape(ranks, *was)
    for axis in range(len(was)):
        somewhere = held.any(tuple(1 + other for other in range(len(was)) if other != axis), keepdims=True)
        if (held == somewhere).all():
            return _first(node, Part(axis, somewhere.reshape(ranks, -1)), _sized(node, "shape", part))
    return None


def _of_one_token(node: Node) -> list[int] | None:
    """The shape of one token's values, if they lie together."""
    shape, axis = list(value(node).shape), token_axis(node)
    if axis is None or math.prod(shape[:axis]) != 1:
        return None
    return [*shape[:axis], shape[axis] // TOKENS, *shape[axis + 1 :]]


def _sized(node: Node, name: str, part: Part) -> list[Any]:
    """The argument that gives the result's shape, for `part` of it."""
    own = -1 if part.axis == token_axis(node) else part.size
    return [own if axis == part.axis else size for axis, size in enumerate(argument(node, name))]


@_rule(aten.expand.default)
def _expand(node: Node, part: Part) -> Local:
    return changed(node, self=_broadcast(node.args[0], node, part), size=_sized(node, "size", part))


@_rule(aten.new_empty.default, aten.new_zeros.default)
def _new(node: Node, part: Part) -> Local:
    return changed(node, self=Need(node.all_input_nodes[0], None), size=_sized(node, "size", part))


@_rule(aten.transpose.int, aten.transpose_copy.int)
def _transpose(node: Node, part: Part) -> Local:
    a, b = _axis(node, "dim0"), _axis(node, "dim1")
    return _first(node, part.on({a: b, b: a}.get(part.axis, part.axis)))


@_rule(aten.t.default, aten.mT.default)
def _transpose_the_last_two(node: Node, part: Part) -> Local:
    last = value(node).ndim - 1
    return _first(node, part.on({last: max(last - 1, 0), last - 1: last}.get(part.axis, part.axis)))


@_rule(aten.permute.default)
def _permute(node: Node, part: Part) -> Local:
    return _first(node, part.on(argument(node, "dims")[part.axis] % value(node).ndim))


@_rule(aten.unsqueeze.default)
def _unsqueeze(node: Node, part: Part) -> Local:
    return _first(node, part.on(part.axis - (part.axis > _axis(node))))


@_rule(aten.stack.default)
def _stack(node: Node, part: Part) -> Local | None:
    each = part.on(part.axis - (part.axis > _axis(node)))
    return (
        None if part.axis == _axis(node) else changed(node, tensors=[Need(x, each) for x in argument(node, "tensors")])
    )


@_rule(aten.select.int, aten.squeeze.dim)
def _drop_an_axis(node: Node, part: Part) -> Local | None:
    ndim = value(node.all_input_nodes[0]).ndim
    dropped = argument(node, "dim") % ndim
    return _first(node, part.on(part.axis + (part.axis >= dropped))) if ndim > value(node).ndim else None


@_rule(aten.cat.default)
def _cat(node: Node, part: Part) -> Local | None:
    sources = argument(node, "tensors")
    if any(value(source).ndim != value(node).ndim for source in sources):
        return None
    parts = [part] * len(sources)
    if part.axis == _axis(node):
        seams = np.cumsum([value(source).shape[part.axis] for source in sources[:-1]], dtype=int)
        parts = [Part(part.axis, mask) for mask in np.split(part.mask, seams, axis=1)]
    return changed(node, tensors=list(map(Need, sources, parts))) if all(each.size for each in parts) else None


@_rule(aten.slice.Tensor)
def _slice(node: Node, part: Part) -> Local | None:
    bounds = [argument(node, name) for name in ("start", "end", "step")]
    if any(isinstance(bound, Node) for bound in bounds):
        return None
    return _stretch(node.all_input_nodes[0], _axis(node), slice(*bounds), part)


@_rule(operator.getitem)
def _piece(node: Node, part: Part) -> Local | None:
    """A piece of a split is a slice."""
    split: Any = node.args[0]
    if not is_call(split, aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default):
        return None
    axis = argument(split, "dim") % value(node).ndim
    start = sum(piece.shape[axis] for piece in value(split)[: node.args[1]])
    return _stretch(split.args[0], axis, slice(start, start + value(node).shape[axis], 1), part)


def _stretch(source: Node, axis: int, entries: slice, part: Part) -> Local:
    if axis != part.axis:
        return Local(aten.slice.Tensor, (Need(source, part), axis, entries.start, entries.stop, entries.step), {})
    mask = np.zeros((len(part.mask), value(source).shape[axis]), bool)
    mask[:, entries] = part.mask
    return Local(None, (Need(source, Part(axis, mask)),), {})  # no call: what it needs is its result


@_rule(aten.slice_scatter.default)
def _slice_scatter(node: Node, part: Part) -> Local | None:
    return None if part.axis == _axis(node) else changed(node, self=part, src=part)


@_rule(aten.repeat_interleave.self_int)
def _repeat_interleave(node: Node, part: Part) -> Local | None:
    if argument(node, "dim") is None:
        return None
    if part.axis != _axis(node):
        return _first(node, part)
    counts = part.mask.reshape(len(part.mask), -1, argument(node, "repeats")).sum(2)
    even = np.isin(counts, (0, counts.max())).all()
    return changed(node, self=Part(part.axis, counts > 0), repeats=int(counts.max())) if even else None


@_rule(aten.mean.dim, aten.sum.dim_IntList, aten.linalg_vector_norm.default)
def _reduction(node: Node, part: Part) -> Local | None:
    """A reduced axis has one entry, so it is never the one that is split."""
    return _first(node, part) if argument(node, "keepdim") else None


@_rule(aten.layer_norm.default, aten.rms_norm.default)
def _norm(node: Node, part: Part) -> Local | None:
    return _first(node, part) if part.axis < value(node).ndim - len(argument(node, "normalized_shape")) else None


@_rule(aten.constant_pad_nd.default, aten.pad.default)
def _pad(node: Node, part: Part) -> Local | None:
    return _first(node, part) if part.axis < value(node).ndim - len(argument(node, "pad")) // 2 else None
