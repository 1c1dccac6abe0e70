"""The matrix products of a mixture of experts, and the sum of their results.

A pair is a token and one of its chosen experts. Pairs are rows, in token order.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.library import fake, op


@op()
def expert_linear(x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    """Each pair's row of `x` through its expert's linear layer: [pairs, outputs].

    x: [tokens, inputs] or [pairs, inputs]
    weight: [experts, outputs, inputs]. bias: [experts, outputs].
    choices: integers [tokens, top_k]. One that names no expert gives zeros.
    """
    result = x.new_zeros((choices.numel(), weight.shape[1]))
    chosen = choices.flatten()
    for expert in chosen.unique().tolist():
        if 0 <= expert < len(weight):
            pairs = (chosen == expert).nonzero().flatten()
            rows = x[pairs // (len(chosen) // len(x))]
            result[pairs] = F.linear(rows, weight[expert], None if bias is None else bias[expert])
    return result


@fake(expert_linear)
def _empty_pairs(x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    return x.new_empty((choices.numel(), weight.shape[1]))


@op()
def mix_experts(rows: Tensor, weights: Tensor) -> Tensor:
    """Each token's sum of its `rows` [pairs, width] times its `weights` [tokens, top_k], in float32."""
    return (rows.unflatten(0, weights.shape).float() * weights[..., None]).sum(1).to(rows.dtype)


@fake(mix_experts)
def _empty_tokens(rows: Tensor, weights: Tensor) -> Tensor:
    return rows.new_empty((weights.shape[0], rows.shape[1]))
