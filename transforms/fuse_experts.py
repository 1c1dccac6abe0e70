import operator
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.experts.experts import expert_linear, mix_experts
from autodeploy.custom_ops.experts.fused_experts import VECTOR_CHOICES, fused_experts
from autodeploy.custom_ops.experts.route import Rule, route
from autodeploy.custom_ops.launch.vectors import VECTOR
from autodeploy.custom_ops.linear.activation import gated_activation
from autodeploy.transforms.graph import argument, call, is_call, replace, reshape, value
from autodeploy.transforms.patterns import (
    Call,
    Capture,
    Either,
    Found,
    Item,
    add,
    alike,
    hoist_constants,
    match,
    matches,
    maybe_cast,
    mul,
    only_user,
)
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.quantize_fp8 import in_fp8

aten = torch.ops.aten


def _maybe_reshaped(pattern: Any) -> Either:
    return Either(Call(aten.reshape.default, pattern, ...), pattern)


CHOICES, ACTIVATION, ROUTE = Capture("choices"), Capture("activation"), Capture("route")
UP = Capture("both", Call(expert_linear, Capture("x"), Capture("up"), None, CHOICES))
INNER = Capture("inner", Call(gated_activation, UP, ACTIVATION))
LAYER = Call(
    mix_experts, Capture("rows", Call(expert_linear, INNER, Capture("down"), None, CHOICES)), Capture("weights")
)

X = _maybe_reshaped(Capture("x"))
ROUTED = Call(fused_experts, X, Capture("up"), Capture("down"), Item(ROUTE, 1), maybe_cast(Item(ROUTE, 0)), ACTIVATION)
SHARED_INNER = Call(gated_activation, Call(aten.linear.default, X, Capture("shared_up")), ACTIVATION)
SHARED = Capture("shared", Call(aten.linear.default, SHARED_INNER, Capture("shared_down")))
GATE = Call(aten.sigmoid.default, Call(aten.linear.default, X, Capture("gate")))
BOTH = add(_maybe_reshaped(Capture("routed", ROUTED)), _maybe_reshaped(Either(mul(GATE, SHARED), SHARED)))


@transform(after=("fuse_routing", "fuse_activations"), before=("pack_cpu_weights", "fuse_linears"))
def fuse_experts(program: Program) -> int:
    """A layer of gated experts becomes one op. A shared MLP beside it becomes further experts, which all tokens choose.

    Each of the two counts as a match.
    """
    constant, count = hoist_constants(program.graph), 0
    for mix in program.calls(mix_experts):
        found = match(LAYER, mix)
        if found and _is_plain(mix, found, constant):
            arguments = (found[name] for name in ("x", "up", "down", "choices", "weights", "activation"))
            replace(mix, call(mix, fused_experts, *arguments))
            count += 1
    for total in program.calls(aten.add.Tensor) if count else ():
        if found := next((found for found in matches(BOTH, total) if _can_fold(program, total, found, constant)), None):
            _fold(total, found)
            count += 1
    for layer in program.calls(fused_experts):
        if found := match(Call(aten.to.dtype, Capture("wide"), ...), argument(layer, "weights")):
            layer.update_arg(4, found["wide"])  # the kernels mix in float32
    return count


def _is_plain(mix: Node, found: Found, constant: set[Node]) -> bool:
    private = all(only_user(found[name]) for name in ("both", "inner", "rows"))
    same_shapes = alike(mix, found["x"]) and value(found["weights"]).shape == value(found["choices"]).shape
    return private and same_shapes and constant.issuperset([found["up"], found["down"]])


def _can_fold(program: Program, total: Node, found: Found, constant: set[Node]) -> bool:
    router, matrices = found["route"], [found[name] for name in ("up", "down", "shared_up", "shared_down")]
    if not is_call(router, route) or not constant.issuperset(matrices) or not all(map(only_user, matrices[2:])):
        return False
    rule, (experts, hidden, inner) = Rule(*router.args[4:]), value(found["down"]).shape
    shared, rest = divmod(value(found["shared_down"]).shape[-1], inner)
    if rest or rule.shared or rule.experts != experts or rule.top_k + shared > VECTOR_CHOICES:
        return False
    if gate := found.get("gate"):
        router_reads_x = next(matches(X, router.args[0], {"x": found["x"]}), None)
        if not router_reads_x or gate not in constant or value(gate).shape != (1, hidden):
            return False
    same_rows = {value(node).shape[-1] for node in (total, found["x"], found["shared"])} == {hidden}
    one_format = len({in_fp8(program, matrix) for matrix in matrices}) == 1
    return same_rows and one_format and alike(total, *total.args) and only_user(found["routed"]) is not None


def _fold(total: Node, found: Found) -> None:
    def do(target: Any, *args: Any) -> Node:
        return call(total, target, *args)

    def cut(weight: Node, shape: list[int], wanted: list[int]) -> Node:
        """The second axis of `shape` counts experts."""
        return do(aten.reshape.default, do(aten.transpose.int, do(aten.reshape.default, weight, shape), 0, 1), wanted)

    _, hidden, inner = value(found["down"]).shape
    shared = value(found["shared_down"]).shape[-1] // inner
    up = cut(found["shared_up"], [2, shared, inner, hidden], [shared, 2 * inner, hidden])
    down = cut(found["shared_down"], [hidden, shared, inner], [shared, hidden, inner])
    up, down = do(aten.cat.default, [found["up"], up]), do(aten.cat.default, [found["down"], down])

    x, weight, bias, choice_bias, *fields = found["route"].args
    if gate := found.get("gate"):
        weight = do(aten.cat.default, [weight, *[gate] * VECTOR])  # cuBLAS is slow on an odd size
    routed = do(route, x, weight, bias, choice_bias, *Rule(*fields)._replace(shared=shared))
    weights, choices = (do(operator.getitem, routed, index) for index in range(2))
    fused = do(fused_experts, found["routed"].args[0], up, down, choices, weights, found["activation"])
    replace(total, reshape(total, fused, value(total).shape))
