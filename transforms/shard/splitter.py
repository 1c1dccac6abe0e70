"""Rewrite a graph so that each node computes only the part of its result that this rank's later nodes read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from autodeploy.custom_ops.take import take
from autodeploy.transforms.graph import call, token_axis
from autodeploy.transforms.shard.parts import Local, Need, Part
from autodeploy.transforms.shard.rules import is_pointwise, local_call

aten = torch.ops.aten


class Joined(NamedTuple):
    """A node that the ranks compute together: each makes the `local` call, then any `collective` on its result."""

    local: Local
    collective: Any
    args: tuple[Any, ...] = ()


class Splitter:
    """`joined` says how the ranks share a node's work where all of its result is read, if they do."""

    def __init__(self, graph: Graph, rank: int, joined: Callable[[Node], Joined | None]) -> None:
        self._graph = graph
        self._rank = rank
        self._joined = joined
        self._wanted: dict[Node, Part | None] = {graph.output_node(): None}  # None is all of it
        self._calls: dict[Node, Local | Joined] = {}
        self._successors: dict[Node, Node] = {}
        self._held: dict[Node, Part] = {}  # what the successor of a split node holds
        self._taken: dict[tuple[Node, int, bytes], Node] = {}

    def run(self) -> set[Node]:
        """Gives the new nodes that hold only a part. The old ones stay in the graph, dead."""
        nodes = list(self._graph.nodes)
        for node in reversed(nodes):
            if node in self._wanted:
                self._choose(node)
        for node in nodes:
            self._rewrite(node)
        return {self._successors[node] for node in self._held} | set(self._taken.values())

    def _choose(self, node: Node) -> None:
        """By now all of the node's readers have said what they want."""
        part = self._wanted[node]
        if chosen := (part and local_call(node, part)) or self._joined(node):
            self._calls[node] = chosen
        local = chosen.local if isinstance(chosen, Joined) else chosen or node
        for given in _leaves(local):
            if isinstance(given, Node):
                self._wanted[given] = None
            elif isinstance(given, Need) and given.part:
                self._wanted[given.source] = _union(given.part, self._wanted.get(given.source, given.part))

    def _rewrite(self, node: Node) -> None:
        chosen = self._calls.get(node)
        part = self._wanted.get(node)
        if isinstance(chosen, Joined):
            own = self._insert(node, chosen.local)
            self._successors[node] = call(node, chosen.collective, own, *chosen.args) if chosen.collective else own
            node.replace_all_uses_with(self._successors[node])
        elif chosen and part:
            # Arithmetic on whole values, such as the end of a norm across all heads, stays whole and can be fused.
            from_parts = any(isinstance(given, Need) and given.source in self._held for given in _leaves(chosen))
            if from_parts or not is_pointwise(node):
                self._successors[node] = self._insert(node, chosen)
                self._held[node] = part

    def _insert(self, before: Node, local: Local) -> Node:
        def resolve(given: Any) -> Any:
            if isinstance(given, Need) and given.part:
                return self._take(before, given.source, given.part)
            given = given.source if isinstance(given, Need) else given
            return self._successors.get(given, given) if isinstance(given, Node) else given

        args, kwargs = map_aggregate((local.args, local.kwargs), resolve)
        return call(before, local.target, *args, **kwargs) if local.target else args[0]

    def _take(self, before: Node, node: Node, part: Part) -> Node:
        """This rank's `part` of the node's result."""
        source = self._successors.get(node, node)
        mask = part.mask[self._rank]
        if held := self._held.get(node):
            mask = mask[held.mask[self._rank]]
        if mask.all():
            return source
        if (key := (source, part.axis, mask.tobytes())) not in self._taken:
            self._taken[key] = _cut(before, source, part.axis, mask)
        return self._taken[key]


def _cut(before: Node, source: Node, axis: int, mask: NDArray[np.bool_]) -> Node:
    """The entries in `mask`: a view of an activation where that can be, but always a copy of a weight."""
    if axis == token_axis(source):
        apart = _cut(before, call(before, aten.unflatten.int, source, axis, [-1, len(mask)]), axis + 1, mask)
        return call(before, aten.flatten.using_ints, apart, axis, axis + 1)
    entries = np.flatnonzero(mask).tolist()
    steps = set(np.diff(entries).tolist()) or {1}
    if len(steps) == 1 and token_axis(source) is not None:
        return call(before, aten.slice.Tensor, source, axis, entries[0], entries[-1] + 1, steps.pop())
    return call(before, take, source, axis, np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist())


def _leaves(local: Local | Node) -> list[Any]:
    found: list[Any] = []
    map_aggregate((local.args, local.kwargs), found.append)
    return found


def _union(a: Part, b: Part | None) -> Part | None:
    """What serves both readers. It is the whole unless every rank's part is equally large."""
    if not b or a.axis != b.axis:
        return None
    both = Part(a.axis, a.mask | b.mask)
    return both if 0 < both.size < both.mask.shape[1] else None
