"""Everything between the QKV projection and attention: the heads' norms, rotary embedding and the cache write."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.kv_cache import fp8_obstacle
from autodeploy.custom_ops.attention.write_kv import checked_targets, write_kv
from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR, aligned, ceil_div, dense_weight, next_power_of_two, obstacle
from autodeploy.custom_ops.linear.fp8 import FP8
from autodeploy.custom_ops.linear.norm import rms_norm

THREADS = 128
MAX_HEAD_DIM = 32 * 2 * VECTOR  # one warp, with two vectors in each lane


class _Cache(ctypes.Structure):
    """`Cache` of rope_write_kv.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("keys", "values", "table", "slots", "positions")),
        *((name, ctypes.c_int) for name in ("table_stride", "tokens_per_block", "head_stride")),
    )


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
    *,
    value_norm: bool = False,
    interleaved: bool = False,
    scale: Tensor | None = None,
) -> Tensor:
    """Rotate `query` and `key`, store key and value as write_kv does, and return the query.

    query, key, value: [tokens, heads, head_dim]. The values may have another head size.
    cos, sin: [tokens, 1, rotary]. A head's first `rotary` values turn, their first half paired with their second.
    query_weight, key_weight: [head_dim], both or neither, for an RMSNorm of each head before it turns.
    value_norm: whether each value passes through an RMSNorm that has no weight.
    interleaved: whether each value that turns is paired with its neighbour instead.
    scale: [tokens, 1, 1], by which the whole query is multiplied after it turns.
    """
    if query_weight is not None and key_weight is not None:
        query = rms_norm(query, query_weight, eps)
        key = rms_norm(key, key_weight, eps)
    if value_norm:
        value = rms_norm(value, value.new_ones(value.shape[2]), eps)
    heads = query.shape[1]
    both = _rotate_in_place(torch.cat([query, key], 1), cos, sin, interleaved)  # half as many ops as apart
    references[write_kv](both[:, heads:], value, cache, table, slots, positions)
    return both[:, :heads].contiguous() if scale is None else both[:, :heads] * scale


@op()
def rope_query(
    query: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    interleaved: bool = False,
    scale: Tensor | None = None,
) -> Tensor:
    """What rope_write_kv does to the query, for a layer that attends to an earlier layer's cache."""
    if weight is not None:
        query = rms_norm(query, weight, eps)
    query = _rotate_in_place(query.clone(memory_format=torch.contiguous_format), cos, sin, interleaved)
    return query if scale is None else query * scale


def _rotate_in_place(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    turning = heads[..., : cos.shape[-1]]
    if interleaved:
        swapped = torch.stack([-turning[..., 1::2], turning[..., ::2]], -1).flatten(-2)
    else:
        first, second = turning.chunk(2, -1)
        swapped = torch.cat([-second, first], -1)
    torch.add(turning * cos, swapped * sin, out=turning)
    return heads


@fake(rope_query)
@fake(rope_write_kv)
def _(query: Tensor, *args: object, **kwargs: object) -> Tensor:
    return query.new_empty(query.shape)


@cuda(rope_write_kv)
def _(*args: Any, **options: Any) -> Tensor:
    query, key, value, cos, sin, query_weight, key_weight, eps, cache, table, slots, positions = args
    for size in (query.shape[2], value.shape[2]):
        if reason := obstacle(query, size, MAX_HEAD_DIM) or fp8_obstacle(query.dtype, size, cache.dtype):
            return torch_path(rope_write_kv, reason)(*args, **options)
    if (query.dtype, query.shape[2]) != (key.dtype, key.shape[2]):
        raise ValueError(f"The keys must be {query.dtype} heads of size {query.shape[2]}, like the queries.")
    targets = checked_targets(key, value, cache, table, slots, positions)
    pointers = [tensor.data_ptr() for tensor in (*targets, table, slots, positions)]
    target = _Cache(*pointers, table.stride(0), cache.shape[2], cache.shape[4])
    heads = [query, key, value]
    return _launch(heads, [cos, sin], [query_weight, key_weight], eps, target, cache.dtype == FP8, **options)


@cuda(rope_query)
def _(query: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float, **options: Any) -> Tensor:
    if reason := obstacle(query, query.shape[2], MAX_HEAD_DIM):
        return torch_path(rope_query, reason)(query, cos, sin, weight, eps, **options)
    no_heads = query[:, :0]
    return _launch([query, no_heads, no_heads], [cos, sin], [weight, None], eps, _Cache(), **options)


def _launch(
    heads: list[Tensor],
    angles: list[Tensor],
    weights: list[Tensor | None],
    eps: float,
    cache: _Cache,
    fp8_cache: bool = False,
    value_norm: bool = False,
    interleaved: bool = False,
    scale: Tensor | None = None,
) -> Tensor:
    """`heads` are the query, the key and the value, `angles` cos and sin, and `weights` those of the two norms."""
    query, key, value = heads
    tokens, query_heads, head_dim = query.shape
    head_vectors = next_power_of_two(max(head_dim, value.shape[2]) // VECTOR)
    lanes = min(head_vectors, 32)
    variant = kernel(
        "rope_write_kv",
        BF16=query.dtype == torch.bfloat16,
        FP8_CACHE=fp8_cache,
        HEAD_DIM=head_dim,
        VALUE_DIM=value.shape[2],
        ROTARY=angles[0].shape[-1],
        LANES=lanes,
        VECTORS=head_vectors // lanes,
        NORM=weights[0] is not None,
        VALUE_NORM=value_norm,
        INTERLEAVED=interleaved,
        SCALED=scale is not None,
        WIDE=weights[0] is not None and weights[0].dtype == torch.float32,
        WIDE_ANGLES=angles[0].dtype == torch.float32,
    )
    out = query.new_empty(query.shape)
    heads = [aligned(x) for x in heads]
    angles = [aligned(x.contiguous().view(-1)) for x in angles]
    weights = [None if weight is None else dense_weight(weight) for weight in weights]
    strides = [(ctypes.c_int * 2)(*x.stride()[:2]) for x in heads]
    grid = tokens, ceil_div((query_heads + 2 * key.shape[1]) * lanes, THREADS)
    scales = None if scale is None else scale.to(query.dtype).contiguous()
    if tokens:
        tensors = out, *heads, *angles, scales, *weights
        variant.launch(grid, THREADS, *tensors, cache, query_heads, key.shape[1], *strides, eps)
    return out
