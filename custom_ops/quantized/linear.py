"""A linear layer whose quantised weights stay packed, with the norm before it and the activation after it."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.library import cuda, cuda_paths, fake, op, references, torch_path
from autodeploy.custom_ops.launch.vectors import as_rows, next_power_of_two, obstacle
from autodeploy.custom_ops.linear.fused_linear import MAX_NORM_ROWS, NO_NORMS, fused_linear
from autodeploy.custom_ops.linear.norm import Norms
from autodeploy.custom_ops.quantized.kernels import SlabLayer, streaming_for, tiling_for
from autodeploy.custom_ops.quantized.scheme import Scheme
from autodeploy.custom_ops.quantized.slabs import SlabLayout


@op()
def quantized_linear(
    x: Tensor,
    slabs: Tensor,
    row_scales: Tensor,
    bias: Tensor | None,
    scheme: str,
    outputs: int,
    activation: str,
    gated: bool,
    residual: Tensor | None,
    inner_weight: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    center: bool,
) -> tuple[Tensor, Tensor]:
    """fused_linear on the results of `arrange`, for a matrix of `outputs` rows."""
    weight = SlabLayout(Scheme.parse(scheme), outputs, gated).widen(slabs, row_scales, x.dtype)
    norms = Norms(residual, inner_weight, norm_weight, norm_bias, eps, center)
    return references[fused_linear](x, weight, bias, activation, gated, *norms)


@fake(quantized_linear)
def _(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return _empty_results(x, *_parts(*args))


@cuda(quantized_linear)
def _(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    layer, norms = _parts(*args)
    if reason := _obstacle(x, layer, norms):
        return torch_path(quantized_linear, reason)(x, *args)
    out, total = _empty_results(x, layer, norms)
    if not out.numel():
        return out, total

    # Choosing by the next power of two means that warming up on those has compiled all there is.
    rows = next_power_of_two(x.numel() // x.shape[-1])
    streaming = streaming_for(layer, rows)
    if streaming and rows <= MAX_NORM_ROWS:
        streaming.launch(out, total, x, norms, layer, rows)
        return out, total
    if norms.present:
        x, summed = norms.launch(x)
        total = total if norms.residual is None else summed
    if streaming:
        streaming.launch(out, total, x, NO_NORMS, layer, rows)
    elif tiling := tiling_for(layer, rows):
        tiling.launch(out, as_rows(x), layer)
    else:
        weight = x.new_empty((layer.layout.outputs, x.shape[-1]))
        layer.widen_into(weight)
        out, _ = cuda_paths[fused_linear](x, weight, layer.bias, layer.activation, layer.layout.gated, *NO_NORMS)
    return out, total


def _parts(
    slabs: Tensor,
    row_scales: Tensor,
    bias: Tensor | None,
    scheme: str,
    outputs: int,
    activation: str,
    gated: bool,
    *norms: Any,
) -> tuple[SlabLayer, Norms]:
    layout = SlabLayout(Scheme.parse(scheme), outputs, gated)
    return SlabLayer(layout, slabs, row_scales, bias, activation), Norms(*norms)


def _empty_results(x: Tensor, layer: SlabLayer, norms: Norms) -> tuple[Tensor, Tensor]:
    return x.new_empty((*x.shape[:-1], layer.outputs)), x.new_empty(0 if norms.residual is None else x.shape)


def _obstacle(x: Tensor, layer: SlabLayer, norms: Norms) -> str | None:
    layout = layer.layout
    if reason := norms.obstacle(x) if norms.present else obstacle(x, x.shape[-1]):
        return reason
    slabs_fit = layer.slabs.shape[:2] == (layout.strips, layout.slabs) and layout.scheme.columns == x.shape[-1]
    vectors = [(layer.bias, x.dtype), (layer.row_scales if layout.has_row_scales else None, torch.float32)]
    vectors_fit = all(v is None or (v.shape, v.dtype, v.stride()) == ((layout.outputs,), t, (1,)) for v, t in vectors)
    if not slabs_fit or not vectors_fit or not layer.slabs.is_contiguous():
        return "the weights' shapes or dtypes do not fit the input"
    return None
