from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autodeploy.custom_ops.linear.norm import norm
from autodeploy.transforms.graph import argument, call, constants, is_call, replace, value
from autodeploy.transforms.patterns import (
    Call,
    Capture,
    Either,
    add,
    alike,
    is_last_axis,
    matches,
    maybe_cast,
    mul,
    only_user,
)
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten
X = Capture("wide", maybe_cast(Capture("x")))
VARIANCE = add(Call(aten.mean.dim, Call(aten.pow.Tensor_Scalar, X, 2), [Capture("axis")], True), Capture("eps"))
NORMED = mul(X, Either(Call(aten.rsqrt.default, VARIANCE), Call(aten.pow.Tensor_Scalar, VARIANCE, -0.5)))
RMS_NORM = mul(Capture("scaled", maybe_cast(NORMED)), Capture("weight"))


class Candidate(NamedTuple):
    """A node that may be replaced, and the arguments of the `norm` that would replace it."""

    result: Node
    x: Node
    weight: Any
    bias: Any
    eps: Any
    center: bool


@transform(before=("fuse_rope", "fuse_residuals", "fuse_linears"))
def fuse_norms(program: Program) -> int:
    """Each RMSNorm or LayerNorm over the last axis becomes one op, however the model spells it."""
    constant, count = constants(program.graph), 0
    for node in program.calls(aten.mul.Tensor, aten.layer_norm.default, aten.rms_norm.default):
        candidates = _written_out(node) if is_call(node, aten.mul.Tensor) else _built_in(node)
        if found := next((candidate for candidate in candidates if _fits(candidate, constant)), None):
            result, x, weight, *rest = found
            # The weight's dtype tells `norm` whether to round before it multiplies.
            if value(weight).dtype != value(node).dtype:
                weight = call(result, aten.to.dtype, weight, value(node).dtype)
            replace(result, call(result, norm, x, weight, *rest))
            count += 1
    return count


def share_settings(a: Node, b: Node) -> bool:
    """Whether one kernel can do both of these norms."""
    return argument(a, "eps") == argument(b, "eps") and alike(argument(a, "weight"), argument(b, "weight"))


def _written_out(product: Node) -> Iterator[Candidate]:
    user = only_user(product)
    for result in [user, product] if user and is_call(user, aten.to.dtype) else [product]:
        for found in matches(RMS_NORM, product):
            in_float32 = value(found["wide"]).dtype == torch.float32
            if in_float32 and is_last_axis(product, found["axis"]) and alike(found["scaled"], product):
                yield Candidate(result, found["x"], found["weight"], None, found["eps"], False)


def _built_in(node: Node) -> Iterator[Candidate]:
    center = is_call(node, aten.layer_norm.default)
    x, weight, eps = (argument(node, name) for name in ("input", "weight", "eps"))
    yield Candidate(node, x, weight, argument(node, "bias") if center else None, eps, center)


def _fits(candidate: Candidate, constant: set[Node]) -> bool:
    result, x, weight, bias, eps, center = candidate
    if weight not in constant or not isinstance(eps, float) or not alike(result, x):
        return False
    dtypes = [value(x).dtype] if center else [value(x).dtype, torch.float32]
    plain_bias = bias is None or (bias in constant and alike(bias, weight))
    return plain_bias and value(weight).shape == value(x).shape[-1:] and value(weight).dtype in dtypes
