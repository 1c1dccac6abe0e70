"""expert_linear and fused_experts in FP8. Each product quantises its rows, with a scale for each.

A weight's scales are float32: [experts, outputs] for its channels, or [experts, outputs / 8, inputs / 128] for its
blocks, of which each row's last may be partial.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.experts.expert_kernels import PlainMatrices
from autodeploy.custom_ops.experts.experts import by_expert, launch_linear
from autodeploy.custom_ops.experts.fused_experts import Layer
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import ceil_div, dense_weight
from autodeploy.custom_ops.linear import fp8

_BLOCK_ROWS = 8  # as in expert_product.cuh
_BLOCK_COLUMNS = 128


def _linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    """In float32."""

    def apply(expert: int, rows: Tensor) -> Tensor:
        return fp8.product(*fp8.quantize(rows), weight[expert], scales[expert], None if bias is None else bias[expert])

    return by_expert(apply, x.float(), weight.shape, choices)


@op()
def fp8_expert_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    return _linear(x, weight, scales, bias, choices).to(x.dtype)


@fake(fp8_expert_linear)
def _(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    return x.new_empty((choices.numel(), weight.shape[1]))


@cuda(fp8_expert_linear)
def _(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    if reason := _obstacle(x, weight):
        return torch_path(fp8_expert_linear, reason)(x, weight, scales, bias, choices)
    return launch_linear(x, _matrices(weight, scales), bias, choices)


@op()
def fp8_experts(
    x: Tensor,
    up: Tensor,
    up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    choices: Tensor,
    weights: Tensor,
    activation: str,
    gated: bool = True,
    shaping: Sequence[float] | None = None,
    weighs_inputs: bool = False,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    layer = Layer(choices, weights, activation, gated, shaping, weighs_inputs, up_bias, down_bias)
    return layer.reference(
        x,
        lambda rows, bias: _linear(rows, up, up_scales, bias, choices),
        lambda rows, bias: _linear(rows, down, down_scales, bias, choices),
    )


@fake(fp8_experts)
def _(x: Tensor, *args: object, **keywords: object) -> Tensor:
    return x.new_empty(x.shape)


@cuda(fp8_experts)
def _(
    x: Tensor, up: Tensor, up_scales: Tensor, down: Tensor, down_scales: Tensor, *args: Any, **keywords: Any
) -> Tensor:
    if reason := _obstacle(x, down):
        return torch_path(fp8_experts, reason)(x, up, up_scales, down, down_scales, *args, **keywords)
    return Layer(*args, **keywords).launch(x, _matrices(up, up_scales), _matrices(down, down_scales))


def _obstacle(x: Tensor, weight: Tensor) -> str | None:
    if any(size % fp8.MULTIPLE or size > fp8.MAX_WIDTH for size in weight.shape[1:]):
        return f"sizes of {tuple(weight.shape[1:])} are not multiples of {fp8.MULTIPLE} up to {fp8.MAX_WIDTH}"
    return fp8.PLAIN.obstacle(x)


def _matrices(weight: Tensor, scales: Tensor) -> PlainMatrices:
    experts, outputs, inputs = weight.shape
    blocks = experts, outputs // _BLOCK_ROWS, ceil_div(inputs, _BLOCK_COLUMNS)
    if scales.shape not in ((experts, outputs), blocks):
        raise ValueError(f"Scales of {tuple(scales.shape)} do not fit experts of {tuple(weight.shape)}.")
    return PlainMatrices(dense_weight(weight), dense_weight(scales, torch.float32))
