"""A paged cache with one entry for each group of tokens.

An entry lies in the block of its group's last token, so it is shared, evicted and offloaded with that token. To the
rest of the system this is a latent cache with a few columns for each token. Here a block's memory is a list of entries.
"""

from typing import Any

from torch import Tensor

from autodeploy.custom_ops.attention.kv_cache import check_cache
from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR, aligned, ceil_div, obstacle

_THREADS = 256


def columns_per_token(dim: int, group_size: int, tokens_per_block: int) -> int:
    """Enough for all the groups that can end in one block."""
    columns = ceil_div(ceil_div(tokens_per_block, group_size) * dim, tokens_per_block)
    return VECTOR * ceil_div(columns, VECTOR)


def entries_of(cache: Tensor, dim: int, group_size: int) -> Tensor:
    """A view [blocks, entries in a block, dim]."""
    count = ceil_div(cache.shape[2], group_size)
    return cache[0].flatten(1)[:, : count * dim].unflatten(1, (count, dim))


def places(cache: Tensor, table: Tensor, slots: Tensor | int, ends: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """The index into `entries_of` for the groups whose last tokens are at the positions `ends`."""
    tokens_per_block = cache.shape[2]
    return table[slots, ends // tokens_per_block], ends % tokens_per_block // group_size


def group_defines(cache: Tensor, dim: int, group_size: int) -> dict[str, int]:
    """Of group_cache.cuh."""
    _, _, tokens_per_block, _, columns = cache.shape
    if cache.shape[3:] != (1, columns_per_token(dim, group_size, tokens_per_block)):
        raise ValueError(f"A cache of {tuple(cache.shape)} is not one for groups of {group_size} tokens and {dim}.")
    return {"GROUP_TOKENS": group_size, "ENTRY_DIM": dim, "BLOCK_VECTORS": tokens_per_block * columns // VECTOR}


@op(mutates=("cache",))
def write_groups(
    entries: Tensor, cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor, *, group_size: int
) -> None:
    """Store the rows of `entries`, [tokens, dim], whose tokens end a group."""
    ends = (positions + 1) % group_size == 0
    index = places(cache, table, slots[ends], positions[ends], group_size)
    entries_of(cache, entries.shape[1], group_size)[index] = entries[ends]


@fake(write_groups)
def _(*tensors: Tensor, group_size: int) -> None:
    return None


@cuda(write_groups)
def _(*tensors: Any, group_size: int) -> None:
    entries, cache, table, slots, positions = tensors
    tokens, dim = entries.shape
    if reason := obstacle(entries, dim):
        return torch_path(write_groups, reason)(*tensors, group_size=group_size)
    check_cache(cache, table, slots, positions)
    if entries.dtype != cache.dtype:
        raise ValueError(f"Entries of {entries.dtype} do not fit a cache of {cache.dtype}.")
    entries = aligned(entries)
    kernel("write_groups", **group_defines(cache, dim, group_size), TOKENS_PER_BLOCK=cache.shape[2]).launch(
        (ceil_div(entries.numel(), VECTOR * _THREADS),),
        _THREADS,
        *(cache, entries, entries.stride(0) // VECTOR, table, table.stride(0), slots, positions, tokens),
    )
    return None
