"""Read a bias on attention's scores that each token chooses for each distance to a key.

The model spreads it over all pairs of tokens. Our attention takes it as it was before, with a row for each token.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.fx import Node

from autodeploy.model.tracing.axes import family, is_square
from autodeploy.model.tracing.evaluate import Evaluator, NotComputableError
from autodeploy.model.tracing.masks import sample_pairs
from autodeploy.model.tracing.obstacles import Obstacle
from autodeploy.transforms.graph import TOKENS, argument, call, is_call, reshape, value

aten = torch.ops.aten


def bias_by_distance(before: Node, bias: Node, buffers: Mapping[str, Tensor], limit: int | None) -> Node:
    """From `table.gather(-1, distance.clamp(0, extent - 1)).masked_fill(beyond, 0)` to [tokens, heads, extent].

    Casts and factors for each query may follow. Those are applied to the table instead.
    """
    later: list[Node] = []
    node = bias
    while is_call(node, aten.to.dtype) or _scales_queries(node):
        later.insert(0, node)
        node = node.all_input_nodes[0]
    if not is_call(node, aten.masked_fill.Scalar) or argument(node, "value") != 0:
        raise other_bias()
    spread = node.all_input_nodes[0]
    if family(spread) != "gather" or argument(spread, "dim") not in (-1, 3):
        raise other_bias()
    table = argument(spread, "self")
    heads = value(before).shape[1]
    if is_square(table) or value(table).shape[:-1] != (1, heads, TOKENS) or value(bias).shape != value(spread).shape:
        raise other_bias()
    if not _goes_by_distance(argument(spread, "index"), argument(node, "mask"), table, buffers, limit):
        raise other_bias()

    rows = _by_token(before, table)
    for step in later:
        operand = step.args[1]
        assert callable(step.target)
        rows = call(before, step.target, rows, _by_token(before, operand) if isinstance(operand, Node) else operand)
    return rows


def _scales_queries(node: Node) -> bool:
    """bias * factor, where the factor is the same for all keys"""
    if not is_call(node, aten.mul.Tensor) or not is_square(node.all_input_nodes[0]):
        return False
    factor = node.args[1]
    return not isinstance(factor, Node) or (value(factor).ndim == 4 and value(factor).shape[-1] == 1)


def _goes_by_distance(index: Node, beyond: Node, table: Node, buffers: Mapping[str, Tensor], limit: int | None) -> bool:
    """Whether a key gets the table's entry at its distance back from the query, and nothing where there is none."""
    _, heads, _, extent = value(table).shape
    for length, queries, keys in sample_pairs(limit, extent):
        pairs = [torch.tensor(0), torch.arange(heads)[:, None], queries, keys]
        evaluator = Evaluator(buffers, length)
        try:
            entries = torch.where(evaluator.at(beyond, pairs), -1, evaluator.at(index, pairs))
        except NotComputableError:
            return False
        distance = queries - keys
        if (entries != torch.where((distance >= 0) & (distance < extent), distance, -1)).any():
            return False
    return True


def _by_token(before: Node, node: Node) -> Node:
    """From [1, heads, tokens, entries] to [tokens, heads, entries]."""
    moved = call(before, aten.transpose.int, node, 1, 2)
    return reshape(before, moved, value(moved).shape[1:])


def other_bias() -> Obstacle:
    return Obstacle(
        "Its attention adds a bias to the scores that is not looked up by the distance to the key",
        "Our attention takes only a `position_bias` that is spelt as Inkling's is, without a softcap or an indexer.",
    )
