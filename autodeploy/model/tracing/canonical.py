"""Spell an exported graph in one way, so that a transform need not know the many ways to do nothing."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from autodeploy.model.tracing.axes import NEAR, graph_input
from autodeploy.transforms.graph import TOKENS, argument, value

aten = torch.ops.aten

_ASSERTIONS = {aten._assert_tensor_metadata, aten._assert_scalar, aten._assert_async, aten.sym_constrain_range_for_size}
_CASTS = {aten.to, aten._to_copy, aten.type_as}
_RESHAPES = {aten.view, aten._unsafe_view, aten.reshape, aten.flatten, aten.unflatten, aten.view_as, aten.reshape_as}
# The graph is functional and no op depends on strides, so a copy is its source. Dropout is off.
_COPIES = {aten.alias, aten.clone, aten.contiguous, aten.detach, aten.detach_, aten.dropout, aten.lift_fresh_copy}
_IDLE_IF_SAME_SHAPE = {aten.slice, aten.expand, *_RESHAPES, *_CASTS}
_FILLS = {
    **dict.fromkeys([aten.zeros_like, aten.new_zeros], 0),
    **dict.fromkeys([aten.ones_like, aten.new_ones], 1),
    **dict.fromkeys([aten.full_like, aten.new_full]),
}


def canonicalize(graph: Graph, keep: Collection[Node] = ()) -> None:
    """The nodes in `keep` are not rewritten, since their example values do not tell their sizes."""
    weights: dict[Any, Node] = {}
    for node in list(graph.nodes):
        family = getattr(node.target, "overloadpacket", None)
        if node.op == "get_attr":
            node.replace_all_uses_with(weights.setdefault(node.target, node))  # tied weights
        elif family in _ASSERTIONS:
            graph.erase_node(node)
        elif node in keep:
            continue
        elif family in _COPIES or (family in _IDLE_IF_SAME_SHAPE and _like_its_input(node)) or _times_one(node):
            node.replace_all_uses_with(node.args[0])
        elif family == aten.cat and (only := _appends_to_nothing(node)):
            node.replace_all_uses_with(only)
        elif family in _CASTS:
            node.target = aten.to.dtype
            node.args = (node.args[0], value(node).dtype)
            node.kwargs = {}
        elif family in _RESHAPES and node.target != aten.view.dtype:
            _reshape_without_sizes(node)
        elif family in _FILLS and max(value(node).shape, default=0) < TOKENS - NEAR:
            _fill_without_a_template(node, _FILLS[family])
        elif family == aten.sym_size and value(node) == TOKENS:
            node.args = (graph_input(graph, "tokens"), 0)  # The tensor that it was read from may fall dead.
    remove_dead_nodes(graph)


def remove_dead_nodes(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def _like_its_input(node: Node) -> bool:
    result = value(node)
    source = value(node.all_input_nodes[0])
    return (result.shape, result.dtype) == (source.shape, source.dtype)


def _times_one(node: Node) -> bool:
    return node.target == aten.mul.Tensor and bool(node.args[1] == 1) and _like_its_input(node)


def _appends_to_nothing(cat: Node) -> Node | None:
    """The x in `torch.cat([torch.tensor([]), x], dim)`, which is how a model starts a cache of its own."""
    pieces = [piece for piece in argument(cat, "tensors") if value(piece).shape != (0,)]
    return pieces[0] if len(pieces) == 1 and value(pieces[0]).dtype == value(cat).dtype else None


def _fill_without_a_template(node: Node, fill: int | None) -> None:
    """`torch.zeros_like(x[:, :1])` is a constant, although it names x."""
    fill_value = argument(node, "fill_value") if fill is None else fill
    node.target = aten.full.default
    node.args = (list(value(node).shape), fill_value)
    node.kwargs = {"dtype": value(node).dtype, "device": torch.device("cpu")}


def _reshape_without_sizes(node: Node) -> None:
    """Write the token axis as -1, so that the node does not depend on which tokens it is given.

    A node with two such axes cannot run, but it is either replaced with the rest of its attention or refused.
    """
    shape = [-1 if size and size % TOKENS == 0 else size for size in value(node).shape]
    node.target = aten.reshape.default
    node.args = (node.args[0], shape)
    node.kwargs = {}
