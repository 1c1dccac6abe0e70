"""Divide a graph into the model's layers, and find those that repeat."""

import re
from collections import defaultdict

from torch.fx import Graph, Node

from autodeploy.compiler.verify.changes import operations
from autodeploy.tools.explanation.nodes import is_ours, op_name, shape, weights
from autodeploy.transforms.graph import constants

OUTSIDE = -1  # the embedding, the head, and whatever several layers share

_INDEX = re.compile(r"\.(\d+)\.")


def layer_of(graph: Graph) -> dict[Node, int]:
    """Each operation's layer: the number in its weights' names, or else the first layer that it works for."""
    nodes = operations(graph)
    constant = constants(graph)
    layers: dict[Node, int] = {}
    latest = OUTSIDE
    downstream: set[Node] = set()  # These nodes are in some layer, or depend on one.
    for node in nodes:
        if names := weights(node, constant):
            numbers = [int(found[1]) if (found := _INDEX.search(f".{name}")) else OUTSIDE for name in names]
            layers[node] = latest = max(numbers)
        elif not node.users:  # it writes to a cache
            layers[node] = latest
        if layers.get(node, OUTSIDE) != OUTSIDE or not downstream.isdisjoint(node.all_input_nodes):
            downstream.add(node)
    for node in reversed(nodes):
        readers = {layers.get(user, OUTSIDE) for user in node.users}
        shared = node not in downstream and len(readers) > 1
        layers.setdefault(node, OUTSIDE if shared else min(readers - {OUTSIDE}, default=OUTSIDE))
    return {node: layers[node] for node in nodes}


def fold(graph: Graph) -> list[list[int]]:
    """Groups of layers that have the same weights and custom ops, the largest first."""
    constant = constants(graph)
    outlines = defaultdict(list)
    for node, layer in layer_of(graph).items():
        if layer != OUTSIDE and (is_ours(node) or weights(node, constant)):
            outlines[layer].append((op_name(node), shape(node), node.kwargs.get("window")))
    groups = defaultdict(list)
    for layer, outline in sorted(outlines.items()):
        groups[tuple(outline)].append(layer)
    return sorted(groups.values(), key=len, reverse=True)


def ranges(layers: list[int]) -> str:
    """Such as 0-4, 6."""
    firsts = [layer for layer in layers if layer - 1 not in layers]
    lasts = [layer for layer in layers if layer + 1 not in layers]
    return ", ".join(f"{a}\N{EN DASH}{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
