"""Everything between the QKV projection and attention: QK-norm, rotary embedding and the cache write."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.kv_cache import check_cache, fp8_obstacle
from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR, aligned, ceil_div, dense_weight, next_power_of_two, obstacle
from autodeploy.custom_ops.linear.fp8 import FP8
from autodeploy.custom_ops.linear.norm import rms_norm

THREADS = 128
MAX_HEAD_DIM = 32 * VECTOR  # one warp


@op(mutates=("cache",))
def rope_write_kv(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    cache: Tensor,
    table: Tensor,
    slots: Tensor,
    positions: Tensor,
) -> Tensor:
    """Rotate `query` and `key`, store key and value as write_kv does, and return the query.

    query, key, value: [tokens, heads, head_dim]
    cos, sin: [tokens, 1, rotary]. A head's first `rotary` values turn, their first half paired with their second.
    query_weight, key_weight: [head_dim], both or neither, for an RMSNorm of each head before it turns.
    """
    if query_weight is not None and key_weight is not None:
        query, key = rms_norm(query, query_weight, eps), rms_norm(key, key_weight, eps)
    heads = query.shape[1]
    both = torch.cat([query, key], 1)  # halves the number of ops
    turning = both[..., : cos.shape[-1]]
    first, second = turning.chunk(2, -1)
    torch.add(turning * cos, torch.cat([-second, first], -1) * sin, out=turning)
    references[write_kv](both[:, heads:], value, cache, table, slots, positions)
    return both[:, :heads].contiguous()


@fake(rope_write_kv)
def _(query: Tensor, *args: object) -> Tensor:
    return query.new_empty(query.shape)


@cuda(rope_write_kv)
def _(*args: Any) -> Tensor:
    query, key, value, cos, sin, query_weight, key_weight, eps, cache, table, slots, positions = args
    tokens, heads, head_dim = query.shape
    kv_heads = key.shape[1]
    if reason := obstacle(query, head_dim, MAX_HEAD_DIM) or fp8_obstacle(query.dtype, head_dim, cache.dtype):
        return torch_path(rope_write_kv, reason)(*args)
    check_cache(cache, table, slots, positions)
    dtype = query.dtype if cache.dtype == FP8 else cache.dtype
    if any(x.dtype != dtype for x in (query, key, value)) or cache.shape[3:] != (kv_heads, head_dim):
        raise ValueError(f"The cache must be {query.dtype} like the heads, and hold {kv_heads} of size {head_dim}.")

    out = query.new_empty(query.shape)
    lanes = next_power_of_two(head_dim // VECTOR)
    variant = kernel(
        "rope_write_kv",
        BF16=query.dtype == torch.bfloat16,
        FP8_CACHE=cache.dtype == FP8,
        HEAD_DIM=head_dim,
        ROTARY=cos.shape[-1],
        LANES=lanes,
        NORM=query_weight is not None,
        WIDE=query_weight is not None and query_weight.dtype == torch.float32,
        WIDE_ANGLES=cos.dtype == torch.float32,
    )
    inputs = [aligned(x) for x in (query, key, value)]
    angles = [aligned(x.contiguous().view(-1)) for x in (cos, sin)]
    weights = [None if w is None else dense_weight(w) for w in (query_weight, key_weight)]
    if tokens:
        variant.launch(
            (tokens, ceil_div((heads + 2 * kv_heads) * lanes, THREADS)),
            THREADS,
            *(out, *inputs, *angles, *weights, *cache, table, slots, positions),
            *(heads, kv_heads, *((ctypes.c_int * 2)(*x.stride()[:2]) for x in inputs)),
            *(table.stride(0), cache.shape[2], ctypes.c_int64(cache.stride(1)), eps),
        )
    return out
