"""Score each token's earlier keys, and list the best: over packed whole sequences, and over a paged cache."""

from itertools import pairwise

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.kv_cache import check_cache
from autodeploy.custom_ops.attention.layer import pinned_length
from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, ceil_div, obstacle

_MOST_PRODUCTS = 1 << 24  # that the reference holds at once
_MOST_SCORES = 1 << 26  # that the kernels hold at once. A longer step goes in slabs of tokens
_MOST_DIM = 256
_SCORING_WARPS = 8  # in a block
_MOST_SCORING_WARPS = 1 << 14  # in a grid, since even an idle one takes time
_SMALLEST_PART = 256  # mirrors score_keys.cu
_SELECTING_THREADS = 1024


def selection_width(budget: int, group_size: int) -> int:
    """Of a token's list: its whole groups, and an unfinished one."""
    return budget // group_size * group_size + group_size - 1


@op()
def select_keys(
    query: Tensor, key: Tensor, weights: Tensor, positions: Tensor, *, budget: int, group_size: int
) -> Tensor:
    """The positions that each token attends to: int32 [tokens, width], in order, and then -1.

    A sequence starts wherever `positions` is 0, and is cut into groups of `group_size` tokens. A group's key is that of
    its last token, and its score is the sum over the heads of weight * relu(query . key). A token selects the best of
    its complete groups, up to `budget` tokens, and all of its unfinished one. Of equal scores, the earlier wins.

    query: [tokens, heads, dim]. key: [tokens, dim]. weights: float32 [tokens, heads].
    """
    starts = (positions == 0).nonzero().flatten().tolist()
    spans = [slice(*bounds) for bounds in pairwise([*starts, len(positions)])]
    group_keys = [key[span][group_size - 1 :: group_size] for span in spans]
    return torch.cat(
        [
            _select(query[span], keys, weights[span], positions[span], budget, group_size)
            for span, keys in zip(spans, group_keys, strict=True)
        ]
    )


@op()
def cached_select_keys(
    query: Tensor,
    weights: Tensor,
    cache: Tensor,
    table: Tensor,
    slots: Tensor,
    positions: Tensor,
    *,
    budget: int,
    group_size: int,
) -> Tensor:
    """select_keys for a cache [1, blocks, tokens_per_block, 1, dim] that already holds this step's keys."""
    tokens_per_block = cache.shape[2]
    result = positions.new_empty(len(query), selection_width(budget, group_size))
    for slot in slots.unique().tolist():
        rows = (slots == slot).nonzero().flatten()
        length = int(positions[rows].max()) + 1
        last_tokens = torch.arange(length // group_size, device=query.device) * group_size + group_size - 1
        keys = cache[0, table[slot, last_tokens // tokens_per_block], last_tokens % tokens_per_block, 0]
        result[rows] = _select(query[rows], keys, weights[rows], positions[rows], budget, group_size)
    return result


def _select(query: Tensor, keys: Tensor, weights: Tensor, positions: Tensor, budget: int, group_size: int) -> Tensor:
    """For some tokens of one sequence, whose groups have these keys."""
    kept = budget // group_size
    columns = torch.arange(selection_width(budget, group_size), device=query.device)
    lists = columns.repeat(len(query), 1)  # right for the tokens that keep all their candidates
    candidates = (positions + 1) // group_size
    choosing = (candidates > kept).nonzero().flatten()
    if len(choosing):
        keys = keys.float()
        for rows in choosing.split(max(1, _MOST_PRODUCTS // (query.shape[1] * len(keys)))):
            scores = torch.einsum("th,thk->tk", weights[rows], (query[rows].float() @ keys.T).relu_())
            scores.masked_fill_(torch.arange(len(keys), device=query.device) >= candidates[rows, None], -torch.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :kept].sort().values
            groups = torch.cat([best, candidates[rows, None]], 1)
            lists[rows] = groups[:, columns // group_size] * group_size + columns % group_size
    return lists.masked_fill_(lists > positions[:, None], -1).int()


@fake(select_keys)
@fake(cached_select_keys)
def _(query: Tensor, *args: object, budget: int, group_size: int) -> Tensor:
    return query.new_empty((query.shape[0], selection_width(budget, group_size)), dtype=torch.int32)


@cuda(cached_select_keys)
def _(
    query: Tensor,
    weights: Tensor,
    cache: Tensor,
    table: Tensor,
    slots: Tensor,
    positions: Tensor,
    *,
    budget: int,
    group_size: int,
) -> Tensor:
    tokens, heads, dim = query.shape
    if reason := obstacle(query, dim, _MOST_DIM):
        reference = torch_path(cached_select_keys, reason)
        return reference(query, weights, cache, table, slots, positions, budget=budget, group_size=group_size)
    check_cache(cache, table, slots, positions)
    if (cache.dtype, cache.shape[3:], weights.dtype) != (query.dtype, (1, dim), torch.float32):
        raise ValueError(f"The indexer's cache must hold one {query.dtype} key of {dim}, and its weights be float32.")

    query = aligned(query.contiguous())
    weights = weights.contiguous()
    tokens_per_block = cache.shape[2]
    most_candidates = ceil_div(pinned_length(table, tokens_per_block, window=0), 4 * group_size) * 4
    slab_tokens = max(1, min(tokens, _MOST_SCORES // most_candidates))
    scores = weights.new_empty(slab_tokens, most_candidates)
    selected = positions.new_empty(tokens, selection_width(budget, group_size))

    selection = {"GROUP_SIZE": group_size, "KEPT": budget // group_size}
    sizes = {"HEADS": heads, "DIM": dim, "TOKENS_PER_BLOCK": tokens_per_block, "WARPS": _SCORING_WARPS}
    scoring = kernel("score_keys", BF16=query.dtype == torch.bfloat16, **selection, **sizes)
    selecting = kernel("top_keys", **selection, THREADS=_SELECTING_THREADS, WIDTH=selected.shape[1])
    for start in range(0, tokens, slab_tokens):
        slab = slice(start, start + slab_tokens)
        count = len(positions[slab])
        parts = max(1, min(ceil_div(most_candidates, _SMALLEST_PART), _MOST_SCORING_WARPS // count))
        inputs = query[slab], weights[slab], cache, table, table.stride(0), slots[slab], positions[slab]
        blocks = ceil_div(count * parts, _SCORING_WARPS)
        scoring.launch((blocks,), 32 * _SCORING_WARPS, scores, most_candidates, *inputs, count, parts)
        selecting.launch((count,), _SELECTING_THREADS, selected[slab], scores, most_candidates, positions[slab])
    return selected
