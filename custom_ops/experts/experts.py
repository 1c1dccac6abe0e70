"""The matrix products of a mixture of experts, and the sum of their results.

A pair is a token and one of its chosen experts. Pairs are rows, in token order.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.experts.expert_kernels import Groups, Operand, Product
from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR, aligned, ceil_div, dense_weight, obstacle

_MIX_THREADS = 128


def by_expert(apply: Callable[[int, Tensor], Tensor], x: Tensor, weight: Tensor, choices: Tensor) -> Tensor:
    """`apply(expert, rows)` for each pair's row of `x`, in torch."""
    chosen = choices.flatten()
    rows = x.repeat_interleave(len(chosen) // len(x), 0)
    result = x.new_zeros((len(chosen), weight.shape[1]))
    if x.is_cpu:
        for expert in set(chosen.tolist()).intersection(range(len(weight))):
            result[chosen == expert] = apply(expert, rows[chosen == expert])
    else:  # a CUDA graph cannot read the choices, so every expert sees every row
        for expert in range(len(weight)):
            result = apply(expert, rows).where((chosen == expert)[:, None], result)
    return result


@op()
def expert_linear(x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    """Each pair's row of `x` through its expert's linear layer: [pairs, outputs].

    x: [tokens, inputs] or [pairs, inputs]
    weight: [experts, outputs, inputs]. bias: [experts, outputs].
    choices: integers [tokens, top_k]. One that names no expert gives zeros.
    """

    def apply(expert: int, inputs: Tensor) -> Tensor:
        return F.linear(inputs, weight[expert], None if bias is None else bias[expert])

    return by_expert(apply, x, weight, choices)


@fake(expert_linear)
def _(x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    return x.new_empty((choices.numel(), weight.shape[1]))


@cuda(expert_linear)
def _(x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    if reason := obstacle(x, weight.shape[2]) or obstacle(x, weight.shape[1]):
        return torch_path(expert_linear, reason)(x, weight, bias, choices)
    return launch_linear(Operand(aligned(x)), Operand(dense_weight(weight)), x.dtype, bias, choices)


def launch_linear(x: Operand, weight: Operand, dtype: torch.dtype, bias: Tensor | None, choices: Tensor) -> Tensor:
    """expert_linear's kernels, with a result of `dtype`."""
    rows, matrices = x.values, weight.values
    experts, _, inputs = matrices.shape
    if matrices.dtype != rows.dtype or rows.shape not in ((len(choices), inputs), (choices.numel(), inputs)):
        raise ValueError(
            f"Rows of {rows.dtype} {tuple(rows.shape)} do not fit experts of {matrices.dtype} {tuple(matrices.shape)} "
            f"and choices of {tuple(choices.shape)}."
        )
    bias = None if bias is None else dense_weight(bias, dtype)
    return Groups(choices.long().contiguous(), experts).multiply(Product(x, weight, dtype, bias))


@op()
def mix_experts(rows: Tensor, weights: Tensor) -> Tensor:
    """Each token's sum of its `rows` [pairs, width] times its `weights` [tokens, top_k], in float32."""
    return (rows.unflatten(0, weights.shape).float() * weights[..., None]).sum(1).to(rows.dtype)


@fake(mix_experts)
def _empty_tokens(rows: Tensor, weights: Tensor) -> Tensor:
    return rows.new_empty((weights.shape[0], rows.shape[1]))


@cuda(mix_experts)
def _(rows: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k), width = weights.shape, rows.shape[1]
    if reason := obstacle(rows, width):
        return torch_path(mix_experts, reason)(rows, weights)
    if len(rows) != tokens * top_k:
        raise ValueError(f"{len(rows)} rows do not fit weights of {tuple(weights.shape)}.")
    rows, weights = aligned(rows), (weights if weights.dtype == rows.dtype else weights.float()).contiguous()
    result = _empty_tokens(rows, weights)
    kernel("mix_experts", BF16=rows.dtype == torch.bfloat16, TOP_K=top_k, WEIGHT_BYTES=weights.itemsize).launch(
        (tokens, ceil_div(width, VECTOR * _MIX_THREADS)), _MIX_THREADS, result, rows, weights, rows.stride(0), width
    )
    return result
