"""Turn attention to compressed groups of tokens into our `pool_groups` and `compressed_attention` ops.

transformers gives such a model one entry for each group. While it is traced, a stand-in gives one for each token, of
which only those of the groups' last tokens mean anything. What follows is then token-wise, up to the attention, where
the entries are appended to the keys and their mask to the window's.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from autodeploy.custom_ops.compressed.compressed_attention import compressed_attention
from autodeploy.custom_ops.compressed.pool_groups import pool_groups
from autodeploy.custom_ops.indexer.select_keys import select_keys
from autodeploy.model.tracing.axes import ancestors, descendants, family, permutation
from autodeploy.model.tracing.evaluate import Evaluator, NotComputableError
from autodeploy.model.tracing.hooks import traced_positions
from autodeploy.model.tracing.indexers import only_reaches, select_groups
from autodeploy.model.tracing.masks import Reach, sample_pairs
from autodeploy.model.tracing.obstacles import Obstacle, Obstacles
from autodeploy.transforms.graph import TOKENS, argument, call, is_call, reshape, value
from autodeploy.transforms.patterns import Capture, match, packed_heads

aten = torch.ops.aten

COMPRESSOR = "compress_kv"  # The stand-ins are for the modeling files that have this function.

# This op lasts only until its attention has been read, so it needs only a shape.
_library = torch.library.Library("autodeploy_tracing", "FRAGMENT")
_library.define("listed_groups(Tensor lists) -> Tensor")
_library.impl("listed_groups", lambda lists: lists.new_empty(1, *lists.shape[1:2] * 2, dtype=torch.bool), "Meta")
_listed_groups = torch.ops.autodeploy_tracing.listed_groups.default


def _compress(
    kv: Tensor,
    gate: Tensor,
    position_bias: Tensor,
    attention_mask: Tensor,
    tail: Tensor | None = None,
    overlap_groups: int = 0,
    **_: Any,
) -> tuple[Tensor, Tensor, None, None]:
    """The entries, and the positions at which their groups start."""
    if len(kv) != 1 or overlap_groups > 1:
        raise _unrecognized()
    positions = traced_positions()
    rows = torch.cat([kv[0], gate[0]], 1)
    entries = pool_groups(rows, position_bias.float(), positions, overlap=bool(overlap_groups))
    starts = positions - positions % len(position_bias)
    return entries[None], starts[None], None, None


def _select(scores: Tensor, attention_mask: Tensor, budget: int, group_size: int, **_: Any) -> Tensor:
    """This budget counts groups."""
    return select_groups(scores, attention_mask, budget * group_size, group_size)


def _mask(topk_indices: Tensor, kv_length: int) -> Tensor:
    return _listed_groups(topk_indices)


STAND_INS: dict[str, Callable[..., Any]] = {
    COMPRESSOR: _compress,
    "select_compression_indices": _select,
    "build_selection_mask": _mask,
}


class Appended(NamedTuple):
    """The keys and the mask of an attention, taken apart."""

    keys: Node
    entries: Node
    key_mask: Node
    entry_mask: Node


def appended_entries(key: Node, values: Node, mask: Node | None) -> Appended | None:
    """attention(query, kv := cat([keys, entries], 2), kv, cat([key_mask, entry_mask], -1)), with one KV head"""
    found = match([packed_heads(Capture("joined"))] * 2, [key, values])
    if not found or mask is None:
        return None
    keys = _halves(found["joined"], axis=2)
    masks = _halves(mask, axis=3)
    if not keys or not masks or any(value(each).shape[1] != 1 for each in (*keys, *masks)):
        return None
    return Appended(*keys, *masks)


def _halves(node: Node, axis: int) -> tuple[Node, Node] | None:
    if family(node) != "cat" or value(node).ndim != 4 or argument(node, "dim") % 4 != axis:
        return None
    parts = argument(node, "tensors")
    return (parts[0], parts[1]) if [value(part).shape[axis] for part in parts] == [TOKENS] * 2 else None


def attend_to_entries(
    node: Node, appended: Appended, reach: Reach, buffers: Mapping[str, Tensor], limit: int | None
) -> Node:
    """Our op for the hook's call `node`. `reach` is that of its `key_mask`."""
    pools = [each for each in ancestors(appended.entries) if is_call(each, pool_groups)]
    has_more = argument(node, "softcap") or argument(node, "selected") or argument(node, "bias")
    if not pools or has_more or not reach.window or reach.chunked or not reach.causal:
        raise _unrecognized()
    group_size = _group_size(max(pools))
    selected = _selected(appended.entry_mask, group_size, buffers, limit)
    rows = [reshape(node, each, (TOKENS, value(each).shape[-1])) for each in (appended.keys, appended.entries)]
    arguments = argument(node, "query"), *rows, argument(node, "positions"), argument(node, "sinks"), selected
    options = {"scale": argument(node, "scale"), "window": reach.window, "group_size": group_size}
    return call(node, compressed_attention, *arguments, **options)


def _selected(mask: Node, group_size: int, buffers: Mapping[str, Tensor], limit: int | None) -> Node | None:
    """The indexer's lists if the mask shows just their groups, or None if it shows all groups that are complete."""
    sources = ancestors(mask)
    marker = max((each for each in sources if is_call(each, _listed_groups)), default=None)
    if marker and any(permutation(each) for each in descendants(marker) & sources):
        raise _unrecognized()
    for length, queries, groups in sample_pairs(limit, group_size):
        # Besides, each query is tried with the groups around its last complete one.
        groups = torch.cat([groups, (queries // group_size + groups % 3 - 1).clamp(0, length - 1)])
        queries = queries.repeat(2)
        evaluator = Evaluator(buffers, length)
        visible = groups < (queries + 1) // group_size
        if marker:
            evaluator.given[marker] = visible
        try:
            added = evaluator.at(mask, [torch.tensor(0), torch.tensor(0), queries, groups])
        except NotComputableError as error:
            raise _unrecognized() from error
        if not added.is_floating_point() or not torch.where(visible, added == 0, added == -torch.inf).all():
            raise _unrecognized()
    if not marker:
        return None
    lists = marker.all_input_nodes[0].all_input_nodes[0]  # `recognize_indexers` has left a reshape between them.
    if not is_call(lists, select_keys) or argument(lists, "group_size") != group_size:
        raise _unrecognized()
    return lists


def check_entries(graph: Graph, obstacles: Obstacles) -> None:
    """Most tokens' entries mean nothing, so only the ops that know which ones do may read them."""
    for pool in graph.find_nodes(op="call_function", target=pool_groups):
        if not only_reaches(pool, _group_size(pool), {select_keys: "key", compressed_attention: "entries"}):
            obstacles.add(_unrecognized(), pool.meta.get("source"))


def _group_size(pool: Node) -> int:
    return len(value(argument(pool, "bias")))


def _unrecognized() -> Obstacle:
    return Obstacle(
        "It uses compressed groups of tokens in a way that we cannot read",
        "Append them to a sliding window's keys, as DeepSeek-V4 does.",
    )
