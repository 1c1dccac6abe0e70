"""The top k of short rows, as in a router that `route` does not know."""

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import HALF_DTYPES, kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import ceil_div

_WARPS = 4
# A warp has a lane for each choice, and a whole row in its registers.
_MOST_CHOICES = 32
_WIDEST_ROW = 1024


def fits(x: Tensor, k: int) -> bool:
    return x.dtype in (*HALF_DTYPES, torch.float32) and 0 < k <= _MOST_CHOICES and k <= x.shape[-1] <= _WIDEST_ROW


@op()
def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The largest values along the last axis, in order, and their places."""
    values, places = x.topk(k)
    return values, places


@fake(top_k)
def _empty_results(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = *x.shape[:-1], k
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


@cuda(top_k)
def _(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if not fits(x, k):
        return torch_path(top_k, f"the kernel takes up to {_MOST_CHOICES} of {_WIDEST_ROW} floats")(x, k)
    results = _empty_results(x, k)
    if rows := x.numel() // x.shape[-1]:
        defines = {"BF16": x.dtype == torch.bfloat16, "WIDE": x.dtype == torch.float32, "WIDTH": x.shape[-1]}
        kernel("top_k", **defines, TOP_K=k, WARPS=_WARPS).launch(
            (ceil_div(rows, _WARPS),), 32 * _WARPS, *results, x.contiguous(), rows
        )
    return results
