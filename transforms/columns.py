"""Follow values through ops that only move them."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.transforms.graph import TOKENS, is_call, token_axis, value

aten = torch.ops.aten

_MOVES = (
    aten.cat.default,
    aten.chunk.default,
    aten.repeat_interleave.self_int,
    aten.reshape.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.squeeze.dim,
    aten.t.default,
    aten.transpose.int,
    aten.unsqueeze.default,
)


class Columns(NamedTuple):
    """For each of a token's values, its place among that token's values in `source`."""

    source: Node
    places: list[int]

    @property
    def in_order(self) -> bool:
        """Whether they are all of the source's, in its order."""
        return self.places == list(range(value(self.source).numel() // TOKENS))


def columns(node: Node) -> Columns | None:
    """Where `node`'s values come from, if that is one node, and both hold their tokens one after the other."""
    source, *others = _sources(node)
    if others or token_axis(source) is None:
        return None
    shape = torch.Size(size // TOKENS * 2 if size % TOKENS == 0 else size for size in value(source).shape)

    def run(step: Node) -> Tensor:
        """On the places of two tokens."""
        if step is source:
            return torch.arange(shape.numel(), device="cpu").view(shape)
        return step.target(*map_arg(step.args, run), **step.kwargs)  # type: ignore[operator]

    first, second = run(node).flatten().tensor_split(2)
    return Columns(source, first.tolist()) if second.equal(first + shape.numel() // 2) else None


def _sources(node: Node) -> set[Node]:
    mover = node.args[0] if is_call(node, operator.getitem) else node
    return set().union(*map(_sources, node.all_input_nodes)) if is_call(mover, *_MOVES) else {node}
