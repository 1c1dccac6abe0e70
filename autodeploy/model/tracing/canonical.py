"""Spell an exported graph in one way, so that a transform need not know the many ways to do nothing."""

from typing import Any

import torch
from torch.fx import Graph, Node

from autodeploy.transforms.graph import TOKENS, value

aten = torch.ops.aten

_ASSERTIONS = {aten._assert_tensor_metadata, aten._assert_scalar, aten._assert_async, aten.sym_constrain_range_for_size}
_CASTS = {aten.to, aten._to_copy, aten.type_as}
_RESHAPES = {aten.view, aten._unsafe_view, aten.reshape, aten.flatten, aten.unflatten, aten.view_as, aten.reshape_as}
# The graph is functional and no op depends on strides, so a copy is its source. Dropout is off.
_COPIES = {aten.alias, aten.clone, aten.contiguous, aten.detach, aten.detach_, aten.dropout, aten.lift_fresh_copy}
_IDLE_IF_SAME_SHAPE = {aten.slice, aten.expand, *_RESHAPES, *_CASTS}


def canonicalize(graph: Graph) -> None:
    weights: dict[Any, Node] = {}
    for node in list(graph.nodes):
        family = getattr(node.target, "overloadpacket", None)
        if node.op == "get_attr":
            node.replace_all_uses_with(weights.setdefault(node.target, node))  # tied weights
        elif family in _ASSERTIONS:
            graph.erase_node(node)
        elif family in _COPIES or (family in _IDLE_IF_SAME_SHAPE and _like_its_input(node)) or _times_one(node):
            node.replace_all_uses_with(node.args[0])
        elif family in _CASTS:
            node.target, node.args, node.kwargs = aten.to.dtype, (node.args[0], value(node).dtype), {}
        elif family in _RESHAPES and node.target != aten.view.dtype:
            _reshape_without_sizes(node)
        elif family == aten.arange and _counts_the_tokens(node):
            # What a model means by that is each token's place in its own sequence.
            [positions] = graph.find_nodes(op="placeholder", target="positions")
            node.target, node.args, node.kwargs = aten.to.dtype, (positions, value(node).dtype), {}
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def _like_its_input(node: Node) -> bool:
    result, source = value(node), value(node.all_input_nodes[0])
    return (result.shape, result.dtype) == (source.shape, source.dtype)


def _times_one(node: Node) -> bool:
    return node.target == aten.mul.Tensor and bool(node.args[1] == 1) and _like_its_input(node)


def _counts_the_tokens(arange: Node) -> bool:
    """Whether it is 0, 1, 2 and so on, one for each token."""
    bounds = [value(bound) if isinstance(bound, Node) else bound for bound in arange.args]
    return bounds in ([TOKENS], [0, TOKENS], [0, TOKENS, 1])


def _reshape_without_sizes(node: Node) -> None:
    """Write the token axis as -1, so that the node does not depend on which tokens it is given."""
    shape = [-1 if size and size % TOKENS == 0 else size for size in value(node).shape]
    if shape.count(-1) <= 1:
        node.target, node.args, node.kwargs = aten.reshape.default, (node.args[0], shape), {}
