"""A linear layer in FP8, together with the norm or the activation before it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.linear.activation import ACTIVATION_NUMBERS
from autodeploy.custom_ops.linear.fp8 import FP8, MULTIPLE, PLAIN, Quantizer, product
from autodeploy.custom_ops.linear.fused_linear import Layout
from autodeploy.custom_ops.linear.norm import Norms
from autodeploy.custom_ops.linear.tiled_linear import tiling_for

# One row takes fused_linear.cu. Each of its blocks repeats the quantising, so more are faster in two kernels.
_LAYOUT = Layout(2, 8, 5)
_MAX_VECTORS = 8  # that a thread of the fused kernel has registers for
_MEMORY_BOUND_ROWS = 128  # with more, a matmul waits for the multiprocessors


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
    layer, quantizer = Layer(weight, factors, bias), Quantizer(steps[0], steps[1], Norms(*steps[2:]))
    if reason := layer.obstacle(x, quantizer):
        return torch_path(fp8_linear, reason)(x, *layer, *steps)
    return layer.launch(x, quantizer)[:2]


class Layer(NamedTuple):
    weight: Tensor
    factors: Tensor
    bias: Tensor | None

    def obstacle(self, x: Tensor, before: Quantizer) -> str | None:
        if reason := before.obstacle(x):
            return reason
        weight, factors, bias = self
        vectors = [(factors, torch.float32), *([] if bias is None else [(bias, x.dtype)])]
        fits = weight.shape[1:] == before.inputs(x).shape[-1:] and weight.dtype == FP8
        if not fits or any((vector.shape, vector.dtype) != (weight.shape[:1], dtype) for vector, dtype in vectors):
            return "the weights' shapes or dtypes do not fit the input"
        if any(size % MULTIPLE for size in weight.shape):
            return f"the sizes {list(weight.shape)} are not multiples of {MULTIPLE}"
        tensors = weight, *(vector for vector, _ in vectors)
        dense = all(tensor.is_contiguous() and tensor.storage_offset() % MULTIPLE == 0 for tensor in tensors)
        return None if dense else "the weights are not contiguous and aligned"

    def launch(
        self, x: Tensor, before: Quantizer, after: Quantizer = PLAIN, discard: bool = False
    ) -> tuple[Tensor, Tensor, Quantizer]:
        """The result, the total, and what remains of `after`: our matmuls end with its activation, but not cuBLAS."""
        weight, factors, bias = self
        rows, (outputs, width) = x.numel() // x.shape[-1], weight.shape
        activated, defines = (*x.shape[:-1], outputs // (1 + after.gated)), before.defines(x, _LAYOUT.threads)
        if rows == 1 and _LAYOUT.fits(rows, width // 2) and defines["VECTORS"] <= _MAX_VECTORS:
            out, (arguments, total) = x.new_empty(activated), before.arguments(x)
            ending = ACTIVATION_NUMBERS[after.activation], after.gated
            _LAYOUT.launch(out, (arguments, weight, bias), width // 2, *ending, factors, FP8=True, **defines)
            return out, total, PLAIN
        codes, scales, total = before.launch(x, discard)
        codes, scales = codes.view(rows, width), scales.view(rows, 1)
        if tiling := tiling_for(rows, weight, after.gated):
            out = x.new_empty(activated)
            # A norm and no activation mark the layer before attention. If L2 keeps its weights, they push the last
            # layer's results out to memory now, while that has time to spare, and not during attention.
            keep = rows > _MEMORY_BOUND_ROWS and before.norms.present and after == PLAIN
            tiling.launch(out, codes, weight, bias, after.activation, (scales, factors), keep)
            return out, total, PLAIN
        out = x.new_empty((rows, outputs))
        if rows and not x.is_meta:
            torch._scaled_mm(codes, weight.T, scales, factors[None], bias, None, x.dtype, use_fast_accum=True, out=out)
        return out.view(*x.shape[:-1], outputs), total, after
