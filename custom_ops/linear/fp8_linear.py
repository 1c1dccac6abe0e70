"""A linear layer in FP8, together with the norm or the activation before it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div
from autodeploy.custom_ops.linear.activation import ACTIVATION_NUMBERS
from autodeploy.custom_ops.linear.fp8 import BLOCK_COLUMNS, BLOCK_ROWS, FP8, MULTIPLE, PLAIN, Quantizer, product
from autodeploy.custom_ops.linear.fused_linear import Layout
from autodeploy.custom_ops.linear.norm import Norms
from autodeploy.custom_ops.linear.tiled_linear import tiling_for

# One row takes fused_linear.cu. Each of its blocks repeats the quantising, so more are faster in two kernels.
_LAYOUTS = Layout(2, 8, 5), Layout(2, 8, 3), Layout(1, 8, 8)  # The first that has room for x is taken.
_MAX_VECTORS = 8  # that a thread of the fused kernel has registers for
_SCALING_THREADS = 128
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
    *,
    before_attention: bool = False,
) -> tuple[Tensor, Tensor]:
    """x through a Quantizer, then a linear layer on the results of quantize_weight.

    Returns the result and add_norm's total. Without a residual the total is empty. `before_attention` says that
    attention reads the result, which only steers what stays in L2.
    """
    norms = Norms(residual, inner_weight, norm_weight, norm_bias, eps, center)
    codes, scales, total = Quantizer(activation, gated, norms).reference(x)
    return product(codes, scales, weight, weight_scales, bias).to(x.dtype), total


@fake(fp8_linear)
def _empty_results(x: Tensor, weight: Tensor, *args: Any, before_attention: bool = False) -> tuple[Tensor, Tensor]:
    _, _, _, _, residual, *_ = args
    return x.new_empty((*x.shape[:-1], len(weight))), x.new_empty(0 if residual is None else x.shape)


@cuda(fp8_linear)
def _(
    x: Tensor, weight: Tensor, factors: Tensor, bias: Tensor | None, *steps: Any, before_attention: bool = False
) -> tuple[Tensor, Tensor]:
    layer = Layer(weight, factors, bias)
    quantizer = Quantizer(steps[0], steps[1], Norms(*steps[2:]))
    if reason := layer.obstacle(x, quantizer):
        return torch_path(fp8_linear, reason)(x, *layer, *steps)
    return layer.launch(x, quantizer, before_attention=before_attention)[:2]


class Layer(NamedTuple):
    weight: Tensor
    factors: Tensor
    bias: Tensor | None

    def obstacle(self, x: Tensor, before: Quantizer) -> str | None:
        if reason := before.obstacle(x):
            return reason
        weight, factors, bias = self
        blocks = len(weight) // BLOCK_ROWS, ceil_div(weight.shape[-1], BLOCK_COLUMNS)
        weight_fits = weight.shape[1:] == before.inputs(x).shape[-1:] and weight.dtype == FP8
        factors_fit = factors.shape in (weight.shape[:1], blocks) and factors.dtype == torch.float32
        bias_fits = bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], x.dtype)
        if not (weight_fits and factors_fit and bias_fits):
            return "the weights' shapes or dtypes do not fit the input"
        if any(size % MULTIPLE for size in weight.shape):
            return f"the sizes {list(weight.shape)} are not multiples of {MULTIPLE}"
        if factors.ndim == 2 and current_gpu().capability != 90:
            return "FP8 in blocks needs Hopper"
        tensors = [tensor for tensor in self if tensor is not None]
        dense = all(tensor.is_contiguous() and tensor.storage_offset() % MULTIPLE == 0 for tensor in tensors)
        return None if dense else "the weights are not contiguous and aligned"

    def launch(
        self,
        x: Tensor,
        before: Quantizer,
        after: Quantizer = PLAIN,
        discard: bool = False,
        before_attention: bool = False,
    ) -> tuple[Tensor, Tensor, Quantizer]:
        """The result, the total, and what remains of `after`: our matmuls end with its activation, but not cuBLAS."""
        weight, factors, bias = self
        rows = x.numel() // x.shape[-1]
        (outputs, width) = weight.shape
        activated = (*x.shape[:-1], outputs // (1 + after.gated))
        in_blocks = factors.ndim == 2
        layout = next((layout for layout in _LAYOUTS if layout.fits(1, width // 2)), None) if rows == 1 else None
        if layout and (defines := before.defines(x, layout.threads))["VECTORS"] <= _MAX_VECTORS:
            out = x.new_empty(activated)
            (arguments, total) = before.arguments(x)
            ending = ACTIVATION_NUMBERS[after.activation], after.gated
            defines |= {"FP8": True, "BLOCK_SCALES": in_blocks}
            layout.launch(out, (arguments, weight, bias), width // 2, *ending, factors, **defines)
            return out, total, PLAIN
        codes, scales, total = before.launch(x, discard)
        codes = codes.view(rows, width)
        scales = scales.view(rows, 1)
        if tiling := tiling_for(rows, weight, after.gated, always=in_blocks or x.dtype == torch.float16):
            out = x.new_empty(activated)
            # If L2 keeps these weights, they push the last layer's results out to memory now, while that has time to
            # spare, and not during attention.
            keep = before_attention and rows > _MEMORY_BOUND_ROWS
            tiling.launch(out, codes, weight, bias, after.activation, (scales, factors), keep)
            return out, total, PLAIN
        out = x.new_empty((rows, outputs))
        if rows:
            self._multiply_in_torch(out, codes, scales)
        return out.view(*x.shape[:-1], outputs), total, after

    def _multiply_in_torch(self, out: Tensor, codes: Tensor, scales: Tensor) -> None:
        weight, factors, bias = self
        # With a scale for each row, torch may take a CUTLASS kernel of its own. That can write bfloat16 bits into a
        # float16 result, and on sm_89 it can ignore the stream, which would leave it out of a CUDA graph.
        if out.dtype == torch.bfloat16 and current_gpu().capability != 89:
            if not out.is_meta:
                torch._scaled_mm(codes, weight.T, scales, factors[None], bias, None, out.dtype, True, out=out)
            return
        if not out.is_meta:
            one = scales.new_ones(())
            torch._scaled_mm(codes, weight.T, one, one, out_dtype=torch.bfloat16, out=out.view(torch.bfloat16))
        rows, outputs = out.shape
        kernel("scale_sums", BF16=out.dtype == torch.bfloat16).launch(
            (rows, ceil_div(outputs, VECTOR * _SCALING_THREADS)), _SCALING_THREADS, out, scales, factors, bias, outputs
        )
