"""Follow a part through the ops that only move, repeat or fill in values."""

import math
import operator
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from autodeploy.transforms.graph import TOKENS, argument, is_call, token_axis, value
from autodeploy.transforms.shard.parts import Local, Need, Part, Rules, broadcast_need, changed, on_first_input

aten = torch.ops.aten
MOVES = Rules()


@MOVES.of(aten.reshape.default)
def _reshape(node: Node, part: Part) -> Local | None:
    source = node.all_input_nodes[0]
    ranks = len(part.mask)
    if value(source).shape[: part.axis + 1] == value(node).shape[: part.axis + 1]:
        return on_first_input(node, part, _sized(node, "shape", part))
    was = _of_one_token(source)
    now = _of_one_token(node)
    if not was or not now:
        return None
    spread = part.mask.reshape(ranks, *(size if axis == part.axis else 1 for axis, size in enumerate(now)))
    held = np.broadcast_to(spread, (ranks, *now)).reshape(ranks, *was)
    for axis in range(len(was)):
        somewhere = held.any(tuple(1 + other for other in range(len(was)) if other != axis), keepdims=True)
        if (held == somewhere).all():
            return on_first_input(node, Part(axis, somewhere.reshape(ranks, -1)), _sized(node, "shape", part))
    return None


def _of_one_token(node: Node) -> list[int] | None:
    """The shape of one token's values, if they lie together."""
    shape = list(value(node).shape)
    axis = token_axis(node)
    if axis is None or math.prod(shape[:axis]) != 1:
        return None
    return [*shape[:axis], shape[axis] // TOKENS, *shape[axis + 1 :]]


def _sized(node: Node, name: str, part: Part) -> list[Any]:
    """The argument that gives the result's shape, for `part` of it."""
    own = -1 if part.axis == token_axis(node) else part.size
    return [own if axis == part.axis else size for axis, size in enumerate(argument(node, name))]


@MOVES.of(aten.expand.default)
def _expand(node: Node, part: Part) -> Local:
    return changed(node, self=broadcast_need(node.args[0], node, part), size=_sized(node, "size", part))


@MOVES.of(aten.new_empty.default, aten.new_zeros.default)
def _new(node: Node, part: Part) -> Local:
    return changed(node, self=Need(node.all_input_nodes[0], None), size=_sized(node, "size", part))


@MOVES.of(aten.transpose.int, aten.transpose_copy.int)
def _transpose(node: Node, part: Part) -> Local:
    a = _axis(node, "dim0")
    b = _axis(node, "dim1")
    return on_first_input(node, part.on({a: b, b: a}.get(part.axis, part.axis)))


@MOVES.of(aten.t.default, aten.mT.default)
def _transpose_the_last_two(node: Node, part: Part) -> Local:
    last = value(node).ndim - 1
    return on_first_input(node, part.on({last: max(last - 1, 0), last - 1: last}.get(part.axis, part.axis)))


@MOVES.of(aten.permute.default)
def _permute(node: Node, part: Part) -> Local:
    return on_first_input(node, part.on(argument(node, "dims")[part.axis] % value(node).ndim))


@MOVES.of(aten.unsqueeze.default)
def _unsqueeze(node: Node, part: Part) -> Local:
    return on_first_input(node, part.on(part.axis - (part.axis > _axis(node))))


@MOVES.of(aten.stack.default)
def _stack(node: Node, part: Part) -> Local | None:
    each = part.on(part.axis - (part.axis > _axis(node)))
    return (
        None if part.axis == _axis(node) else changed(node, tensors=[Need(x, each) for x in argument(node, "tensors")])
    )


@MOVES.of(aten.select.int, aten.squeeze.dim)
def _drop_an_axis(node: Node, part: Part) -> Local | None:
    ndim = value(node.all_input_nodes[0]).ndim
    dropped = argument(node, "dim") % ndim
    return on_first_input(node, part.on(part.axis + (part.axis >= dropped))) if ndim > value(node).ndim else None


@MOVES.of(aten.cat.default)
def _cat(node: Node, part: Part) -> Local | None:
    sources = argument(node, "tensors")
    if any(value(source).ndim != value(node).ndim for source in sources):
        return None
    parts = [part] * len(sources)
    if part.axis == _axis(node):
        seams = np.cumsum([value(source).shape[part.axis] for source in sources[:-1]], dtype=int)
        parts = [Part(part.axis, mask) for mask in np.split(part.mask, seams, axis=1)]
    return changed(node, tensors=list(map(Need, sources, parts))) if all(each.size for each in parts) else None


@MOVES.of(aten.slice.Tensor)
def _slice(node: Node, part: Part) -> Local | None:
    bounds = [argument(node, name) for name in ("start", "end", "step")]
    if any(isinstance(bound, Node) for bound in bounds):
        return None
    return _stretch(node.all_input_nodes[0], _axis(node), slice(*bounds), part)


@MOVES.of(operator.getitem)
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


@MOVES.of(aten.slice_scatter.default)
def _slice_scatter(node: Node, part: Part) -> Local | None:
    return None if part.axis == _axis(node) else changed(node, self=part, src=part)


@MOVES.of(aten.repeat_interleave.self_int)
def _repeat_interleave(node: Node, part: Part) -> Local | None:
    if argument(node, "dim") is None:
        return None
    if part.axis != _axis(node):
        return on_first_input(node, part)
    counts = part.mask.reshape(len(part.mask), -1, argument(node, "repeats")).sum(2)
    even = np.isin(counts, (0, counts.max())).all()
    return changed(node, self=Part(part.axis, counts > 0), repeats=int(counts.max())) if even else None


@MOVES.of(aten.constant_pad_nd.default, aten.pad.default)
def _pad(node: Node, part: Part) -> Local | None:
    return on_first_input(node, part) if part.axis < value(node).ndim - len(argument(node, "pad")) // 2 else None


def _axis(node: Node, name: str = "dim") -> int:
    """The op's argument that names an axis of its result."""
    return argument(node, name) % value(node).ndim
