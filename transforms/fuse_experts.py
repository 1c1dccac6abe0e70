import operator
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.experts.experts import expert_linear, mix_experts
from autodeploy.custom_ops.experts.fused_experts import VECTOR_CHOICES, Layer, fused_experts
from autodeploy.custom_ops.experts.route import Rule, route
from autodeploy.custom_ops.launch.vectors import VECTOR
from autodeploy.transforms.expert_patterns import ONES, activation_of
from autodeploy.transforms.graph import argument, call, is_call, replace, reshape, value
from autodeploy.transforms.patterns import (
    Call,
    Capture,
    Either,
    Found,
    Item,
    Via,
    add,
    alike,
    between,
    hoist_constants,
    matches,
    maybe_cast,
    mul,
    only_user,
)
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.quantized import as_packed, storage_of, stored_names

aten = torch.ops.aten


def _maybe_reshaped(pattern: Any) -> Either:
    return Either(Call(aten.reshape.default, pattern, ...), pattern)


def _activation(pattern: Any) -> Via:
    """Any activation that the kernels have, of what fits `pattern`."""
    return Via(lambda node: (found := activation_of(node)) and found.source, pattern)


def _layer(first: Any, weights: Any) -> Call:
    """mix_experts(expert_linear(activation(first), down, down_bias, choices), weights)"""
    inner = Capture("inner", _activation(first))
    return Call(mix_experts, Call(expert_linear, inner, Capture("down"), Capture("down_bias"), CHOICES), weights)


CHOICES = Capture("choices")
UP = Capture("first", Call(expert_linear, Capture("x"), Capture("up"), Capture("up_bias"), CHOICES))
# expert_linear(x, up, None, choices) * weights.reshape(-1, 1)
WEIGHED_UP = Capture("weighed", mul(UP, Call(aten.reshape.default, Capture("weights"), [-1, 1])))
LAYER = Either(_layer(WEIGHED_UP, ONES), _layer(UP, Capture("weights")))

# routed * factor + sigmoid(linear(x, gate)) * linear(activation(linear(x, shared_up)), shared_down)
X = _maybe_reshaped(Capture("x"))
ROUTE = Capture("route")
ROUTED = Call(fused_experts, X, Capture("up"), Capture("down"), Item(ROUTE, 1), Item(ROUTE, 0), *[...] * 4, None, None)
SCALED = Either(mul(Capture("routed", ROUTED), Capture("factor")), Capture("routed", ROUTED))
SHARED_INNER = Capture("inner", _activation(Call(aten.linear.default, X, Capture("shared_up"))))
SHARED = Capture("shared", Call(aten.linear.default, SHARED_INNER, Capture("shared_down")))
GATE = Call(aten.sigmoid.default, Call(aten.linear.default, X, Capture("gate")))
BOTH = add(maybe_cast(_maybe_reshaped(SCALED)), maybe_cast(_maybe_reshaped(Either(mul(GATE, SHARED), SHARED))))


@transform(after=("fuse_routing", "fuse_activations"), before=("pack_cpu_weights", "fuse_linears"))
def fuse_experts(program: Program) -> int:
    """A layer of experts becomes one op. A shared MLP beside it becomes further experts, which all tokens choose.

    Each of the two counts as a match.
    """
    constant = hoist_constants(program.graph)
    count = 0
    for mix in program.calls(mix_experts):
        if found := next((found for found in matches(LAYER, mix) if _can_fuse(program, mix, found, constant)), None):
            _fuse(mix, found)
            count += 1
    if not count:
        return 0
    constant = hoist_constants(program.graph)
    for total in program.calls(aten.add.Tensor):
        if found := next((found for found in matches(BOTH, total) if _can_fold(program, total, found, constant)), None):
            _fold(total, found)
            count += 1
    return count


def _can_fuse(program: Program, mix: Node, found: Found, constant: set[Node]) -> bool:
    weights = [found[name] for name in ("up", "down", "up_bias", "down_bias") if found[name] is not None]
    return (
        constant.issuperset(weights)
        and between(found["first"], mix) is not None
        and alike(mix, found["x"])
        and value(found["weights"]).shape == value(found["choices"]).shape
        and not ("weighed" in found and found["up_bias"] is not None)
        and _kernels_for(program, found["up"]) == _kernels_for(program, found["down"])
    )


def _kernels_for(program: Program, weight: Node) -> str:
    """One op has one kind of kernel for both products. Otherwise one weight would have to be dequantised."""
    if stored_names(weight) <= program.fp8_weights:
        return "fp8"
    return "packed" if as_packed(weight) else "plain"


def _fuse(mix: Node, found: Found) -> None:
    activation = activation_of(found["inner"])
    assert activation
    up = found["up"]
    up_bias = found["up_bias"]
    if activation.alternating:
        up = _halves(mix, up)
        up_bias = up_bias and _halves(mix, up_bias)
    weights = found["weights"]
    if is_call(weights, aten.to.dtype) and value(weights.args[0]).dtype == torch.float32:
        weights = weights.args[0]  # The kernels mix in float32.
    layer = Layer(found["choices"], weights, *activation.inner, "weighed" in found, up_bias, found["down_bias"])
    replace(mix, call(mix, fused_experts, found["x"], up, found["down"], **layer._asdict()))


def _halves(before: Node, weight: Node) -> Node:
    """Each expert's even rows, and then its odd ones."""
    rows = value(weight).shape[1]
    halves = [call(before, aten.slice.Tensor, weight, 1, start, rows, 2) for start in range(2)]
    return call(before, aten.cat.default, halves, 1)


def _can_fold(program: Program, total: Node, found: Found, constant: set[Node]) -> bool:
    router = found["route"]
    routed = found["routed"]
    matrices = [found[name] for name in ("up", "down", "shared_up", "shared_down")]
    if not is_call(router, route) or not constant.issuperset(matrices) or not all(map(only_user, matrices[2:])):
        return False
    layer = Layer(**routed.kwargs)
    activation = activation_of(found["inner"])
    if not activation or activation.alternating or activation.inner != layer.inner:
        return False
    rule = Rule(**router.kwargs)
    experts, hidden, inner = value(found["down"]).shape
    shared, rest = divmod(value(found["shared_down"]).shape[-1], inner)
    if rest or rule.shared or rule.experts != experts or rule.top_k + shared > VECTOR_CHOICES:
        return False
    if layer.weighs_inputs and ("gate" in found or "factor" in found):
        return False  # They multiply the experts' results, which its weights do not.
    if not isinstance(found.get("factor", 1), int | float):
        return False
    if gate := found.get("gate"):
        router_reads_x = next(matches(X, router.args[0], {"x": found["x"]}), None)
        if not router_reads_x or gate not in constant or value(gate).shape != (1, hidden):
            return False
    packed = as_packed(found["shared_down"])
    if packed and shared > 1 and packed.scheme.groups > 1 and inner % packed.scheme.group:
        return False  # A cut through a group would give the shared experts another format than the others have.
    same_rows = {value(node).shape[-1] for node in (total, found["x"], found["shared"])} == {hidden}
    one_format = len({storage_of(program, matrix) for matrix in matrices}) == 1
    return same_rows and one_format and alike(total, *total.args) and _only_added(routed, total)


def _only_added(routed: Node, total: Node) -> bool:
    """Whether nothing but `total` reads the layer's result, and that keeps its dtype or goes straight back to it."""
    dtype = value(routed).dtype
    widened = value(total).dtype == torch.float32 and _narrowed(total, dtype)
    return between(routed, total) is not None and (value(total).dtype == dtype or bool(widened))


def _narrowed(total: Node, dtype: torch.dtype) -> Node | None:
    user = only_user(total)
    return user if user and is_call(user, aten.to.dtype) and value(user).dtype == dtype else None


def _fold(total: Node, found: Found) -> None:
    def do(target: Any, *args: Any, **keywords: Any) -> Node:
        return call(total, target, *args, **keywords)

    def expert(weight: Node, axis: int, starts: range) -> Node:
        """One expert's stretches of a shared matrix. Plain slices leave a quantised one's blocks whole."""
        matrix = do(aten.cat.default, [do(aten.slice.Tensor, weight, axis, start, start + inner) for start in starts])
        return do(aten.reshape.default, matrix, [1, *value(matrix).shape])

    routed = found["routed"]
    parts = 1 + argument(routed, "gated")
    inner = value(found["down"]).shape[-1]
    width = value(found["shared_down"]).shape[-1]
    shared = width // inner
    firsts = range(0, width, inner)
    shared_up = [expert(found["shared_up"], 0, range(first, parts * width, width)) for first in firsts]
    shared_down = [expert(found["shared_down"], 1, range(first, first + 1)) for first in firsts]
    up = do(aten.cat.default, [found["up"], *shared_up])
    down = do(aten.cat.default, [found["down"], *shared_down])

    x, weight, *vectors = found["route"].args
    if gate := found.get("gate"):
        weight = do(aten.cat.default, [weight, *[gate] * VECTOR])  # cuBLAS is slow on an odd size.
    rule = Rule(**found["route"].kwargs)
    rule = rule._replace(shared=shared, scale=rule.scale * found.get("factor", 1))
    router = do(route, x, weight, *vectors, **rule._asdict())
    chosen = {"weights": do(operator.getitem, router, 0), "choices": do(operator.getitem, router, 1)}
    fused = do(fused_experts, routed.args[0], up, down, **{**routed.kwargs, **chosen})
    result = _narrowed(total, value(fused).dtype) or total
    replace(result, reshape(total, fused, value(total).shape))
