"""What comes just before latent attention: the latent's norm, rotary embedding and the cache write."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.kv_cache import check_cache, fp8_obstacle
from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, ceil_div, dense_weight, obstacle
from autodeploy.custom_ops.linear.fp8 import FP8
from autodeploy.custom_ops.linear.norm import rms_norm

_WARPS = 6
_MAX_RANK = 2048  # a latent stays in one warp's registers


@op(mutates=("cache",))
def rope_write_latent(
    query: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    weight: Tensor | None,
    eps: float,
    cache: Tensor,
    table: Tensor,
    slots: Tensor,
    positions: Tensor,
) -> Tensor:
    """Rotate `shared_key` and as many of each query head's last values, fill a latent cache, and return the query.

    query: [tokens, heads, own + shared]
    latent: [tokens, 1, rank]. With a `weight` it passes through an RMSNorm.
    shared_key, cos, sin: [tokens, 1, shared]. Neighbours turn together if `interleaved`, or else the two halves.
    """
    own = query.shape[2] - shared_key.shape[2]
    both = torch.cat([query[..., own:], shared_key], 1)  # halves the number of ops
    axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = both.unflatten(-1, shape).unbind(axis)
    turned = (both * cos + torch.stack([-second, first], axis).flatten(-2) * sin).to(query.dtype)
    key = torch.cat([latent if weight is None else rms_norm(latent, weight, eps), turned[:, -1:]], 2)
    references[write_kv](key, key, cache, table, slots, positions)
    return torch.cat([query[..., :own], turned[:, :-1]], 2)


@fake(rope_write_latent)
def _(query: Tensor, *args: object) -> Tensor:
    return query.new_empty(query.shape)


@cuda(rope_write_latent)
def _(*args: Any) -> Tensor:
    query, latent, shared_key, cos, sin, interleaved, weight, eps, cache, table, slots, positions = args
    (tokens, heads, head_dim) = query.shape
    rank = latent.shape[2]
    shared = shared_key.shape[2]
    reason = obstacle(query, head_dim) or obstacle(latent, rank, _MAX_RANK) or obstacle(shared_key, shared)
    if reason := reason or fp8_obstacle(query.dtype, rank + shared, cache.dtype):
        return torch_path(rope_write_latent, reason)(*args)
    check_cache(cache, table, slots, positions)
    dtype = query.dtype if cache.dtype == FP8 else cache.dtype
    if any(x.dtype != dtype for x in (query, latent, shared_key)) or cache.shape[3:] != (1, rank + shared):
        raise ValueError(f"The cache must be {query.dtype} like the query, and hold one head of size {rank + shared}.")

    out = query.new_empty(query.shape)
    variant = kernel(
        "rope_write_latent",
        BF16=query.dtype == torch.bfloat16,
        FP8_CACHE=cache.dtype == FP8,
        RANK=rank,
        OWN=head_dim - shared,
        SHARED=shared,
        INTERLEAVED=interleaved,
        NORM=weight is not None,
        WIDE=weight is not None and weight.dtype == torch.float32,
        WIDE_ANGLES=cos.dtype == torch.float32,
    )
    query, latent, shared_key = map(aligned, (query, latent, shared_key))
    angles = [aligned(x.contiguous().view(-1)) for x in (cos, sin)]
    if tokens:
        variant.launch(
            (tokens, ceil_div(1 + heads, _WARPS)),
            32 * _WARPS,
            *(out, query, latent, shared_key, *angles, None if weight is None else dense_weight(weight)),
            *(cache, table, slots, positions, heads, (ctypes.c_int * 2)(*query.stride()[:2])),
            *(latent.stride(0), shared_key.stride(0), table.stride(0), cache.shape[2], eps),
        )
    return out
