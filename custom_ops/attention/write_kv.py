"""Store a step's keys and values in a layer's cache."""

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.kv_cache import as_stored, check_cache, fp8_obstacle, keys_and_values
from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, ceil_div
from autodeploy.custom_ops.linear.fp8 import FP8

_THREADS = 256


@op(mutates=("cache",))
def write_kv(key: Tensor, value: Tensor, cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor) -> None:
    """Write token t to `cache` where row `slots[t]` of `table` keeps `positions[t]`.

    key, value: [tokens, kv_heads, head_dim]
    cache: in the keys' dtype or FP8, and in one of three layouts:
        [2, blocks, tokens_per_block, kv_heads, head_dim] holds the keys and then the values.
        [1, ..., key_dim + value_dim] holds each key followed by its value, where their sizes differ.
        [1, ..., head_dim] is a latent cache, which is given its keys as the values too.
    table: [slots, columns] of block ids. It, `slots` and `positions` are int32.
    """
    tokens_per_block = cache.shape[2]
    blocks = table[slots, positions // tokens_per_block]
    offsets = positions % tokens_per_block
    keys, values = keys_and_values(cache, key.shape[2], value.shape[2])
    keys[blocks, offsets] = as_stored(key, cache.dtype)
    values[blocks, offsets] = as_stored(value, cache.dtype)


@fake(write_kv)
def _(key: Tensor, value: Tensor, cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor) -> None:
    return None


@cuda(write_kv)
def _(key: Tensor, value: Tensor, cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor) -> None:
    dtype = key.dtype if cache.dtype == FP8 else cache.dtype
    chunk = 16 // dtype.itemsize
    for size in (key.shape[2], value.shape[2]):
        ragged = f"a head of {size} values is no multiple of 16 bytes" if size % chunk else None
        if reason := ragged or fp8_obstacle(dtype, size, cache.dtype):
            return torch_path(write_kv, reason)(key, value, cache, table, slots, positions)
    keys, values = checked_targets(key, value, cache, table, slots, positions)
    sources = [arg for new in map(aligned, (key, value)) for arg in (new, *(n // chunk for n in new.stride()[:2]))]
    blocks = ceil_div(max(key.numel(), value.numel()), chunk * _THREADS)
    variant = kernel(
        "write_kv",
        BF16=dtype == torch.bfloat16,
        FP8_CACHE=cache.dtype == FP8,
        KV_HEADS=key.shape[1],
        KEY_CHUNKS=key.shape[2] // chunk,
        VALUE_CHUNKS=value.shape[2] // chunk,
        CACHE_CHUNKS=cache.shape[4] // chunk,
        TOKENS_PER_BLOCK=cache.shape[2],
    )
    if blocks:
        variant.launch((blocks,), _THREADS, *sources, keys, values, table, table.stride(0), slots, positions, len(key))
    return None


def checked_targets(
    key: Tensor, value: Tensor, cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Where in the cache a kernel writes these keys and values. Refuses those that do not fit it."""
    check_cache(cache, table, slots, positions)
    dtype = key.dtype if cache.dtype == FP8 else cache.dtype
    targets = keys_and_values(cache, key.shape[2], value.shape[2])
    sizes = key.shape[2], value.shape[2]
    fills_rows = sizes == (cache.shape[4],) * 2 or (len(cache) == 1 and sum(sizes) == cache.shape[4])
    if not fills_rows or any(
        new.dtype != dtype or new.shape[:2] != (len(slots), cache.shape[3]) for new in (key, value)
    ):
        raise ValueError(
            f"Keys of {key.dtype} {tuple(key.shape)} and values of {value.dtype} {tuple(value.shape)} must be "
            f"{len(slots)} tokens that fit the cache, which is {cache.dtype} {tuple(cache.shape)}."
        )
    return targets
