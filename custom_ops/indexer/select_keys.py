"""Score each token's earlier keys, and list the best: over packed whole sequences, and over a paged cache."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.kv_cache import check_cache
from autodeploy.custom_ops.attention.layer import pinned_length
from autodeploy.custom_ops.indexer.scoring_kernels import score
from autodeploy.custom_ops.indexer.selection import Selection
from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, ceil_div, obstacle

_MOST_PRODUCTS = 1 << 24  # that the reference holds at once
_MOST_SCORES = 1 << 26  # that the kernels hold at once. A longer step goes in slabs of tokens
_MOST_DIM = 256
_MOST_FOR_ONE_BLOCK = 12288  # candidates, as in top_keys.cu
_SLAB_UNIT = 128  # tokens, so that no slab ends inside a team of teams.cuh


@op()
def select_keys(
    query: Tensor,
    key: Tensor,
    weights: Tensor | None,
    positions: Tensor,
    *,
    budget: int,
    group_size: int,
    local_groups: int = 0,
) -> Tensor:
    """The positions that each token attends to: int32 [tokens, lists, width], in order, and then -1.

    A sequence starts wherever `positions` is 0, and is cut into groups of `group_size` tokens. A token selects the best
    groups, up to `budget` tokens. Of equal scores, the earlier wins. There are two ways to score:

    - With `weights`, a token has one list. A group's score is the sum over the heads of weight * relu(query . key), for
      its last token's key. Only complete groups compete, and the unfinished one is selected on top of the budget.
    - With `local_groups`, each head has a list. A group's score is its highest query . key. The token's own group and
      those just before it, `local_groups` in all, are always selected, within the budget.

    query: [tokens, heads, dim]. key: [tokens, dim]. weights: float32 [tokens, heads].
    """
    selection = Selection(budget, group_size, local_groups)
    starts = (positions == 0).nonzero().flatten().tolist()
    spans = [slice(*bounds) for bounds in pairwise([*starts, len(positions)])]
    return torch.cat([_select(selection, query, key[span], weights, positions, span) for span in spans])


@op()
def cached_select_keys(
    query: Tensor,
    weights: Tensor | None,
    cache: Tensor,
    table: Tensor,
    slots: Tensor,
    positions: Tensor,
    *,
    budget: int,
    group_size: int,
    local_groups: int = 0,
) -> Tensor:
    """select_keys for a cache [1, blocks, tokens_per_block, 1, dim] that already holds this step's keys."""
    selection = Selection(budget, group_size, local_groups)
    result = _empty_lists(query, selection)
    for slot in slots.unique().tolist():
        rows = (slots == slot).nonzero().flatten()
        length = int(positions[rows].max()) + 1
        keys = cache[0, table[slot, : ceil_div(length, cache.shape[2])]].flatten(0, 2)[:length]
        result[rows] = _select(selection, query, keys, weights, positions, rows)
    return result


def _select(
    selection: Selection, query: Tensor, keys: Tensor, weights: Tensor | None, positions: Tensor, rows: slice | Tensor
) -> Tensor:
    """The lists of these rows, which are tokens of the sequence that has `keys`."""
    size = selection.group_size
    query = query[rows]
    positions = positions[rows]
    columns = torch.arange(selection.width, device=query.device)
    lists = _empty_lists(query, selection).copy_(columns)  # This is right for a token that keeps all its candidates.
    candidates = selection.candidates(positions)
    groups = keys[: len(keys) // size * size].unflatten(0, (len(keys) // size, size))
    choosing = (candidates > selection.kept).nonzero().flatten()
    step = max(1, _MOST_PRODUCTS // (query.shape[1] * len(keys)))
    for start in range(0, len(choosing), step):
        some = choosing[start : start + step]
        if weights is None:
            scores = torch.einsum("thd,gkd->thgk", query[some].float(), groups.float()).amax(3)
        else:
            scores = weights[rows][some, None] @ (query[some].float() @ groups[:, -1].float().T).relu_()
        ends = candidates[some, None, None]
        scores.masked_fill_(torch.arange(len(groups), device=query.device) >= ends, -torch.inf)
        best = scores.argsort(dim=2, descending=True, stable=True)[..., : selection.kept].sort().values
        kept_tokens = (best[..., None] * size + columns[:size]).flatten(2)
        tail = ends * size + columns[: selection.longest_tail]
        lists[some] = torch.cat([kept_tokens, tail.expand(-1, lists.shape[1], -1)], 2).int()
    return lists.masked_fill_(lists > positions[:, None, None], -1)


def _empty_lists(query: Tensor, selection: Selection) -> Tensor:
    tokens, heads, _ = query.shape
    return query.new_empty((tokens, heads if selection.by_head else 1, selection.width), dtype=torch.int32)


@fake(select_keys)
@fake(cached_select_keys)
def _(query: Tensor, *args: object, **sizes: int) -> Tensor:
    return _empty_lists(query, Selection(**sizes))


@cuda(cached_select_keys)
def _(*tensors: Any, **sizes: int) -> Tensor:
    query, weights, cache, table, slots, positions = tensors
    tokens, _, dim = query.shape
    if reason := obstacle(query, dim, _MOST_DIM):
        return torch_path(cached_select_keys, reason)(*tensors, **sizes)
    selection = Selection(**sizes)
    check_cache(cache, table, slots, positions)
    if (cache.dtype, cache.shape[3:]) != (query.dtype, (1, dim)) or selection.by_head != (weights is None):
        raise ValueError(f"An indexer needs a cache of one {query.dtype} key of {dim}, and weights or local groups.")

    query = aligned(query.contiguous())
    weights = None if weights is None else weights.float().contiguous()
    selected = _empty_lists(query, selection)
    lists = selected.shape[1]
    tokens_per_block = cache.shape[2]
    # A multiple of four, since top_keys loads so many scores at once.
    score_stride = 4 * ceil_div(pinned_length(table, tokens_per_block, window=0), 4 * selection.group_size)
    slab_tokens = max(1, min(tokens, _MOST_SCORES // (lists * score_stride)))
    if _SLAB_UNIT < slab_tokens < tokens:
        slab_tokens -= slab_tokens % _SLAB_UNIT
    scores = query.new_empty((slab_tokens, lists, score_stride), dtype=torch.float32)

    threads = 256 if selection.by_head else 1024  # A head has few groups to choose from.
    blocks = _blocks_for_a_list(slab_tokens * lists, score_stride)
    selector = kernel("top_keys", **selection.defines(), THREADS=threads, BLOCKS=blocks)
    for start in range(0, tokens, slab_tokens):
        slab = slice(start, start + slab_tokens)
        own_weights = None if weights is None else weights[slab]
        score(scores, selection, query[slab], own_weights, cache, table, slots[slab], positions[slab])
        grid = len(positions[slab]) * blocks, lists
        selector.launch(grid, threads, selected[slab], scores, score_stride, positions[slab])
    return selected


def _blocks_for_a_list(lists: int, candidates: int) -> int:
    """A few long lists would leave most of the GPU idle, so a cluster shares each."""
    gpu = current_gpu()
    if gpu.capability < 90 or candidates <= _MOST_FOR_ONE_BLOCK:
        return 1
    return next((blocks for blocks in (8, 4, 2) if lists * blocks <= gpu.multiprocessors), 1)
