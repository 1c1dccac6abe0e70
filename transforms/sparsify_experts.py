"""Make sparse a layer that runs every expert on every token, with zeros for the tokens that did not choose it.

transformers writes Llama 4 so, outside its experts interface:

    scores = full_like(logits, -inf).scatter(1, choices, best_logits).sigmoid()
    rows = x.repeat(experts, 1) * scores.T.reshape(-1, 1)
    gate, up = bmm(rows.view(experts, -1, hidden), gate_up).chunk(2, -1)
    result = bmm(up * activation(gate), down).sum(0)

Such an expert has no bias, and its gate multiplies by zero, so it gives zeros for zeros and can be left out.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.experts.experts import expert_linear, mix_experts
from autodeploy.custom_ops.linear.activation import gated_activation
from autodeploy.transforms.expert_patterns import Activation, activation_of
from autodeploy.transforms.graph import TOKENS, call, constants, replace, value
from autodeploy.transforms.patterns import (
    Call,
    Capture,
    Either,
    Found,
    Item,
    Via,
    between,
    cast,
    matches,
    maybe_cast,
    mul,
)
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten
LAST = Either(-1, 1)  # of [tokens, experts]


def _reshaped(pattern: Any) -> Call:
    return Call(aten.reshape.default, pattern, ...)


TOP = Capture("top", Call(aten.topk.default, Capture("logits"), ..., LAST, True, ...))
NONE_CHOSEN = Call(aten.full_like.default, Capture("logits"), -math.inf, ..., ..., ..., ..., ...)
CHOSEN = Call(aten.scatter.src, NONE_CHOSEN, LAST, Capture("choices", Item(TOP, 1)), Capture("best", Item(TOP, 0)))
SCORES = maybe_cast(Capture("sigmoid", Call(aten.sigmoid.default, maybe_cast(CHOSEN))))
REPEATED = Call(aten.repeat.default, Capture("x"), [Capture("experts"), 1])
ROWS = mul(REPEATED, Call(aten.reshape.default, Call(aten.transpose.int, SCORES, 0, 1), [-1, 1]))
FIRST = Capture("first", Call(aten.bmm.default, _reshaped(ROWS), Capture("up")))
INNER = Capture("inner", Via(lambda node: (found := activation_of(node)) and found.source, FIRST))
SECOND = Capture("second", Call(aten.bmm.default, INNER, Capture("down")))
LAYER = Call(aten.sum.dim_IntList, Either(Capture("terms", _reshaped(_reshaped(SECOND))), SECOND), [0])


@transform(before=("shard", "fuse_routing", "merge_linears", "fuse_activations", "fuse_experts"))
def sparsify_experts(program: Program) -> int:
    """A layer that runs all experts on all tokens, and zeros those not chosen, runs only the chosen ones."""
    if not program.calls(aten.bmm.default):
        return 0
    constant = constants(program.graph)
    count = 0
    for total in program.calls(aten.sum.dim_IntList):
        if found := next((found for found in matches(LAYER, total) if _fits(total, found, constant)), None):
            _rewrite(total, found)
            count += 1
    return count


def _fits(total: Node, found: Found, constant: set[Node]) -> bool:
    activation = activation_of(found["inner"])
    experts = found["experts"]
    x = value(found["x"])
    terms = found.get("terms") or found["second"]
    return (
        isinstance(activation, Activation)
        and activation.inner.gated
        and activation.inner.shaping is None
        and not activation.alternating
        and constant.issuperset([found["up"], found["down"]])
        and value(found["logits"]).shape == (TOKENS, experts)
        and value(found["first"]).shape[:2] == (experts, TOKENS)
        and value(terms).shape == value(found["second"]).shape == (experts, *x.shape)
        and value(total).dtype == x.dtype
        and between(found["first"], total) is not None
    )


def _rewrite(total: Node, found: Found) -> None:
    choices = found["choices"]

    def product(rows: Node, weight: Node) -> Node:
        transposed = call(total, aten.transpose_copy.int, weight, 1, 2)  # It is computed once, as it is loaded.
        return call(total, expert_linear, rows, transposed, None, choices)

    scores = call(total, aten.sigmoid.default, cast(total, found["best"], value(found["sigmoid"]).dtype))
    weights = cast(total, scores, value(total).dtype)
    first = product(found["x"], found["up"])
    weighed = call(total, aten.mul.Tensor, first, call(total, aten.reshape.default, weights, [-1, 1]))

    activation = activation_of(found["inner"])
    assert activation
    second = product(call(total, gated_activation, weighed, activation.inner.activation), found["down"])
    replace(total, call(total, mix_experts, second, call(total, aten.ones_like.default, weights)))
