"""The matrix products of a mixture of experts, and the sum of their results.

A pair is a token and one of its chosen experts. Pairs are rows, in token order.
"""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.experts.expert_kernels import PlainMatrices
from autodeploy.custom_ops.experts.groups import Groups, mix
from autodeploy.custom_ops.experts.product import Matrices, Product
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, dense_weight, obstacle


def by_expert(apply: Callable[[int, Tensor], Tensor], x: Tensor, shape: Sequence[int], choices: Tensor) -> Tensor:
    """`apply(expert, rows)` for each pair's row of `x`, in torch. `shape` is that of the weights."""
    experts, outputs, _ = shape
    chosen = choices.flatten()
    rows = x.repeat_interleave(len(chosen) // len(x), 0)
    result = x.new_zeros((len(chosen), outputs))
    if x.is_cpu:
        for expert in set(chosen.tolist()).intersection(range(experts)):
            result[chosen == expert] = apply(expert, rows[chosen == expert])
    else:  # a CUDA graph cannot read the choices, so every expert sees every row
        for expert in range(experts):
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

    return by_expert(apply, x, weight.shape, choices)


@fake(expert_linear)
def _(x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    return x.new_empty((choices.numel(), weight.shape[1]))


@cuda(expert_linear)
def _(x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    if reason := obstacle(x, weight.shape[2]) or obstacle(x, weight.shape[1]):
        return torch_path(expert_linear, reason)(x, weight, bias, choices)
    return launch_linear(x, PlainMatrices(dense_weight(weight), None), bias, choices)


def launch_linear(x: Tensor, matrices: Matrices, bias: Tensor | None, choices: Tensor) -> Tensor:
    """expert_linear's kernels."""
    experts, outputs, inputs = matrices.shape
    rows_fit = x.shape in ((len(choices), inputs), (choices.numel(), inputs))
    if not rows_fit or not matrices.takes(x.dtype) or (bias is not None and bias.shape != (experts, outputs)):
        raise ValueError(
            f"Rows of {x.dtype} {tuple(x.shape)} do not fit experts of {matrices.values.dtype} {matrices.shape}, "
            f"their bias and choices of {tuple(choices.shape)}."
        )
    product = Product(matrices.operand(x), matrices, x.dtype, None if bias is None else dense_weight(bias, x.dtype))
    groups = Groups(choices.long().contiguous(), experts, matrices.tile_rows(choices.numel()))
    return matrices.multiply(product, groups)


@op()
def mix_experts(rows: Tensor, weights: Tensor) -> Tensor:
    """Each token's sum of its `rows` [pairs, width] times its `weights` [tokens, top_k], in float32."""
    return (rows.unflatten(0, weights.shape).float() * weights[..., None]).sum(1).to(rows.dtype)


@fake(mix_experts)
def _empty_tokens(rows: Tensor, weights: Tensor) -> Tensor:
    return rows.new_empty((weights.shape[0], rows.shape[1]))


@cuda(mix_experts)
def _(rows: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k) = weights.shape
    width = rows.shape[1]
    if reason := obstacle(rows, width):
        return torch_path(mix_experts, reason)(rows, weights)
    if len(rows) != tokens * top_k:
        raise ValueError(f"{len(rows)} rows do not fit weights of {tuple(weights.shape)}.")
    weights = weights if weights.dtype == rows.dtype else weights.float()
    return mix(aligned(rows), top_k, weights.contiguous())
