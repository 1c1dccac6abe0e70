"""Find an expression in a graph.

A pattern is a `Call`, a `Capture`, an `Either`, an `Item`, a `Via`, a list of patterns, or a value that must be equal.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from autodeploy.transforms.graph import TOKENS, argument, call, constants, is_call, reshape, value

aten = torch.ops.aten
Pattern = object  # It is any of the kinds above.
Found = dict[str, Any]


@dataclass
class Capture:
    """Anything that fits `pattern`, or anything at all. Captures of one name must find the same thing."""

    name: str
    pattern: Pattern = ...


class Call:
    """A call of `target` on these arguments, any others being at their defaults. Sums and products commute."""

    def __init__(self, target: OpOverload, *args: Pattern) -> None:
        declared = target._schema.arguments
        self.target = target
        self.names = [arg.name for arg in declared]
        self.orders = [[*args, *(arg.default_value for arg in declared[len(args) :])]]
        if target in (aten.add.Tensor, aten.mul.Tensor):
            self.orders.append([args[1], args[0], *self.orders[0][2:]])


class Either:
    def __init__(self, *patterns: Pattern) -> None:
        self.patterns = patterns


@dataclass
class Item:
    """One of the results of what fits `pattern`."""

    pattern: Pattern
    index: int


@dataclass
class Via:
    """A node for which `step` gives something that fits `pattern`."""

    step: Callable[[Node], Any]
    pattern: Pattern


def add(a: Pattern, b: Pattern) -> Call:
    return Call(aten.add.Tensor, a, b)


def mul(a: Pattern, b: Pattern) -> Call:
    return Call(aten.mul.Tensor, a, b)


def maybe_cast(pattern: Pattern) -> Either:
    return Either(Call(aten.to.dtype, pattern, ...), pattern)


def packed_heads(heads: Pattern) -> Call:
    """From transformers' [1, heads, tokens, head_dim] to our [tokens, heads, head_dim]."""
    return Call(aten.transpose.int, Call(aten.select.int, heads, 0, 0), 0, 1)


def matches(pattern: Pattern, subject: Any, found: Found | None = None) -> Iterator[Found]:
    """What the captures find, for each way in which `subject` fits. An ellipsis fits anything."""
    found = found or {}
    if isinstance(pattern, Capture):
        if found.get(pattern.name, subject) == subject:
            yield from matches(pattern.pattern, subject, {**found, pattern.name: subject})
    elif isinstance(pattern, Either):
        for option in pattern.patterns:
            yield from matches(option, subject, found)
    elif isinstance(pattern, Item):
        if is_call(subject, operator.getitem):
            yield from matches([pattern.pattern, pattern.index], subject.args, found)
    elif isinstance(pattern, Via):
        if isinstance(subject, Node):
            yield from matches(pattern.pattern, pattern.step(subject), found)
    elif isinstance(pattern, Call):
        if is_call(subject, pattern.target):
            given = [argument(subject, name) for name in pattern.names]
            for order in pattern.orders:
                yield from matches(order, given, found)
    elif isinstance(pattern, list) and pattern:
        if isinstance(subject, Sequence) and len(subject) == len(pattern):
            for partly in matches(pattern[0], subject[0], found):
                yield from matches(pattern[1:], list(subject[1:]), partly)
    elif pattern is ... or pattern == subject:
        yield found


def match(pattern: Pattern, subject: Any) -> Found | None:
    return next(matches(pattern, subject), None)


class Slice(NamedTuple):
    """source[..., start:stop]"""

    source: Node
    start: int
    stop: int


def part(node: Node) -> Slice:
    """The stretch of a last axis that `node` is, whether by a slice, a split or a chunk. If none, all of its own."""
    width = value(node).shape[-1]
    cut: Any = node.args[0] if is_call(node, operator.getitem) else node
    cuts = aten.slice.Tensor, aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default
    if not is_call(cut, *cuts) or not is_last_axis(node, argument(cut, "dim")):
        return Slice(node, 0, width)
    source = cut.args[0]
    if cut is not node:
        start = sum(piece.shape[-1] for piece in value(cut)[: node.args[1]])
    elif argument(cut, "step") == 1 and cut.all_input_nodes == [source]:
        start = slice(argument(cut, "start"), None).indices(value(source).shape[-1])[0]
    else:
        return Slice(node, 0, width)
    return Slice(source, start, start + width)


def is_last_axis(node: Node, axis: int) -> bool:
    return axis in (-1, value(node).ndim - 1)


def alike(*nodes: Any) -> bool:
    """Whether all are tensors of one shape and dtype, so that an op on them neither broadcasts nor promotes."""
    examples: list[Any] = [value(node) if isinstance(node, Node) else None for node in nodes]
    return all(isinstance(e, torch.Tensor) for e in examples) and len({(e.shape, e.dtype) for e in examples}) == 1


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def between(first: Node, last: Node) -> set[Node] | None:
    """`first` and all that depends on it up to `last`, or None if any of it is used elsewhere."""
    reached = set()
    waiting = [first]
    while waiting:
        if (node := waiting.pop()) > last:
            return None
        if node is not last and node not in reached:
            reached.add(node)
            waiting += node.users
    return reached


def cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    return node if value(node).dtype == dtype else call(before, aten.to.dtype, node, dtype)


def as_one_head(before: Node, node: Node) -> Node:
    """[tokens, 1, all of a token's values], however many axes `node` spreads those over."""
    return reshape(before, node, (TOKENS, 1, value(node).numel() // TOKENS))


def hoist_constants(graph: Graph) -> set[Node]:
    """The constants, moved to the top so that a fused op can use them wherever it goes."""
    constant = constants(graph)
    first = None
    for node in list(graph.nodes):
        if first and node in constant:
            first.prepend(node)
        elif not first and node.op != "placeholder" and node not in constant:
            first = node
    return constant
