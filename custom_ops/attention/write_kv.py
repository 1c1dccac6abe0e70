"""Store a step's keys and values in a layer's cache."""

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.kv_cache import as_stored, check_cache, fp8_obstacle
from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, ceil_div
from autodeploy.custom_ops.linear.fp8 import FP8

_THREADS = 256


@op(mutates=("cache",))
def write_kv(key: Tensor, value: Tensor, cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor) -> None:
    """Write token t to `cache` where row `slots[t]` of `table` keeps `positions[t]`.

    key, value: [tokens, kv_heads, head_dim]
    cache: [2, blocks, tokens_per_block, kv_heads, head_dim], keys then values. A latent cache has 1 in place
        of the 2, and is given its keys as the values too. Its dtype is the keys', or FP8.
    table: [slots, columns] of block ids. It, `slots` and `positions` are int32.
    """
    tokens_per_block = cache.shape[2]
    blocks, offsets = table[slots, positions // tokens_per_block], positions % tokens_per_block
    cache[0, blocks, offsets] = as_stored(key, cache.dtype)
    cache[-1, blocks, offsets] = as_stored(value, cache.dtype)


@fake(write_kv)
def _(key: Tensor, value: Tensor, cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor) -> None:
    return None


@cuda(write_kv)
def _(key: Tensor, value: Tensor, cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor) -> None:
    _, _, tokens_per_block, kv_heads, head_dim = cache.shape
    dtype = key.dtype if cache.dtype == FP8 else cache.dtype
    tokens, chunk = len(key), 16 // dtype.itemsize
    ragged = f"a head of {head_dim} values is no multiple of 16 bytes" if head_dim % chunk else None
    if reason := ragged or fp8_obstacle(dtype, head_dim, cache.dtype):
        return torch_path(write_kv, reason)(key, value, cache, table, slots, positions)
    check_cache(cache, table, slots, positions)
    if any(new.dtype != dtype or new.shape != (len(slots), kv_heads, head_dim) for new in (key, value)):
        raise ValueError(f"Keys and values must be {dtype} {(len(slots), kv_heads, head_dim)} to fit the cache.")
    sources = [arg for new in map(aligned, (key, value)) for arg in (new, *(n // chunk for n in new.stride()[:2]))]
    blocks = ceil_div(key.numel(), chunk * _THREADS)
    if not blocks:
        return None
    sizes = {"KV_HEADS": kv_heads, "HEAD_CHUNKS": head_dim // chunk, "TOKENS_PER_BLOCK": tokens_per_block}
    kernel("write_kv", BF16=dtype == torch.bfloat16, FP8_CACHE=cache.dtype == FP8, **sizes).launch(
        (blocks,), _THREADS, *sources, cache[0], cache[-1], table, table.stride(0), slots, positions, tokens
    )
    return None
