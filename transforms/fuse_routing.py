import math
import operator
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.experts.experts import mix_experts
from autodeploy.custom_ops.experts.route import Rule, route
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


LINEAR = Capture("linear", Call(aten.linear.default, maybe_cast(Capture("x")), ..., ...))
SCORES = Capture(
    "scores",
    Either(Call(aten.softmax.int, maybe_cast(LINEAR), LAST, ...), Call(aten.sigmoid.default, maybe_cast(LINEAR))),
)
MERITS = Capture("merits", Either(add(SCORES, Capture("choice_bias")), SCORES))

GROUPED = Capture("grouped", Call(aten.reshape.default, MERITS, ...))
RANKS = Capture("ranks", Call(aten.sum.dim_IntList, Item(_top(GROUPED, 2, -1), 0), [-1]))
BEST_GROUPS = Item(_top(RANKS, Capture("top_groups")), 1)
OPEN_GROUPS = Call(aten.scatter.value, Call(aten.zeros_like.default, RANKS, ..., ..., ..., ...), LAST, BEST_GROUPS, 1)
OPEN = Call(aten.reshape.default, Call(aten.expand.default, Call(aten.unsqueeze.default, OPEN_GROUPS, -1), ...), ...)
CLOSED = Call(aten.bitwise_not.default, Call(aten.to.dtype, OPEN, torch.bool))
LIMITED = Call(aten.masked_fill.Scalar, MERITS, CLOSED, -math.inf)

TOP_K = Capture("top_k")
CHOSEN = Capture(
    "chosen",
    Either(
        Item(Capture("top", _top(SCORES, TOP_K)), 0),
        Call(aten.gather.default, SCORES, LAST, Item(Capture("top", _top(Either(LIMITED, MERITS), TOP_K)), 1)),
    ),
)
TOTAL = Call(aten.sum.dim_IntList, CHOSEN, [LAST], True)
SHARES = Either(
    Capture("normalized", Call(aten.div.Tensor, CHOSEN, Either(add(TOTAL, Capture("eps")), TOTAL))),
    # A softmax of the best logits is the softmax of all, normalised.
    Capture("normalized", Call(aten.softmax.int, Item(Capture("top", _top(LINEAR, TOP_K)), 0), LAST, ...)),
    CHOSEN,
)
WEIGHTS = maybe_cast(Either(mul(SHARES, Capture("scale")), SHARES))


@transform(before=("merge_linears", "pack_cpu_weights", "fuse_experts", "fuse_linears"))
def fuse_routing(program: Program) -> int:
    """A router becomes one op, from its linear layer to the choices and weights that the experts get."""
    constant, count = hoist_constants(program.graph), 0
    for mix in program.calls(mix_experts):
        weights = argument(mix, "weights")
        if found := next((found for found in matches(WEIGHTS, weights) if _fits(weights, found, constant)), None):
            _fuse(weights, found)
            count += 1
    return count


def _fits(weights: Node, found: Found, constant: set[Node]) -> bool:
    linear, logits = found["linear"], value(found["linear"])
    weight = argument(linear, "weight")
    biases = [bias for bias in (argument(linear, "bias"), found.get("choice_bias")) if bias is not None]
    if logits.ndim != 2 or weight not in constant or logits.dtype not in (value(found["x"]).dtype, torch.float32):
        return False
    if any(bias not in constant or value(bias).shape != logits.shape[1:] for bias in biases):
        return False
    if not all(isinstance(found.get(name, 0), int | float) for name in ("eps", "scale")):
        return False
    in_order_of_choices = [*_results(found["top"], 0), *([found["chosen"]] if "chosen" in found else [])]
    if any(between(node, weights) is None for node in in_order_of_choices):
        return False  # another reader would keep the old order of the choices
    if "grouped" in found:
        *tokens, _, size = value(found["grouped"]).shape
        if tokens != [len(logits)] or found["top_k"] > found["top_groups"] * size:
            return False
    # Scores that are rounded to half precision tie, and would choose other experts.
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
        sigmoid=is_call(found.get("scores"), aten.sigmoid.default),
        groups=value(found["grouped"]).shape[1] if "grouped" in found else 1,
        top_groups=found.get("top_groups", 1),
        normalize="normalized" in found,
        eps=float(found.get("eps", 0)),
        scale=float(found.get("scale", 1)),
    )
    biases = (
        bias and cast(linear, bias, torch.float32) for bias in (argument(linear, "bias"), found.get("choice_bias"))
    )
    fused = call(linear, route, x, weight, *biases, *rule)
    replace(weights, cast(linear, call(linear, operator.getitem, fused, 0), value(weights).dtype))
    for choices in _results(found["top"], 1):
        replace(choices, call(linear, operator.getitem, fused, 1))
