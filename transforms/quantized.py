"""Find the packed matrix behind a constant weight, through whatever transforms have done to that weight."""

import logging
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autodeploy.custom_ops.launch.kernel import HALF_DTYPES
from autodeploy.custom_ops.quantized.scheme import Scheme, dequantize, take_columns
from autodeploy.custom_ops.quantized.slabs import SlabLayout
from autodeploy.custom_ops.take import Take, take
from autodeploy.transforms.graph import argument, call, is_call, value
from autodeploy.transforms.program import Program

aten = torch.ops.aten
log = logging.getLogger("autodeploy")

PACKED = ":packed"  # The graph reads a weight's packed form by its name and this ending.

_NOTABLE_SHARE = 0.1  # Some matrices, such as latent attention's, are always dequantised, and they are small.


class Packed(NamedTuple):
    node: Node
    scheme: Scheme


def as_packed(weight: Node) -> Packed | None:
    """What `weight` is the dequantised form of, if it is. The nodes that this adds die unless they are used."""
    rule = _RULES.get(weight.target) if weight.op == "call_function" else None
    return rule(weight) if rule else None


def kept_packed(program: Program, weight: Node) -> Packed | None:
    """`as_packed`, where the kernels that read slabs can run it."""
    if not _has_kernels(program) or value(weight).dtype != program.dtype:
        return None
    packed = as_packed(weight)
    if packed and SlabLayout(packed.scheme, value(weight).shape[-2], gated=False).obstacle():
        return None
    return packed


def _has_kernels(program: Program) -> bool:
    return program.gpu is not None and program.gpu.capability >= 80 and program.dtype in HALF_DTYPES


def note_dequantized(program: Program) -> None:
    """Say what no transform has kept packed, since that takes up to eight times its size on disk."""
    if not (nodes := program.calls(dequantize)):
        return
    packed = [node for node in program.graph.find_nodes(op="get_attr") if str(node.target).endswith(PACKED)]
    share = sum(value(_source(node)).nbytes for node in nodes) / sum(value(node).nbytes for node in packed)
    largest = max(nodes, key=lambda node: value(node).nbytes)
    if _has_kernels(program):
        layout = SlabLayout(_dequantize(largest).scheme, value(largest).shape[-2], gated=False)
        reason = layout.obstacle() or "no enabled transform takes them packed"
    else:
        reason = "only a GPU from the A100 on keeps them packed, in bfloat16 or float16"
    log.log(
        logging.WARNING if share > _NOTABLE_SHARE else logging.INFO,
        "%d quantised weights, such as %s, are dequantised to %s as they load, since %s.",
        len(nodes),
        min(stored_names(largest)),
        str(program.dtype).removeprefix("torch."),
        reason,
    )


def stored_names(weight: Node) -> set[str]:
    """The names of the model's weights that a constant is made of."""
    if weight.op == "get_attr":
        return {str(weight.target).removesuffix(PACKED)}
    return set().union(*map(stored_names, weight.all_input_nodes))


def storage_of(program: Program, weight: Node) -> Hashable:
    """Weights may be joined if this is equal for them. Otherwise joining would dequantise or round one of them."""
    packed = as_packed(weight)
    scheme = replace(packed.scheme, columns=0, group=_group(packed.scheme), rows=1) if packed else None
    return scheme, stored_names(weight) <= program.fp8_weights


def _group(scheme: Scheme) -> int:
    return scheme.group if scheme.groups > 1 else 0


def _source(node: Node) -> Node:
    return node.all_input_nodes[0]


def _from_end(node: Node, axis: int) -> int:
    """A matrix's rows are axis -2 and its columns -1."""
    return axis % value(node).ndim - value(node).ndim


def _dequantize(node: Node) -> Packed:
    return Packed(_source(node), Scheme.parse(argument(node, "scheme")))


def _take(node: Node) -> Packed | None:
    return _cut(node, Take(_from_end(node, argument(node, "dim")), argument(node, "bounds")))


def _slice(node: Node) -> Packed | None:
    axis = _from_end(node, argument(node, "dim"))
    wanted = slice(argument(node, "start"), argument(node, "end"), argument(node, "step"))
    entries = range(value(_source(node)).shape[axis])[wanted]
    if entries.step == 1:
        return _cut(node, Take(axis, [entries.start, entries.stop]))
    return _reorder(node)


def _cut(node: Node, part: Take) -> Packed | None:
    if not (whole := as_packed(_source(node))):
        return None
    if part.dim == -1:
        return _columns(node, whole, part)
    scheme = whole.scheme.with_rows_cut_at(*part.bounds) if part.dim == -2 else whole.scheme
    return Packed(call(node, take, whole.node, part.dim % value(node).ndim, part.bounds), scheme)


def _columns(before: Node, whole: Packed, part: Take) -> Packed:
    taken = call(before, take_columns, whole.node, str(whole.scheme), part.bounds)
    return Packed(taken, whole.scheme.with_columns(part))


def _reorder(node: Node) -> Packed | None:
    """An op that picks entries of its axis `dim`."""
    axis = _from_end(node, argument(node, "dim"))
    if axis == -1 or not (source := as_packed(_source(node))):
        return None
    return _repeat_on(node, source, keeps_rows=axis != -2)


def _repeat_on(node: Node, source: Packed, keeps_rows: bool) -> Packed:
    moved = call(node, node.target, source.node, *node.args[1:], **node.kwargs)  # type: ignore[arg-type]
    return Packed(moved, source.scheme if keeps_rows else source.scheme.with_rows_cut_at(1))


def _cat(node: Node) -> Packed | None:
    axis = _from_end(node, argument(node, "dim"))
    found = [as_packed(weight) for weight in argument(node, "tensors")]
    pieces = [piece for piece in found if piece]
    kinds = {piece.scheme.with_rows_cut_at(1) for piece in pieces}
    if axis == -1 or len(pieces) < len(found) or len(kinds) != 1:
        return None
    scheme = replace(pieces[0].scheme, rows=math.gcd(*(piece.scheme.rows for piece in pieces)))
    return Packed(call(node, aten.cat.default, [piece.node for piece in pieces], axis), scheme)


def _reshape(node: Node) -> Packed | None:
    source = as_packed(_source(node))
    shape = value(node).shape
    if not source or len(shape) < 2 or source.scheme.columns % shape[-1]:
        return None
    if shape[-1] < source.scheme.columns:
        starts = range(0, source.scheme.columns, shape[-1])
        pieces = [_columns(node, source, Take(-1, [start, start + shape[-1]])) for start in starts]
        if len({piece.scheme for piece in pieces}) != 1:
            return None
        # Each row becomes several, whose scales differ.
        joined = call(node, aten.cat.default, [piece.node for piece in pieces], -1)
        source = Packed(joined, pieces[0].scheme.with_rows_cut_at(1))
    reshaped = call(node, aten.reshape.default, source.node, [*shape[:-1], source.scheme.row_bytes])
    return Packed(reshaped, source.scheme.with_rows_cut_at(shape[-2]))


def _swapped_axes(node: Node) -> set[int]:
    if is_call(node, aten.t.default):
        return {-2, -1}
    if is_call(node, aten.transpose.int, aten.transpose_copy.int):
        return {_from_end(node, argument(node, name)) for name in ("dim0", "dim1")}
    return set()


def _transpose(node: Node) -> Packed | None:
    axes = _swapped_axes(node)
    if -1 in axes:
        # Columns cannot become rows, but two transpositions cancel.
        return as_packed(_source(_source(node))) if _swapped_axes(_source(node)) == axes else None
    source = as_packed(_source(node))
    return source and _repeat_on(node, source, keeps_rows=-2 not in axes)


_RULES: dict[Any, Callable[[Node], Packed | None]] = {
    dequantize: _dequantize,
    take: _take,
    aten.slice.Tensor: _slice,
    aten.index_select.default: _reorder,
    aten.cat.default: _cat,
    aten.reshape.default: _reshape,
    aten.contiguous.default: lambda node: as_packed(_source(node)),
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.transpose_copy.int: _transpose,
}
