"""Turn the ways in which models count their tokens into the graph's `positions`, and find where their tables end.

A model counts from the start of its input. In a packed batch, that must become the start of each sequence.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.fx import Graph, Node

from autodeploy.model.tracing.axes import descendants, family, graph_input
from autodeploy.model.tracing.evaluate import Evaluator, NotComputableError
from autodeploy.transforms.graph import TOKENS, argument, call, constants, reshape, token_axis, value

aten = torch.ops.aten

_LEAST_TRIED = 2**16


def count_by_positions(graph: Graph) -> None:
    positions = graph_input(graph, "positions")
    constant = constants(graph)
    for node in list(graph.nodes):
        counted = None
        if family(node) == "arange":
            counted = _from_arange(node, positions)
        elif family(node) in ("slice", "narrow") and node.args[0] in constant:
            counted = _from_table(node, positions)
        elif family(node) == "cumsum":
            counted = _from_sum_of_ones(node, positions)
        if counted:
            node.replace_all_uses_with(counted)


def _from_arange(node: Node, positions: Node) -> Node | None:
    """torch.arange(start, start + tokens * step, step)"""
    start = node.args[0] if len(node.args) > 1 else 0
    step = node.args[2] if len(node.args) > 2 else 1
    if value(node).shape != (TOKENS,) or isinstance(start, Node) or isinstance(step, Node):
        return None
    counted = positions if step == 1 else call(node, aten.mul.Tensor, positions, step)
    counted = counted if start == 0 else call(node, aten.add.Tensor, counted, start)
    return call(node, aten.to.dtype, counted, value(node).dtype)


def _from_table(node: Node, positions: Node) -> Node | None:
    """table[start : start + tokens]"""
    dim = argument(node, "dim")
    start = argument(node, "start") or 0
    is_plain = family(node) == "narrow" or argument(node, "step") == 1
    if value(node).shape[dim] != TOKENS or not is_plain or isinstance(start, Node) or start < 0:
        return None
    rows = call(node, aten.add.Tensor, positions, start) if start else positions
    return call(node, aten.index_select.default, node.args[0], dim, rows)


def _from_sum_of_ones(node: Node, positions: Node) -> Node | None:
    """torch.ones(batch, tokens).cumsum(-1), which is how an attention mask gives positions"""
    ones = node.all_input_nodes[0]
    while family(ones) == "to":
        ones = ones.all_input_nodes[0]
    if family(ones) not in ("ones", "ones_like", "new_ones") or value(node).numel() != TOKENS:
        return None
    if value(node).shape[argument(node, "dim")] != TOKENS:
        return None
    counted = call(node, aten.to.dtype, call(node, aten.add.Tensor, positions, 1), value(node).dtype)
    return reshape(node, counted, value(node).shape)


def table_limit(graph: Graph, buffers: Mapping[str, Tensor]) -> int | None:
    """How many positions the model can look up in its tables, if it has any."""
    constant = constants(graph)
    by_position = descendants(graph_input(graph, "positions")) - descendants(graph_input(graph, "tokens"))
    limits = []
    lookups = {lookup for node in graph.nodes if node in by_position for lookup in _lookups(node, constant)}
    for index, rows in lookups:
        axis = token_axis(index)
        if axis is None or [size for size in value(index).shape if size >= TOKENS] != [TOKENS]:
            continue
        length = max(_LEAST_TRIED, 2 * rows)
        try:
            entries = Evaluator(buffers, length).whole(index)
        except (NotComputableError, IndexError, RuntimeError):
            continue  # An index that is itself looked up fails where its own table ends, which is a limit already.
        outside = (entries >= rows).movedim(axis, 0).reshape(length, -1).any(1)
        limits += outside.nonzero().flatten()[:1].tolist()
    return min(limits, default=None)


def _lookups(node: Node, constant: set[Node]) -> list[tuple[Node, int]]:
    """Each index into a table, with the number of rows that it may choose from."""
    if not node.args or not isinstance(table := node.args[0], Node) or table not in constant:
        return []
    if family(node) == "embedding":
        return [(argument(node, "indices"), len(value(table)))]
    if family(node) in ("index_select", "gather"):
        return [(argument(node, "index"), value(table).shape[argument(node, "dim")])]
    if family(node) == "index":
        return [(index, value(table).shape[dim]) for dim, index in enumerate(argument(node, "indices")) if index]
    return []
