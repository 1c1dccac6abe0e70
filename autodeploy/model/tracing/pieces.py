"""Join the graphs of a model that takes different paths for different lengths.

Code such as `if length > window: ... else: ...` gives a graph that holds only for some lengths, although both paths
compute the same thing. So each path is traced, and the graph of the longest serves all that agree with it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from autodeploy.model.tracing.lengths import Branch, branch_obstacle
from autodeploy.model.tracing.obstacles import Obstacles

_MOST_PIECES = 8


@dataclass(frozen=True)
class Piece:
    """A graph, and the lengths that it holds for."""

    graph: Graph
    constants: dict[str, Tensor]  # The tensors that only the graph holds.
    evaluated: set[str]  # The buffers that masks and scales were read from.
    obstacles: Obstacles
    shortest: int
    longest: int | None
    below: Branch | None  # The model's own test that shorter sequences fail.
    above: Branch | None  # The one that longer sequences fail. A table's end is no test.


# Gives the piece that holds for a length, or the error with which tracing it fails.
TraceAt = Callable[[int], Piece | Exception]


def join(piece: Piece, trace_at: TraceAt | None) -> Piece:
    """The piece with all the lengths that its neighbours add. A shorter one that disagrees is an obstacle."""
    for _ in range(_MOST_PIECES):
        if not (trace_at and piece.above and piece.longest) or piece.obstacles:
            break
        longer = trace_at(piece.longest + 1)
        if isinstance(longer, Exception) or not _agree(piece, longer):
            break  # The context ends here.
        piece = replace(
            longer, shortest=piece.shortest, below=piece.below, evaluated=piece.evaluated | longer.evaluated
        )
    while piece.below:
        shorter = trace_at(piece.shortest - 1) if trace_at else None
        if isinstance(shorter, AssertionError):
            break  # The model has no result of its own for these lengths, which ours could differ from.
        if not isinstance(shorter, Piece) or not _agree(shorter, piece):
            piece.obstacles.add(branch_obstacle(piece.shortest - 1, piece.shortest), piece.below.source)
            break
        evaluated = piece.evaluated | shorter.evaluated
        piece = replace(piece, shortest=shorter.shortest, below=shorter.below, evaluated=evaluated)
    return piece


def _agree(shorter: Piece, longer: Piece) -> bool:
    """Whether the longer piece's graph computes the same for the shorter one's lengths."""
    if bool(shorter.obstacles) != bool(longer.obstacles) or not shorter.longest:
        return False
    if _describe(shorter.graph, shorter.longest) != _describe(longer.graph, shorter.longest):
        return False
    names = {str(node.target) for node in shorter.graph.find_nodes(op="get_attr")} & shorter.constants.keys()
    return all(torch.equal(shorter.constants[name], longer.constants[name]) for name in names)


def _describe(graph: Graph, longest: int) -> list[object]:
    """The graph without its nodes' names, and without windows that no sequence up to `longest` outgrows."""
    places = {node: index for index, node in enumerate(graph.nodes)}

    def describe(node: Node) -> object:
        kwargs = dict(node.kwargs)
        if kwargs.get("window", 0) >= longest:  # type: ignore[operator]
            kwargs.pop("chunk", None)
            kwargs["window"] = 0
        return node.op, node.target, map_arg((node.args, kwargs), lambda source: ("node", places[source]))

    return [describe(node) for node in graph.nodes]
