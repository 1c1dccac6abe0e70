"""A whole layer of gated experts: both products, the activation between them and the weighted sum."""

from collections.abc import Callable

import torch
from torch import Tensor

from autodeploy.custom_ops.experts.expert_kernels import Groups, Operand, Product, multiply_vectors
from autodeploy.custom_ops.experts.experts import expert_linear, mix_experts
from autodeploy.custom_ops.launch.library import cuda, cuda_paths, fake, op, references, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, dense_weight, obstacle
from autodeploy.custom_ops.linear.activation import gated_activation

VECTOR_CHOICES = 16  # a warp for each must fit in a block
_VECTOR_TOKENS = 4  # more are likely to share experts, whose weights a tile reads only once


@op()
def fused_experts(x: Tensor, up: Tensor, down: Tensor, choices: Tensor, weights: Tensor, activation: str) -> Tensor:
    """expert_linear with `up`, gated_activation, expert_linear with `down`, then mix_experts.

    x: [tokens, hidden]. up: [experts, 2 * inner, hidden]. down: [experts, hidden, inner].
    """
    inner = references[gated_activation](references[expert_linear](x, up, None, choices), activation)
    return references[mix_experts](references[expert_linear](inner, down, None, choices), weights)


@fake(fused_experts)
def _(x: Tensor, *args: object) -> Tensor:
    return x.new_empty(x.shape)


@cuda(fused_experts)
def _(x: Tensor, up: Tensor, down: Tensor, choices: Tensor, weights: Tensor, activation: str) -> Tensor:
    if reason := obstacle(x, x.shape[1]) or obstacle(x, down.shape[2]):
        return torch_path(fused_experts, reason)(x, up, down, choices, weights, activation)
    matrices = [Operand(dense_weight(weight)) for weight in (up, down)]
    return launch(Operand, aligned(x), matrices, x.dtype, choices, weights, activation)


def launch(
    prepare: Callable[[Tensor], Operand],
    x: Tensor,
    matrices: list[Operand],
    stored: torch.dtype,
    choices: Tensor,
    weights: Tensor,
    activation: str,
) -> Tensor:
    """The layer's kernels. `prepare` turns each product's rows into `stored`, the dtype of both `matrices`."""
    up, down = matrices
    experts, hidden, inner = down.values.shape
    shapes = (len(choices), hidden), (experts, 2 * inner, hidden), choices.shape
    if (x.shape, up.values.shape, weights.shape) != shapes or {up.values.dtype, down.values.dtype} != {stored}:
        given = ", ".join(f"{t.dtype} {tuple(t.shape)}" for t in (x, up.values, down.values, choices, weights))
        raise ValueError(f"The rows, experts, choices and weights do not fit each other: {given}.")
    choices, weights = choices.long().contiguous(), weights.float().contiguous()
    first = Product(prepare(x), up, x.dtype, activation=activation)
    if len(x) <= _VECTOR_TOKENS and choices.shape[1] <= VECTOR_CHOICES:
        rows = multiply_vectors(first, choices, weights)
        return multiply_vectors(Product(prepare(rows), down, x.dtype), choices, weights)
    groups = Groups(choices, experts)
    rows = groups.multiply(Product(prepare(groups.multiply(first)), down, x.dtype))
    return cuda_paths[mix_experts](rows, weights)
