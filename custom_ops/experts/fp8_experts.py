"""expert_linear and fused_experts in FP8. Scales are [experts, outputs], and each product quantises its rows."""

import torch
from torch import Tensor

from autodeploy.custom_ops.experts.expert_kernels import Operand
from autodeploy.custom_ops.experts.experts import by_expert, launch_linear, mix_experts
from autodeploy.custom_ops.experts.fused_experts import launch
from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path
from autodeploy.custom_ops.launch.vectors import dense_weight
from autodeploy.custom_ops.linear import fp8
from autodeploy.custom_ops.linear.activation import gated_activation


def _linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    """In float32."""

    def apply(expert: int, rows: Tensor) -> Tensor:
        return fp8.product(*fp8.quantize(rows), weight[expert], scales[expert], None if bias is None else bias[expert])

    return by_expert(apply, x.float(), weight, choices)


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
    return launch_linear(_quantized(x), _matrix(weight, scales), x.dtype, bias, choices)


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
) -> Tensor:
    inner = references[gated_activation](_linear(x, up, up_scales, None, choices), activation).to(x.dtype)
    return references[mix_experts](_linear(inner, down, down_scales, None, choices), weights).to(x.dtype)


@fake(fp8_experts)
def _(x: Tensor, *args: object) -> Tensor:
    return x.new_empty(x.shape)


@cuda(fp8_experts)
def _(
    x: Tensor,
    up: Tensor,
    up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    choices: Tensor,
    weights: Tensor,
    activation: str,
) -> Tensor:
    if reason := _obstacle(x, down):
        return torch_path(fp8_experts, reason)(x, up, up_scales, down, down_scales, choices, weights, activation)
    matrices = [_matrix(up, up_scales), _matrix(down, down_scales)]
    return launch(_quantized, x, matrices, fp8.FP8, choices, weights, activation)


def _obstacle(x: Tensor, weight: Tensor) -> str | None:
    if any(size % fp8.MULTIPLE or size > fp8.MAX_WIDTH for size in weight.shape[1:]):
        return f"sizes of {tuple(weight.shape[1:])} are not multiples of {fp8.MULTIPLE} up to {fp8.MAX_WIDTH}"
    return fp8.PLAIN.obstacle(x)


def _quantized(rows: Tensor) -> Operand:
    codes, scales, _ = fp8.PLAIN.launch(rows)
    return Operand(codes, scales)


def _matrix(weight: Tensor, scales: Tensor) -> Operand:
    if scales.shape != weight.shape[:2]:
        raise ValueError(f"Scales of {tuple(scales.shape)} do not fit experts of {tuple(weight.shape)}.")
    return Operand(dense_weight(weight), dense_weight(scales, torch.float32))
