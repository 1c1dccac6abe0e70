"""Compute the parts of a graph that depend only on positions, such as masks, for a sequence of a given length.

A mask for a million tokens would not fit in memory. So `at` computes only the entries that it is asked for, by passing
their indices back through each op to its inputs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.model.tracing.axes import family, permutation, size_at, tensors
from autodeploy.model.tracing.token_wise import is_elementwise
from autodeploy.transforms.graph import argument, value

Index = Sequence[Tensor]  # One tensor for each axis. They broadcast against one another.

_MOST_ENTRIES = 2**24
_ZERO = torch.tensor(0)
_FILLS = {"zeros": 0, "ones": 1, "empty": math.nan}


class NotComputableError(Exception):
    """The value depends on more than positions and buffers. The message completes "It depends on ..."."""


class Evaluator:
    def __init__(self, buffers: Mapping[str, Tensor], length: int) -> None:
        self.length = length
        self.given: dict[Node, Tensor] = {}  # These nodes are taken to have this value in every entry.
        self.skipped: dict[Node, Node] = {}  # These nodes are taken to equal another.
        self._buffers = buffers
        self._wholes: dict[Node, Any] = {}

    def shape(self, node: Node) -> list[int]:
        return [size_at(size, self.length) for size in value(node).shape]

    def whole(self, node: Node) -> Any:
        if node not in self._wholes:
            self._wholes[node] = self._compute(node)
        return self._wholes[node]

    def _compute(self, node: Node) -> Any:
        if node.op == "get_attr":
            if node.target not in self._buffers:
                raise NotComputableError(f"the weight {node.target}")
            return self._buffers[str(node.target)]
        if node.op == "placeholder":
            if node.target != "positions":
                raise NotComputableError("the tokens")
            return torch.arange(self.length, dtype=value(node).dtype)
        if family(node) == "sym_size":
            return self.shape(node.all_input_nodes[0])[argument(node, "dim")]
        if (fill := self._fill(node)) is not None:
            return fill.expand(self.shape(node))
        args, kwargs = map_arg((node.args, node.kwargs), self.whole)
        if any(self._is_too_large(result) for result in tensors(node)):
            raise NotComputableError(f"{node.target}, which cannot be computed for {self.length:,} tokens")
        if family(node) == "reshape":
            return self.whole(node.all_input_nodes[0]).reshape(self.shape(node))
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _is_too_large(self, example: Tensor) -> bool:
        entries = math.prod(size_at(size, self.length) for size in example.shape)
        return entries > _MOST_ENTRIES and entries != example.numel()

    def at(self, node: Node, index: Index) -> Tensor:
        """`whole(node)[index]`, or something that broadcasts to that. The node broadcasts against `index` too."""
        if node in self.given:
            return self.given[node]
        if node in self.skipped:
            return self.at(self.skipped[node], index)
        shape = self.shape(node)
        own = index[len(index) - len(shape) :]
        index = [_ZERO if size == 1 else entry for size, entry in zip(shape, own, strict=True)]
        if node.op == "placeholder" and node.target == "positions":
            return index[0].to(value(node).dtype)
        if (fill := self._fill(node)) is not None:
            return fill
        if order := permutation(node):
            return self.at(node.all_input_nodes[0], [index[order.index(axis)] for axis in range(len(order))])
        if rule := _RULES.get(family(node)):
            return rule(self, node, index)
        if is_elementwise(node):
            return self._elementwise(node, index)
        return self.whole(node)[tuple(index)]

    def number(self, node: Node, name: str) -> Any:
        """An argument that is a number, which may depend on the length."""
        given = argument(node, name)
        return self.whole(given) if isinstance(given, Node) else given

    def _fill(self, node: Node) -> Tensor | None:
        kind = family(node).removeprefix("new_").removesuffix("_like")
        if kind != "full" and kind not in _FILLS:
            return None
        fill = self.number(node, "fill_value") if kind == "full" else _FILLS[kind]
        return torch.tensor(fill, dtype=torch.float64).to(value(node).dtype)

    def _elementwise(self, node: Node, index: Index) -> Tensor:
        def entries(source: Node) -> Any:
            return self.at(source, index) if tensors(source) else self.whole(source)

        args, kwargs = map_arg((node.args, node.kwargs), entries)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        # Only `given` values are in float64, and they must not be rounded.
        return result if result.dtype == torch.float64 else result.to(value(node).dtype)


def _same_entries(evaluator: Evaluator, node: Node, index: Index) -> Tensor:
    return evaluator.at(node.all_input_nodes[0], index)


def _copy(evaluator: Evaluator, node: Node, index: Index) -> Tensor:
    return evaluator.at(argument(node, "src"), index).to(value(node).dtype)


def _reshape(evaluator: Evaluator, node: Node, index: Index) -> Tensor:
    source = node.all_input_nodes[0]
    old_shape = evaluator.shape(source)
    old = [size for size in old_shape if size != 1]
    new = [(size, entry) for size, entry in zip(evaluator.shape(node), index, strict=True) if size != 1]
    # The last axes mostly stay as they are. Leaving them out of the arithmetic keeps the indices small.
    entries: list[Tensor] = []
    while old and old[-1] == new[-1][0]:
        old.pop()
        entries.append(new.pop()[1])
    flat = _ZERO
    for size, entry in new:
        flat = flat * size + entry
    for size in reversed(old):
        entries.append(flat % size)
        flat = flat // size
    return evaluator.at(source, [_ZERO if size == 1 else entries.pop() for size in old_shape])


def _repeat(evaluator: Evaluator, node: Node, index: Index) -> Tensor:
    source = node.all_input_nodes[0]
    shape = evaluator.shape(source)
    own = index[len(index) - len(shape) :]
    return evaluator.at(source, [entry % size for size, entry in zip(shape, own, strict=True)])


def _slice(evaluator: Evaluator, node: Node, index: Index) -> Tensor:
    source = node.all_input_nodes[0]
    dim = argument(node, "dim")
    start, _, _ = slice(evaluator.number(node, "start"), None).indices(evaluator.shape(source)[dim])
    moved = list(index)
    moved[dim] = start + index[dim] * evaluator.number(node, "step")
    return evaluator.at(source, moved)


def _select(evaluator: Evaluator, node: Node, index: Index) -> Tensor:
    source = node.all_input_nodes[0]
    dim = argument(node, "dim") % value(source).ndim
    chosen = torch.tensor(evaluator.number(node, "index") % evaluator.shape(source)[dim])
    return evaluator.at(source, [*index[:dim], chosen, *index[dim:]])


def _index_select(evaluator: Evaluator, node: Node, index: Index) -> Tensor:
    dim = argument(node, "dim")
    moved = list(index)
    moved[dim] = evaluator.at(argument(node, "index"), [index[dim]]).long()
    return evaluator.at(node.all_input_nodes[0], moved)


def _index(evaluator: Evaluator, node: Node, index: Index) -> Tensor:
    """source[:, rows, columns, :]"""
    source = node.all_input_nodes[0]
    indices = argument(node, "indices")
    first = next(axis for axis, each in enumerate(indices) if each is not None)
    if None in indices[first:]:
        return evaluator.whole(node)[tuple(index)]
    end = len(index) - (value(source).ndim - len(indices))
    sizes = evaluator.shape(source)[first:]
    looked_up = [
        evaluator.at(each, index[first:end]).long() % size for each, size in zip(indices[first:], sizes, strict=False)
    ]
    return evaluator.at(source, [*index[:first], *looked_up, *index[end:]])


def _arange(evaluator: Evaluator, node: Node, index: Index) -> Tensor:
    bounds: Any = map_arg(node.args, evaluator.whole)
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    return (start + index[0].double() * step).to(value(node).dtype)


def _eye(evaluator: Evaluator, node: Node, index: Index) -> Tensor:
    return (index[0] == index[1]).to(value(node).dtype)


def _triangle(evaluator: Evaluator, node: Node, index: Index) -> Tensor:
    above = index[-1] - index[-2] - evaluator.number(node, "diagonal")
    entries = evaluator.at(node.all_input_nodes[0], index)
    return torch.where(above <= 0 if family(node) == "tril" else above >= 0, entries, entries.new_zeros(()))


_RULES: dict[str, Callable[[Evaluator, Node, Index], Tensor]] = {
    "arange": _arange,
    "broadcast_to": _same_entries,
    "copy": _copy,
    "expand": _same_entries,
    "expand_as": _same_entries,
    "eye": _eye,
    "index": _index,
    "index_select": _index_select,
    "repeat": _repeat,
    "reshape": _reshape,
    "select": _select,
    "slice": _slice,
    "squeeze": _reshape,
    "tril": _triangle,
    "triu": _triangle,
    "unsqueeze": _reshape,
}
