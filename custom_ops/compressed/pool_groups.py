"""Compress each group of tokens into one entry: over packed whole sequences, and over a paged cache."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.kv_cache import check_cache
from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div, dense_weight, obstacle

_WARPS = 16


def pooled_tokens(bias: Tensor, overlap: bool) -> int:
    return len(bias) * (1 + overlap)


def entry_size(bias: Tensor, overlap: bool) -> int:
    return bias.shape[1] // (1 + overlap)


@op()
def pool_groups(rows: Tensor, bias: Tensor, positions: Tensor, *, overlap: bool) -> Tensor:
    """The last token of each group gets the group's entry, and every other token zeros: [tokens, entry size].

    In each column, the entry is the mean of the group's values, weighted by the softmax of its gates plus `bias`.
    A sequence starts wherever `positions` is 0.

    rows: [tokens, 2 * width], the values and then the gates.
    bias: [tokens in a group, width].
    overlap: the group before takes part too. It gives the first half of its columns, and the group itself the second.
    """
    ends, back = _ends(bias, positions, overlap)
    result = rows.new_zeros(len(rows), entry_size(bias, overlap))
    result[ends] = _pool(rows[(ends[:, None] - back).clamp(min=0)], bias, positions[ends, None] - back, overlap)
    return result


@op()
def cached_pool_groups(
    cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor, bias: Tensor, *, overlap: bool
) -> Tensor:
    """pool_groups for a cache [1, blocks, tokens_per_block, 1, 2 * width] that already holds this step's rows."""
    ends, back = _ends(bias, positions, overlap)
    pooled = positions[ends, None] - back
    stored = pooled.clamp(min=0)
    tokens_per_block = cache.shape[2]
    rows = cache[0, table[slots[ends, None], stored // tokens_per_block], stored % tokens_per_block, 0]
    result = cache.new_zeros(len(positions), entry_size(bias, overlap))
    result[ends] = _pool(rows, bias, pooled, overlap)
    return result


def _ends(bias: Tensor, positions: Tensor, overlap: bool) -> tuple[Tensor, Tensor]:
    """The tokens that end a group, and how far back from such a token each pooled one lies."""
    ends = ((positions + 1) % len(bias) == 0).nonzero().flatten()
    return ends, torch.arange(pooled_tokens(bias, overlap), device=positions.device).flip(0)


def _pool(rows: Tensor, bias: Tensor, positions: Tensor, overlap: bool) -> Tensor:
    """`rows` is [groups, pooled tokens, 2 * width]. Those whose `positions` are negative do not exist."""
    missing = (positions < 0)[..., None]
    values, gates = rows.float().chunk(2, -1)
    values = values.masked_fill(missing, 0)
    gates = (gates + bias.repeat(1 + overlap, 1)).masked_fill(missing, -torch.inf)
    if overlap:
        group = len(bias)
        half = entry_size(bias, overlap)
        values, gates = (torch.cat([each[:, :group, :half], each[:, group:, half:]], 1) for each in (values, gates))
    return (values * gates.softmax(1)).sum(1).to(rows.dtype)


@fake(pool_groups)
def _(rows: Tensor, bias: Tensor, positions: Tensor, *, overlap: bool) -> Tensor:
    return rows.new_empty(positions.shape[0], entry_size(bias, overlap))


@fake(cached_pool_groups)
def _(cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor, bias: Tensor, *, overlap: bool) -> Tensor:
    return cache.new_empty(positions.shape[0], entry_size(bias, overlap))


@cuda(cached_pool_groups)
def _(*tensors: Any, overlap: bool) -> Tensor:
    cache, table, slots, positions, bias = tensors
    size = entry_size(bias, overlap)
    if reason := obstacle(cache, size):
        return torch_path(cached_pool_groups, reason)(*tensors, overlap=overlap)
    check_cache(cache, table, slots, positions)
    if cache.shape[3:] != (1, 2 * bias.shape[1]):
        raise ValueError(f"A cache of {tuple(cache.shape)} does not hold values and gates of {bias.shape[1]}.")
    result = cache.new_empty(len(positions), size)
    kernel(
        "pool_groups",
        BF16=cache.dtype == torch.bfloat16,
        GROUP_TOKENS=len(bias),
        OVERLAP=overlap,
        DIM=size,
        TOKENS_PER_BLOCK=cache.shape[2],
        WARPS=_WARPS,
    ).launch(
        (len(positions), ceil_div(size, VECTOR * _WARPS)),
        32 * _WARPS,
        *(result, cache, table, table.stride(0), slots, positions, dense_weight(bias, torch.float32)),
    )
    return result
