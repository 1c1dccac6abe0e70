"""Turn the indexer of sparse attention into our `select_keys` op.

transformers spells indexers with a few functions that its modeling files share. While a model is traced, stand-ins
mark where its scores are selected from. The scores have an entry for each pair of tokens, so they are then read as a
weighted sum of rectified products, which the op computes without holding them all.

An indexer that selects by blocks has no such functions. Its own code runs only as far as its queries and keys.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

from autodeploy.custom_ops.indexer.select_keys import select_keys
from autodeploy.custom_ops.indexer.selection import Selection
from autodeploy.model.tracing.axes import family, graph_input, is_square, value_inputs
from autodeploy.model.tracing.hooks import as_selection, is_selection, traced_positions
from autodeploy.model.tracing.obstacles import Obstacle, Obstacles
from autodeploy.transforms.graph import TOKENS, argument, call, is_call, reshape, value

aten = torch.ops.aten

_USUAL_FORM = "Score each earlier token as `(weights * relu(query @ key)).sum(heads)`, as DeepSeek-V3.2's indexer does."

# These ops last only until `recognize_indexers`, so they need only shapes.
_library = torch.library.Library("autodeploy_tracing", "FRAGMENT")
_library.define("best_scores(Tensor scores, int budget, int group_size) -> Tensor")
_library.define("rolling_groups(Tensor groups) -> Tensor")
_library.impl(
    "best_scores",
    lambda scores, *sizes: scores.new_empty((*scores.shape[:-1], Selection(*sizes).width), dtype=torch.int32),
    "Meta",
)
_library.impl("rolling_groups", torch.empty_like, "Meta")
_best_scores = torch.ops.autodeploy_tracing.best_scores.default
_rolling_groups = torch.ops.autodeploy_tracing.rolling_groups.default


def _keys(keys: Tensor, attention_mask: Tensor, **_: Any) -> Tensor:
    """The original drops the padding, of which there is none."""
    return keys


def _groups(
    states: Tensor, attention_mask: Tensor, group_size: int, tail: Tensor | None = None, **others: Any
) -> tuple[Tensor, None]:
    """In place of one entry for each group, every token gets the group that would end with it."""
    if others.get("overlap_groups"):
        raise _compresses()
    delayed = [pad(states, (0, 0, back, -back)) for back in range(group_size - 1, 0, -1)]
    return _rolling_groups(torch.stack([*delayed, states], 2)), None


def _select_tokens(scores: Tensor, attention_mask: Tensor, budget: int, **_: Any) -> Tensor:
    return as_selection(_best_scores(scores, budget, 1))


def select_groups(
    scores: Tensor, attention_mask: Tensor, budget: int, group_size: int, include_tail: bool = True, **_: Any
) -> Tensor:
    if not include_tail and group_size > 1:
        raise Obstacle(
            "Its indexer leaves a sequence's first tokens with no key", "Always select the unfinished group."
        )
    return as_selection(_best_scores(scores, budget, group_size))


def _mask(config: object, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Tensor:
    """The attention's hook knows our mask by its being the indices themselves. Any other is evaluated."""
    if is_selection(topk_indices):
        return topk_indices
    return masking_utils.build_attention_mask_from_topk(config, topk_indices, query_states, kv_length)


STAND_INS: dict[str, Callable[..., Any]] = {
    "prepare_indexer_keys": _keys,
    "prepare_compression_groups": _groups,
    "select_indexer_tokens": _select_tokens,
    "select_compression_indices": select_groups,
    "build_attention_mask_from_topk": _mask,
}


def needs_newer_transformers(model: nn.Module) -> bool:
    """Before it had the shared functions, transformers spelt each indexer in its own way."""
    has_indexer = any(type(part).__name__.endswith("Indexer") for part in model.modules())
    return has_indexer and not hasattr(masking_utils, "build_attention_mask_from_topk")


class _Operands(Exception):
    """Carries the queries and the transposed keys out of an indexer."""


class _StopAtScores(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul:
            raise _Operands(*args)
        return func(*args, **(kwargs or {}))


def block_indexer_swaps(model: nn.Module) -> list[AbstractContextManager[Any]]:
    """Patches for the indexers that pool their scores by blocks, and hand those to transformers' top-k."""
    kinds = {
        type(part)
        for part in model.modules()
        if type(part).__module__.startswith("transformers.")
        and {"block_size", "topk_blocks", "local_blocks"} <= vars(part).keys()
        and "select_topk_indices" in inspect.unwrap(type(part).forward).__code__.co_names
    }
    return [patch.object(kind, "forward", partialmethod(_select_blocks, kind.forward)) for kind in kinds]


def _select_blocks(indexer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    try:
        with _StopAtScores():
            forward(indexer, *args, **kwargs)
    except _Operands as operands:
        query, key = operands.args  # [1, heads, tokens, dim] and [1, 1, dim, tokens]
    else:
        raise _unrecognized()
    if query.ndim != 4 or key.shape[1] != 1 or not 0 < indexer.local_blocks <= indexer.topk_blocks:
        raise Obstacle("Its indexer may leave a token's own block out", "Use one key a token, and a local block.")
    lists = select_keys(
        query[0].transpose(0, 1),
        key[0, 0].T,
        None,
        traced_positions(),
        budget=indexer.topk_blocks * indexer.block_size,
        group_size=indexer.block_size,
        local_groups=indexer.local_blocks,
    )
    return as_selection(lists[None]), None


def recognize_indexers(graph: Graph, obstacles: Obstacles) -> None:
    for node in graph.find_nodes(op="call_function", target=_best_scores):
        try:
            selection = _selection(node)
        except Obstacle as obstacle:
            obstacles.add(obstacle, node.meta.get("source"))
            node.meta["refused"] = True
        else:
            node.replace_all_uses_with(reshape(node, selection, value(node).shape))
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=_rolling_groups):
        if not only_reaches(node, value(node).shape[2], {select_keys: "key"}):
            obstacles.add(_compresses(), node.meta.get("source"))
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)


def _selection(marker: Node) -> Node:
    """(weights[..., None, :] @ relu(query @ key.mT)).squeeze(-2), or (relu(query @ key.mT) * weights).sum(-2)

    The second form need not have weights.
    """
    scores, budget, group_size = (argument(marker, name) for name in ("scores", "budget", "group_size"))
    total = _unscaled(scores)
    weights = None
    if family(total) in ("squeeze", "reshape") and family(weighted := total.all_input_nodes[0]) == "matmul":
        weights = argument(weighted, "self")
        by_head = argument(weighted, "other")
    elif is_call(total, aten.sum.dim_IntList) and list(argument(total, "dim")) in ([2], [-2]):
        by_head = total.all_input_nodes[0]
        if is_call(by_head, aten.mul.Tensor) and len(by_head.all_input_nodes) == 2:
            weights, by_head = sorted(by_head.all_input_nodes, key=is_square)
            weights = call(marker, aten.transpose.int, weights, -1, -2)
    else:
        raise _unrecognized()
    rectified = _unscaled(by_head)
    if family(rectified) != "relu" or family(product := _unscaled(rectified.all_input_nodes[0])) != "matmul":
        raise _unrecognized()
    query = argument(product, "self")
    key = argument(product, "other")
    heads, dim = value(query).shape[-2:]
    shapes = [value(each).shape for each in (scores, query, key)]
    if shapes != [(1, TOKENS, TOKENS), (1, TOKENS, heads, dim), (1, 1, dim, TOKENS)] or budget < group_size:
        raise _unrecognized()

    query = reshape(marker, _before_widening(query), (TOKENS, heads, dim))
    if weights is None:
        weights = call(marker, aten.ones_like.default, call(marker, aten.select.int, query, 2, 0), dtype=torch.float32)
    elif value(weights).shape != (1, TOKENS, 1, heads) or value(weights).dtype != torch.float32:
        raise _unrecognized()
    arguments = query, _key_rows(marker, key), reshape(marker, weights, (TOKENS, heads))
    positions = graph_input(marker.graph, "positions")
    return call(marker, select_keys, *arguments, positions, budget=budget, group_size=group_size)


def _unscaled(node: Node) -> Node:
    """A positive factor changes no order, and a relu commutes with it."""
    while is_call(node, aten.mul.Tensor, aten.div.Tensor) and isinstance(factor := node.args[1], int | float):
        if factor <= 0:
            break
        node = node.all_input_nodes[0]
    return node


def _before_widening(node: Node) -> Node:
    """The op computes in float32 anyway."""
    source = node.all_input_nodes[0] if is_call(node, aten.to.dtype) and value(node).dtype == torch.float32 else node
    return source if value(source).is_floating_point() and value(source).itemsize <= 4 else node


def _key_rows(before: Node, key: Node) -> Node:
    """From key.transpose(-1, -2).float().unsqueeze(1) back to [tokens, dim]."""
    dim = value(key).shape[-2]
    if family(key) == "unsqueeze":
        key = key.all_input_nodes[0]
    key = _before_widening(key)
    if family(key) == "transpose" and value(key.all_input_nodes[0]).shape == (1, TOKENS, dim):
        return reshape(before, key.all_input_nodes[0], (TOKENS, dim))
    return call(before, aten.transpose.int, reshape(before, key, (dim, TOKENS)), 0, 1)


def only_reaches(groups: Node, group_size: int, readers: dict[Any, str]) -> bool:
    """Whether the groups reach the result only as the named argument of one of these ops, for groups of their size."""
    seen = {groups}
    waiting = [groups]
    while waiting:
        node = waiting.pop()
        for user in node.users:
            if is_call(user, *readers):
                if node is not argument(user, readers[user.target]) or argument(user, "group_size") != group_size:
                    return False
            elif user.op == "output":
                return False
            elif user not in seen and node in value_inputs(user):
                seen.add(user)
                waiting.append(user)
    return True


def _compresses() -> Obstacle:
    reason = "It compresses groups of tokens for more than an indexer's keys"
    return Obstacle(reason, "Attend to the tokens of the selected groups.")


def _unrecognized() -> Obstacle:
    return Obstacle("Its indexer's scores are not a weighted sum of rectified products", _USUAL_FORM)
