"""The matrix products of a mixture of experts, and the sum of their results.

A pair is a token and one of its chosen experts. Pairs are rows, in token order.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.kernel import Gpu, current_gpu, kernel
from autodeploy.custom_ops.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.vectors import VECTOR, aligned, ceil_div, obstacle

_UNSORTED_PAIRS = 32  # one warp groups so many by itself
_SORT_THREADS = 1024
_MIX_THREADS = 128


class Tiling(NamedTuple):
    """The definitions of csrc/expert_linear.cu."""

    ROWS: int
    COLUMNS: int
    DEPTH: int
    STAGES: int
    COLUMN_WARPS: int
    WARPGROUPS: bool


@op()
def expert_linear(x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    """Each pair's row of `x` through its expert's linear layer: [pairs, outputs].

    x: [tokens, inputs] or [pairs, inputs]
    weight: [experts, outputs, inputs]. bias: [experts, outputs].
    choices: integers [tokens, top_k]. One that names no expert gives zeros.
    """
    chosen = choices.flatten()
    rows = x.repeat_interleave(len(chosen) // len(x), 0)
    result = x.new_zeros((len(chosen), weight.shape[1]))

    def apply(expert: int, inputs: Tensor) -> Tensor:
        return F.linear(inputs, weight[expert], None if bias is None else bias[expert])

    if x.is_cpu:
        for expert in set(chosen.tolist()).intersection(range(len(weight))):
            result[chosen == expert] = apply(expert, rows[chosen == expert])
    else:  # a CUDA graph cannot read the choices, so every expert sees every row
        for expert in range(len(weight)):
            result = apply(expert, rows).where((chosen == expert)[:, None], result)
    return result


@fake(expert_linear)
def _empty_pairs(x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    return x.new_empty((choices.numel(), weight.shape[1]))


@cuda(expert_linear)
def _(x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor) -> Tensor:
    experts, outputs, inputs = weight.shape
    if reason := obstacle(x, inputs) or obstacle(x, outputs):
        return torch_path(expert_linear, reason)(x, weight, bias, choices)
    if weight.dtype != x.dtype or x.shape not in ((len(choices), inputs), (choices.numel(), inputs)):
        raise ValueError(
            f"Rows of {x.dtype} {tuple(x.shape)} do not fit experts of {weight.dtype} {tuple(weight.shape)} "
            f"and choices of {tuple(choices.shape)}."
        )
    bias = None if bias is None else aligned(bias.to(x.dtype).contiguous())
    tensors = aligned(x), aligned(weight.contiguous()), bias, choices.long().contiguous()
    result, tilings = _empty_pairs(*tensors), _tilings(current_gpu())
    # An expert's pairs should fill one tile even if it gets twice its share, since each tile reads all its weights.
    best = next((tiling for tiling in tilings if 2 * len(result) <= tiling.ROWS * experts), tilings[-1])
    _multiply(best, result, *tensors)
    return result


def _tilings(gpu: Gpu) -> list[Tiling]:
    """From few pairs for each expert, where the time goes into streaming the weights, to many."""
    hopper = gpu.capability == 90
    return [
        Tiling(16, 64, 128, 4, 4, False),
        Tiling(64, 128, 64, 4, 1, hopper),
        Tiling(128, 128, 64, 3, 1, hopper),
    ]


def _multiply(tiling: Tiling, result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor) -> None:
    pairs, experts = len(result), len(weight)
    order, tiles, most_tiles = None, None, min(pairs, ceil_div(pairs, tiling.ROWS) + experts)
    if pairs > _UNSORTED_PAIRS:
        order, tiles = (x.new_empty(shape, dtype=torch.int32) for shape in ((pairs,), (most_tiles, 4)))
        sort = kernel("sort_by_expert", EXPERTS=experts)
        sort.launch((1,), _SORT_THREADS, order, tiles, choices, pairs, tiling.ROWS, most_tiles)
    kernel("expert_linear", BF16=x.dtype == torch.bfloat16, **tiling._asdict()).launch(
        (ceil_div(weight.shape[1], tiling.COLUMNS), pairs if tiles is None else most_tiles),
        2 * tiling.ROWS * tiling.COLUMN_WARPS,
        *(result, x, weight, bias, choices, order, tiles, pairs, pairs // len(x), x.stride(0), *weight.shape),
        shared=2 * tiling.STAGES * tiling.DEPTH * (tiling.ROWS + tiling.COLUMNS) + 4 * tiling.ROWS,
    )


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
