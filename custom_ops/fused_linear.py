"""A linear layer together with the norm before it and the activation after it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.activation import ACTIVATION_NUMBERS, ACTIVATIONS, gated_activation, gated_activation_cuda
from autodeploy.custom_ops.kernel import current_gpu, kernel
from autodeploy.custom_ops.library import cuda, fake, op, references, torch_path
from autodeploy.custom_ops.norm import Norms
from autodeploy.custom_ops.vectors import VECTOR, ceil_div, next_power_of_two, obstacle

MAX_ROWS = 16  # beyond this, cuBLAS
MAX_NORM_ROWS = 2  # every block repeats the norm, so beyond this a kernel of its own is faster
WARPS, STAGES, TILE, PIECE = 8, 8, 8, 64  # see csrc/fused_linear.cu
BLOCKS = 2  # on each multiprocessor
NO_NORMS = Norms(None, None, None, None, 0.0, False)


@op()
def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    gated: bool,
    residual: Tensor | None,
    inner_weight: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    center: bool,
) -> tuple[Tensor, Tensor]:
    """add_norm, linear, then the activation, which is gated_activation if `gated`.

    Returns the result and add_norm's total. Without a residual the total is empty.
    """
    x, total = Norms(residual, inner_weight, norm_weight, norm_bias, eps, center).reference(x)
    x = F.linear(x, weight, bias)
    x = references[gated_activation](x, activation) if gated else ACTIVATIONS[activation](x)
    return x, x.new_empty(0) if residual is None else total


@fake(fused_linear)
def _empty_results(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gated: bool, residual: Tensor | None, *rest: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty((*x.shape[:-1], len(weight) // (1 + gated))), x.new_empty(0 if residual is None else x.shape)


@cuda(fused_linear)
def _(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gated: bool, *norm_args: Any
) -> tuple[Tensor, Tensor]:
    norms, width = Norms(*norm_args), x.shape[-1]
    if reason := (norms.obstacle(x) if norms.present else obstacle(x, width)) or _obstacle(weight, bias):
        return torch_path(fused_linear, reason)(x, weight, bias, activation, gated, *norm_args)

    # Choosing by the next power of two means that warming up on those has compiled all there is.
    rows = x.numel() // width
    bucket = next_power_of_two(rows)
    few_rows = 0 < rows <= MAX_ROWS and _shared_memory(bucket, width) <= current_gpu().shared_memory - 1024
    if few_rows and (bucket <= MAX_NORM_ROWS or not norms.present):
        return _launch(x, weight, bias, activation, gated, norms)
    x, total = norms.launch(x) if norms.present else (x, x)
    if few_rows:
        x, _ = _launch(x, weight, bias, activation, gated, NO_NORMS)
    else:
        x = F.linear(x, weight, bias)
        x = gated_activation_cuda(x, activation) if gated else ACTIVATIONS[activation](x)
    return x, x.new_empty(0) if norms.residual is None else total


def _obstacle(weight: Tensor, bias: Tensor | None) -> str | None:
    dense = weight.is_contiguous() and weight.storage_offset() % VECTOR == 0 and (bias is None or bias.is_contiguous())
    return None if dense else "the weights are not contiguous and aligned"


def _pitch(width: int) -> int:
    """Of x in shared memory. One vector more puts neighbouring rows in different banks."""
    return ceil_div(width, PIECE) * PIECE + VECTOR


def _shared_memory(rows: int, width: int) -> int:
    return WARPS * TILE * (2 * STAGES * PIECE + 2 * 4 * 16) + 2 * rows * _pitch(width)


def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gated: bool, norms: Norms
) -> tuple[Tensor, Tensor]:
    out, total = _empty_results(x, weight, bias, activation, gated, norms.residual)
    width, outputs, threads = x.shape[-1], out.shape[-1], 32 * WARPS
    rows = x.numel() // width
    defines = norms.defines(x, threads) | ({} if norms.present else {"VECTORS": 1})  # one variant for all widths
    blocks = min(ceil_div(outputs, TILE), BLOCKS * current_gpu().multiprocessors)
    kernel("fused_linear", WARPS=WARPS, STAGES=STAGES, PROLOGUE=norms.present, **defines).launch(
        (blocks,),
        threads,
        *(out, norms.arguments(x, total), weight, bias),
        *(rows, outputs, _pitch(width), ACTIVATION_NUMBERS[activation], gated),
        shared=_shared_memory(rows, width),
    )
    return out, total
