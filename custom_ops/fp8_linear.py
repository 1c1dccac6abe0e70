"""A linear layer in FP8, together with the norm or the activation before it."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.fp8 import FP8, MULTIPLE, Quantizer, product
from autodeploy.custom_ops.fp8_matmul import matmul
from autodeploy.custom_ops.fused_linear import NO_NORMS, layout_for
from autodeploy.custom_ops.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.norm import Norms
from autodeploy.custom_ops.vectors import next_power_of_two

MAX_FUSED_ROWS = 2  # every block repeats the quantising, so beyond this a kernel of its own is faster
MAX_STREAMED_ROWS = 0
_MAX_VECTORS = 8  # that a thread of the fused kernel has registers for


@op()
def fp8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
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
    """x through a Quantizer, then a linear layer on the results of quantize_weight.

    Returns the result and add_norm's total. Without a residual the total is empty.
    """
    norms = Norms(residual, inner_weight, norm_weight, norm_bias, eps, center)
    codes, scales, total = Quantizer(activation, gated, norms).reference(x)
    return product(codes, scales, weight, weight_scales, bias).to(x.dtype), total


@fake(fp8_linear)
def _empty_results(x: Tensor, weight: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    _, _, _, _, residual, *_ = args
    return x.new_empty((*x.shape[:-1], len(weight))), x.new_empty(0 if residual is None else x.shape)


@cuda(fp8_linear)
def _(x: Tensor, weight: Tensor, factors: Tensor, bias: Tensor | None, *steps: Any) -> tuple[Tensor, Tensor]:
    quantizer = Quantizer(steps[0], steps[1], Norms(*steps[2:]))
    if reason := quantizer.obstacle(x) or _obstacle(quantizer.inputs(x), weight, factors, bias):
        return torch_path(fp8_linear, reason)(x, weight, factors, bias, *steps)
    out, (outputs, width) = x.new_empty((*x.shape[:-1], len(weight))), weight.shape
    rows = out.numel() // outputs
    # Choosing by the next power of two means that warming up on those has compiled all there is.
    layout = layout_for(next_power_of_two(rows), width // 2) if 0 < rows <= 16 else None
    if (
        layout
        and rows <= MAX_FUSED_ROWS
        and (defines := quantizer.defines(x, layout.threads))["VECTORS"] <= _MAX_VECTORS
    ):
        arguments, total = quantizer.arguments(x)
        layout.launch(out, (arguments, weight, bias), width // 2, 0, False, factors, None, FP8=1, PROLOGUE=1, **defines)
        return out, total
    codes, scales, total = quantizer.launch(x)
    if layout and rows <= MAX_STREAMED_ROWS:
        pairs = codes.view(x.dtype)
        defines = Quantizer().defines(pairs, layout.threads) | {"VECTORS": 1}
        layout.launch(
            out,
            (NO_NORMS.arguments(pairs, total), weight, bias),
            width // 2,
            0,
            False,
            factors,
            scales,
            FP8=1,
            PROLOGUE=0,
            **defines,
        )
    elif rows:
        matmul(out.view(rows, outputs), codes.view(rows, width), scales.view(rows), weight, factors, bias)
    return out, total


def _obstacle(x: Tensor, weight: Tensor, factors: Tensor, bias: Tensor | None) -> str | None:
    vectors = [(factors, torch.float32), *([] if bias is None else [(bias, x.dtype)])]
    fits = weight.shape[1:] == x.shape[-1:] and weight.dtype == FP8
    if not fits or any((vector.shape, vector.dtype) != (weight.shape[:1], dtype) for vector, dtype in vectors):
        return "the weights' shapes or dtypes do not fit the input"
    if any(size % MULTIPLE for size in weight.shape):
        return f"the sizes {list(weight.shape)} are not multiples of {MULTIPLE}"
    tensors = weight, *(vector for vector, _ in vectors)
    dense = all(tensor.is_contiguous() and tensor.storage_offset() % MULTIPLE == 0 for tensor in tensors)
    return None if dense else "the weights are not contiguous and aligned"
