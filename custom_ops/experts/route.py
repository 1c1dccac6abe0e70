"""A router: from each token's row to its chosen experts and their weights."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.library import cuda, cuda_paths, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, ceil_div, dense_weight, obstacle
from autodeploy.custom_ops.linear.float32_linear import float32_linear

_WARPS = 4
_LANES, _MAX_EXPERTS = 32, 1024  # a warp has a lane for each choice or group, and all scores in its registers
_VECTOR_TOKENS = 16  # beyond this, cuBLAS


class Rule(NamedTuple):
    """How a router chooses, in the order of its steps."""

    experts: int
    top_k: int
    wide: bool = False  # The logits are float32, as they always are on a GPU.
    wide_scores: bool = True  # So are the scores, whatever the logits are.
    sigmoid: bool = False  # The scores are the logits' sigmoid, or else their softmax.
    by_logits: bool = False  # The logits choose, and not the scores, which may tie where those do not.
    groups: int = 1  # Neighbouring experts form so many groups.
    group_best: int = 2  # A group is ranked by the sum of its best one or two.
    top_groups: int = 1  # So many groups are open to a token.
    closed: float = -math.inf  # The experts of the other groups compete with this merit.
    normalize: bool = False  # The chosen scores are divided by their sum plus `eps`.
    eps: float = 0.0
    scale: float = 1.0
    shared: int = 0  # Every token takes so many further experts.


@op()
def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    choice_bias: Tensor | None,
    expert_scales: Tensor | None,
    *,
    experts: int,
    top_k: int,
    wide: bool,
    wide_scores: bool,
    sigmoid: bool,
    by_logits: bool,
    groups: int,
    group_best: int,
    top_groups: int,
    closed: float,
    normalize: bool,
    eps: float,
    scale: float,
    shared: int,
) -> tuple[Tensor, Tensor]:
    """Float32 weights and int64 choices, both [tokens, top_k + shared], by the `Rule` of the keywords.

    The vectors are float32 [experts]. `choice_bias` counts towards the choice but not towards its weight, and
    `expert_scales` only towards the weight. Shared experts weigh 1, or if `weight` has more rows than `experts`, the
    sigmoid of the next row's logit.
    """
    rows = x.float() if wide else x
    logits = F.linear(rows, weight[:experts].to(rows.dtype), None if bias is None else bias.to(rows.dtype))
    logits = logits.float() if wide_scores else logits
    scores = logits.sigmoid() if sigmoid else logits.softmax(-1)

    merits = logits if by_logits else scores
    if choice_bias is not None:
        merits = merits + choice_bias
    if top_groups < groups:
        merits = merits.unflatten(1, (groups, -1))
        ranks = merits.topk(group_best).values.sum(-1)
        is_open = torch.zeros_like(ranks, dtype=torch.bool).scatter(1, ranks.topk(top_groups).indices, True)
        merits = merits.where(is_open[..., None], closed).flatten(1)
    choices = merits.topk(top_k).indices

    weights = scores.gather(1, choices)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    weights = (weights * scale).float()
    if expert_scales is not None:
        weights = weights * expert_scales[choices]
    if shared:
        gate = F.linear(x, weight[experts, None].to(x.dtype)).sigmoid() if len(weight) > experts else x.new_ones(1, 1)
        always = torch.arange(experts, experts + shared, device=x.device)
        weights = torch.cat([weights, gate.float().expand(len(x), shared)], 1)
        choices = torch.cat([choices, always.expand(len(x), shared)], 1)
    return weights, choices


@fake(route)
def _empty_results(x: Tensor, *tensors: Tensor | None, **fields: Any) -> tuple[Tensor, Tensor]:
    rule = Rule(**fields)
    shape = x.shape[0], rule.top_k + rule.shared
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int64)


@cuda(route)
def _(x: Tensor, weight: Tensor, *vectors: Tensor | None, **fields: Any) -> tuple[Tensor, Tensor]:
    rule = Rule(**fields)
    if reason := _obstacle(rule):
        return torch_path(route, reason)(x, weight, *vectors, **fields)
    if weight.shape[1:] != x.shape[1:] or len(weight) < rule.experts:
        raise ValueError(f"A router of {tuple(weight.shape)} does not fit {tuple(x.shape)} and {rule.experts} experts.")
    dense = [None if vector is None else dense_weight(vector, torch.float32) for vector in vectors]
    logits = _logits(x, weight)
    results = _empty_results(x, **fields)
    kernel(
        "route",
        WARPS=_WARPS,
        EXPERTS=rule.experts,
        TOP_K=rule.top_k,
        SIGMOID=rule.sigmoid,
        BY_LOGITS=rule.by_logits,
        GROUPS=rule.groups,
        TOP_GROUPS=rule.top_groups,
        GROUP_BEST=rule.group_best,
        NORMALIZE=rule.normalize,
        SHARED=rule.shared,
        SHARED_GATE=len(weight) > rule.experts,
    ).launch(
        (ceil_div(len(x), _WARPS),),
        32 * _WARPS,
        *(*results, logits, len(weight), len(x), *dense),
        *(float(rule.closed), float(rule.eps), float(rule.scale)),
    )
    return results


def _obstacle(rule: Rule) -> str | None:
    if current_gpu().capability < 80:
        return "the kernel needs compute capability 8.0"
    if rule.experts > _MAX_EXPERTS or max(rule.top_k + rule.shared, rule.groups) > _LANES:
        return f"the kernel takes up to {_MAX_EXPERTS} experts, {_LANES} groups and {_LANES} choices"
    return None


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    """In float32. Products of half-precision values are exact in it, so they need no cast first."""
    if weight.dtype == torch.float32:
        return cuda_paths[float32_linear](x, weight)
    if obstacle(x, x.shape[1]) or weight.dtype != x.dtype:
        return F.linear(x.float(), weight.float())
    if len(x) > _VECTOR_TOKENS:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    x, logits = aligned(x), x.new_empty((len(x), len(weight)), dtype=torch.float32)
    kernel("router_logits", FP8=False, BF16=x.dtype == torch.bfloat16, INPUTS=x.shape[1]).launch(
        (ceil_div(len(weight), 2), len(x)), 32, logits, x, x.stride(0), dense_weight(weight), len(weight)
    )
    return logits
