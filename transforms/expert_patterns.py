"""Recognise what an expert, or an MLP, computes between its two products."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autodeploy.custom_ops.experts.inner import Inner, Shaping
from autodeploy.custom_ops.linear.activation import gated_activation
from autodeploy.transforms.graph import argument, is_call, value
from autodeploy.transforms.patterns import Call, Capture, Either, Found, Slice, add, is_last_axis, matches, mul, part

aten = torch.ops.aten

# ones_like(weights), with which a layer mixes if it has put its weights on the experts' inputs
ONES = Call(aten.ones_like.default, Capture("weights"), ..., ..., ..., ..., ...)


def _maybe_capped(pattern: Any, limit: str) -> Either:
    """x.clamp(max=limit), or x."""
    return Either(Call(aten.clamp.default, pattern, None, Capture(limit)), pattern)


def _maybe_widened(pattern: Any) -> Either:
    return Either(Call(aten.to.dtype, pattern, torch.float32), pattern)


GATE = Capture("capped", _maybe_capped(_maybe_widened(Capture("gate")), "gate_limit"))
RELU = Call(aten.relu.default, GATE)
ACTIVATED = Either(
    Capture("silu", Call(aten.silu.default, GATE)),
    # gate * sigmoid(gate * slope)
    Capture("silu", mul(GATE, Call(aten.sigmoid.default, mul(GATE, Capture("slope"))))),
    Capture("gelu", Call(aten.gelu.default, GATE, "none")),
    Capture("gelu_tanh", Call(aten.gelu.default, GATE, "tanh")),
    Capture("relu2", Either(Call(aten.square.default, RELU), Call(aten.pow.Tensor_Scalar, RELU, 2))),
    Capture("relu", RELU),
)
FUNCTIONS = "silu", "gelu", "gelu_tanh", "relu2", "relu"

# activation(gate.clamp(max=gate_limit)).clamp(max=activated_limit) * (up.clamp(-up_limit, up_limit) + up_offset)
UP = _maybe_widened(Capture("up"))
CLAMPED_UP = Either(Call(aten.clamp.default, UP, Capture("up_floor"), Capture("up_limit")), UP)
PRODUCT = mul(_maybe_capped(ACTIVATED, "activated_limit"), Either(add(CLAMPED_UP, Capture("up_offset")), CLAMPED_UP))
GATED = Either(Call(aten.to.dtype, PRODUCT, ...), PRODUCT)


class Activation(NamedTuple):
    """`inner` of the rows of `source`."""

    source: Node
    inner: Inner
    alternating: bool = False  # The gate is the even columns and the up projection the odd ones, rather than halves.


def activation_of(node: Node) -> Activation | None:
    """The activation that gives `node`, if the experts' kernels have it."""
    if is_call(node, gated_activation):
        return Activation(argument(node, "x"), Inner(argument(node, "activation"), gated=True))
    candidates = [*map(_gated, matches(GATED, node)), *map(_plain, matches(ACTIVATED, node))]
    return next((each for each in candidates if each and value(each.source).dtype == value(node).dtype), None)


def _function(found: Found) -> str:
    return next(name for name in FUNCTIONS if name in found)


def _plain(found: Found) -> Activation | None:
    if not found.keys().isdisjoint(Shaping._fields):
        return None
    return Activation(found["gate"], Inner(_function(found)))


def _gated(found: Found) -> Activation | None:
    gate = found["gate"]
    up = found["up"]
    numbers = {name: found[name] for name in (*Shaping._fields, "up_floor") if name in found}
    if not isinstance(up, Node) or not all(isinstance(number, int | float) for number in numbers.values()):
        return None
    if numbers.pop("up_floor", -math.inf) != -numbers.get("up_limit", math.inf):
        return None
    shaping = Shaping(**{name: float(number) for name, number in numbers.items()})
    inner = Inner(_function(found), gated=True, shaping=None if shaping == Shaping() else list(shaping))

    both, start, width = part(gate)
    if start == 0 and part(up) == Slice(both, width, 2 * width) and value(both).shape[-1] == 2 * width:
        return Activation(both, inner)
    interleaved = _every_other(gate, 0)
    if interleaved and interleaved is _every_other(up, 1):
        return Activation(interleaved, inner, alternating=True)
    return None


def _every_other(node: Node, start: int) -> Node | None:
    """x, if `node` is x[..., start::2]."""
    if not is_call(node, aten.slice.Tensor) or not is_last_axis(node, argument(node, "dim")):
        return None
    source = node.all_input_nodes[0]
    is_half = 2 * value(node).shape[-1] == value(source).shape[-1]
    return source if is_half and (argument(node, "start") or 0) == start and argument(node, "step") == 2 else None
