import math
import operator
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.experts.experts import mix_experts
from autodeploy.custom_ops.experts.route import Rule, route
from autodeploy.transforms.expert_patterns import ONES
from autodeploy.transforms.graph import argument, call, is_call, replace, value
from autodeploy.transforms.patterns import (
    Call,
    Capture,
    Either,
    Found,
    Item,
    add,
    between,
    cast,
    hoist_constants,
    match,
    matches,
    maybe_cast,
    mul,
)
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten
LAST = Either(-1, 1)  # of [tokens, experts]


def _top(x: Any, k: Any, axis: Any = LAST) -> Call:
    return Call(aten.topk.default, x, k, axis, True, ...)


# linear(x, weight, bias).softmax(-1), or its sigmoid
LINEAR = Capture("linear", Call(aten.linear.default, maybe_cast(Capture("x")), ..., ...))
SCORES = Capture(
    "scores",
    Either(Call(aten.softmax.int, maybe_cast(LINEAR), LAST, ...), Call(aten.sigmoid.default, maybe_cast(LINEAR))),
)
# scores + choice_bias
MERITS = Capture("merits", Either(add(SCORES, Capture("choice_bias")), SCORES))

# merits.view(tokens, groups, -1).topk(2)[0].sum(-1), or .max(-1).values
GROUPED = Capture("grouped", Call(aten.reshape.default, MERITS, ...))
BEST_TWO = Capture("best_two", Call(aten.sum.dim_IntList, Item(_top(GROUPED, 2, -1), 0), [-1]))
RANKS = Capture("ranks", Either(BEST_TWO, Item(Call(aten.max.dim, GROUPED, -1), 0)))
# zeros_like(ranks).scatter(1, ranks.topk(top_groups)[1], 1), repeated for each group's experts
BEST_GROUPS = Item(_top(RANKS, Capture("top_groups")), 1)
OPEN_GROUPS = Call(aten.scatter.value, Call(aten.zeros_like.default, RANKS, ..., ..., ..., ...), LAST, BEST_GROUPS, 1)
OPEN = Call(aten.reshape.default, Call(aten.expand.default, Call(aten.unsqueeze.default, OPEN_GROUPS, -1), ...), ...)
# merits.masked_fill(~open.bool(), closed)
CLOSED = Call(aten.bitwise_not.default, Call(aten.to.dtype, OPEN, torch.bool))
LIMITED = Call(aten.masked_fill.Scalar, MERITS, CLOSED, Capture("closed"))

TOP_K = Capture("top_k")
BEST_LOGITS = maybe_cast(Item(Capture("top", _top(LINEAR, TOP_K)), 0))
CHOSEN = Capture(
    "chosen",
    Either(
        # scores.topk(k)[0]
        Item(Capture("top", _top(Either(SCORES, Capture("limited_scores", LIMITED)), TOP_K)), 0),
        # scores.gather(1, merits.topk(k)[1])
        Call(aten.gather.default, SCORES, LAST, Item(Capture("top", _top(Either(LIMITED, MERITS), TOP_K)), 1)),
        # logits.topk(k)[0].sigmoid()
        Capture("late_sigmoid", Call(aten.sigmoid.default, BEST_LOGITS)),
    ),
)
TOTAL = Call(aten.sum.dim_IntList, CHOSEN, [LAST], True)
SHARES = Either(
    # chosen / (chosen.sum(-1, keepdim=True) + eps)
    Capture("normalized", Call(aten.div.Tensor, CHOSEN, Either(add(TOTAL, Capture("eps")), TOTAL))),
    # logits.topk(k)[0].softmax(-1), which is the softmax of all, normalised
    Capture("normalized", Call(aten.softmax.int, BEST_LOGITS, LAST, ...)),
    CHOSEN,
)
# shares * expert_scales[choices], or shares * scale
EXPERT_SCALES = Call(aten.index.Tensor, Capture("expert_scales"), [Item(Capture("top"), 1)])
WEIGHTS = maybe_cast(maybe_cast(Either(mul(SHARES, EXPERT_SCALES), mul(SHARES, Capture("scale")), SHARES)))


@transform(before=("merge_linears", "pack_cpu_weights", "fuse_experts", "fuse_linears"))
def fuse_routing(program: Program) -> int:
    """A router becomes one op, from its linear layer to the choices and weights that the experts get."""
    constant, count = hoist_constants(program.graph), 0
    for weights in _pair_weights(program):
        if found := next((found for found in matches(WEIGHTS, weights) if _fits(weights, found, constant)), None):
            _fuse(weights, found)
            count += 1
    return count


def _pair_weights(program: Program) -> list[Node]:
    """What multiplies each pair's result, or for Llama 4 and its like, each pair's input."""
    found = [argument(mix, "weights") for mix in program.calls(mix_experts)]
    return [ones["weights"] if (ones := match(ONES, weights)) else weights for weights in found]


def _fits(weights: Node, found: Found, constant: set[Node]) -> bool:
    linear = found["linear"]
    logits = value(linear)
    if logits.ndim != 2 or logits.dtype not in (value(found["x"]).dtype, torch.float32):
        return False
    vectors = [vector for vector in _vectors(found) if vector is not None]
    if not constant.issuperset([argument(linear, "weight"), *vectors]):
        return False
    if any(value(vector).shape != logits.shape[1:] for vector in vectors):
        return False
    if not all(isinstance(found.get(name, 0), int | float) for name in ("eps", "scale")):
        return False
    in_order_of_choices = [*_results(found["top"], 0), *([found["chosen"]] if "chosen" in found else [])]
    if any(between(node, weights) is None for node in in_order_of_choices):
        return False  # Another reader would keep the old order of the choices.
    if "grouped" in found:
        *tokens, _, size = value(found["grouped"]).shape
        if tokens != [len(logits)] or found["top_k"] > found["top_groups"] * size:
            return False
    if "limited_scores" in found and ("choice_bias" in found or found["closed"] > 0):
        return False  # The weights would be the merits, and not the scores.
    if _wide_scores(found):
        return True
    # The op adds its bias in float32. A sum in half precision would have tied, and chosen other experts.
    wide_merits = "choice_bias" not in found or value(found["merits"]).dtype == torch.float32
    return wide_merits and value(found["scores"]).dtype == logits.dtype


def _vectors(found: Found) -> list[Node | None]:
    """route's arguments that hold a number for each expert."""
    return [argument(found["linear"], "bias"), found.get("choice_bias"), found.get("expert_scales")]


def _wide_scores(found: Found) -> bool:
    return "scores" not in found or value(found["scores"]).dtype == torch.float32


def _results(top: Node, index: int) -> list[Node]:
    """A topk's values (0) or their places (1), wherever they are read."""
    return [user for user in top.users if user.args[1] == index]


def _fuse(weights: Node, found: Found) -> None:
    linear, x = found["linear"], found["x"]
    weight = argument(linear, "weight")
    if is_call(weight, aten.to.dtype) and value(weight.args[0]).dtype == value(x).dtype:
        weight = weight.args[0]  # the op widens it, if it must
    rule = Rule(
        experts=len(value(weight)),
        top_k=found["top_k"],
        wide=value(linear).dtype == torch.float32,
        wide_scores=_wide_scores(found),
        sigmoid="late_sigmoid" in found or is_call(found.get("scores"), aten.sigmoid.default),
        by_logits="scores" not in found,
        groups=value(found["grouped"]).shape[1] if "grouped" in found else 1,
        group_best=2 if "best_two" in found else 1,
        top_groups=found.get("top_groups", 1),
        closed=float(found.get("closed", -math.inf)),
        normalize="normalized" in found,
        eps=float(found.get("eps", 0)),
        scale=float(found.get("scale", 1)),
    )
    vectors = [vector and cast(linear, vector, torch.float32) for vector in _vectors(found)]
    fused = call(linear, route, x, weight, *vectors, **rule._asdict())
    replace(weights, cast(linear, call(linear, operator.getitem, fused, 0), value(weights).dtype))
    for choices in _results(found["top"], 1):
        replace(choices, call(linear, operator.getitem, fused, 1))
