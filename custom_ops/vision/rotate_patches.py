"""Rope for a vision tower, in one kernel where torch takes fourteen."""

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, obstacle

_THREADS = 128


@op()
def rotate_patches(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`query` and `key` are [patches, heads, head_dim], and `cos` and `sin` are [patches, head_dim]."""

    def rotated(x: Tensor) -> Tensor:
        low, high = x.float().chunk(2, -1)
        turned = torch.cat([-high, low], -1)
        return (x.float() * cos[:, None].float() + turned * sin[:, None].float()).to(x.dtype)

    return rotated(query), rotated(key)


@fake(rotate_patches)
def _empty_results(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape)


@cuda(rotate_patches)
def _(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if not fits(query, key, cos, sin):
        raise ValueError(f"rotate_patches cannot take {[tuple(each.shape) for each in (query, key, cos, sin)]}.")
    patches, heads, head_dim = query.shape
    if reason := obstacle(query, head_dim):
        return torch_path(rotate_patches, reason)(query, key, cos, sin)
    results = _empty_results(query, key, cos, sin)
    if patches:
        inputs = [aligned(each.flatten(1)) for each in (query, key)]
        factors = [aligned(each.float().contiguous()) for each in (cos, sin)]
        strides = [each.stride(0) for each in inputs]
        variant = kernel("rotate_patches", BF16=query.dtype == torch.bfloat16)
        variant.launch((patches,), _THREADS, *results, *inputs, *factors, *strides, heads, head_dim)
    return results


def fits(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether these are arguments for rotate_patches."""
    if query.ndim != 3 or key.shape != query.shape or key.dtype != query.dtype:
        return False
    patches, _, head_dim = query.shape
    return cos.shape == sin.shape == (patches, head_dim)
