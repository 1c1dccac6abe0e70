"""expert_linear and fused_experts on weights that stay packed. Rows stay in half precision.

A weight is its slabs, its row scales and its scheme, as quantized/slabs.py arranges them.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.experts.experts import by_expert, launch_linear
from autodeploy.custom_ops.experts.fused_experts import Layer
from autodeploy.custom_ops.experts.packed_kernels import PackedMatrices
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import dense_weight, obstacle
from autodeploy.custom_ops.quantized.scheme import Scheme
from autodeploy.custom_ops.quantized.slabs import SlabLayout


def _matrices(slabs: Tensor, row_scales: Tensor, scheme: str, outputs: int, gated: bool = False) -> PackedMatrices:
    layout = SlabLayout(Scheme.parse(scheme), outputs, gated)
    slab_size = sum(layout.field_bytes(slabs.itemsize)) // slabs.itemsize
    scales_fit = row_scales.shape == (len(slabs), outputs) or not layout.has_row_scales
    if slabs.shape[1:] != (layout.strips, layout.slabs, slab_size) or not scales_fit:
        raise ValueError(
            f"Slabs of {tuple(slabs.shape)} and row scales of {tuple(row_scales.shape)} do not fit "
            f"{outputs} rows of {scheme}."
        )
    return PackedMatrices(dense_weight(slabs), dense_weight(row_scales), layout)


def _linear(x: Tensor, matrices: PackedMatrices, bias: Tensor | None, choices: Tensor) -> Tensor:
    layout = matrices.layout
    assert matrices.scales is not None
    row_scales = matrices.scales

    def apply(expert: int, rows: Tensor) -> Tensor:
        weight = layout.widen(
            matrices.values[expert], row_scales[expert] if layout.has_row_scales else row_scales, x.dtype
        )
        return F.linear(rows, weight, None if bias is None else bias[expert])

    return by_expert(apply, x, matrices.shape, choices)


@op()
def packed_expert_linear(
    x: Tensor, slabs: Tensor, row_scales: Tensor, scheme: str, outputs: int, bias: Tensor | None, choices: Tensor
) -> Tensor:
    return _linear(x, _matrices(slabs, row_scales, scheme, outputs), bias, choices)


@fake(packed_expert_linear)
def _(
    x: Tensor, slabs: Tensor, row_scales: Tensor, scheme: str, outputs: int, bias: Tensor | None, choices: Tensor
) -> Tensor:
    return x.new_empty((choices.numel(), outputs))


@cuda(packed_expert_linear)
def _(
    x: Tensor, slabs: Tensor, row_scales: Tensor, scheme: str, outputs: int, bias: Tensor | None, choices: Tensor
) -> Tensor:
    if reason := obstacle(x, x.shape[1]) or obstacle(x, outputs):
        return torch_path(packed_expert_linear, reason)(x, slabs, row_scales, scheme, outputs, bias, choices)
    return launch_linear(x, _matrices(slabs, row_scales, scheme, outputs), bias, choices)


def _both(weights: Sequence[Any], gated: bool) -> tuple[PackedMatrices, PackedMatrices]:
    """From the six arguments that follow `x`. Each matrix's inputs are the other's outputs."""
    up, up_row_scales, up_scheme, down, down_row_scales, down_scheme = weights
    hidden = Scheme.parse(up_scheme).columns
    inner = Scheme.parse(down_scheme).columns
    first = _matrices(up, up_row_scales, up_scheme, inner * (1 + gated), gated)
    return first, _matrices(down, down_row_scales, down_scheme, hidden)


@op()
def packed_experts(
    x: Tensor,
    up: Tensor,
    up_row_scales: Tensor,
    up_scheme: str,
    down: Tensor,
    down_row_scales: Tensor,
    down_scheme: str,
    choices: Tensor,
    weights: Tensor,
    activation: str,
    gated: bool = True,
    shaping: Sequence[float] | None = None,
    weighs_inputs: bool = False,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    first, second = _both((up, up_row_scales, up_scheme, down, down_row_scales, down_scheme), gated)
    layer = Layer(choices, weights, activation, gated, shaping, weighs_inputs, up_bias, down_bias)
    return layer.reference(
        x,
        lambda rows, bias: _linear(rows, first, bias, choices),
        lambda rows, bias: _linear(rows, second, bias, choices),
    )


@fake(packed_experts)
def _(x: Tensor, *args: object, **keywords: object) -> Tensor:
    return x.new_empty(x.shape)


@cuda(packed_experts)
def _(x: Tensor, *args: Any, **keywords: Any) -> Tensor:
    layer = Layer(*args[6:], **keywords)
    up, down = _both(args[:6], layer.gated)
    if reason := obstacle(x, x.shape[1]) or obstacle(x, down.shape[2]):
        return torch_path(packed_experts, reason)(x, *args, **keywords)
    return layer.launch(x, up, down)
