from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autodeploy.custom_ops.linear.norm import norm
from autodeploy.transforms.graph import argument, call, constants, is_call, replace, value
from autodeploy.transforms.patterns import Call, Capture, add, alike, is_last_axis, matches, maybe_cast, mul, only_user
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten

# x.float()
WIDE = Capture("wide", maybe_cast(Capture("x")))
# wide.pow(2).mean(-1, keepdim=True) + eps
VARIANCE = add(Call(aten.mean.dim, Call(aten.pow.Tensor_Scalar, WIDE, 2), [Capture("axis")], True), Capture("eps"))
# wide * rsqrt(variance)
NORMED = mul(WIDE, Call(aten.rsqrt.default, VARIANCE))
# normed.to(dtype) * weight, or without the cast
WEIGHTED = mul(Capture("scaled", maybe_cast(NORMED)), Capture("weight"))


class Candidate(NamedTuple):
    """A node that may be replaced, and the arguments of the `norm` that would replace it."""

    result: Node
    x: Node
    weight: Any  # None if the model has none
    bias: Any
    eps: Any
    center: bool


@transform(before=("fuse_rope", "fuse_residuals", "fuse_linears"))
def fuse_norms(program: Program) -> int:
    """Each RMSNorm or LayerNorm over the last axis becomes one op, with or without a weight."""
    constant = constants(program.graph)
    count = 0
    # Backwards, so that a norm is taken with its weight before it could be taken without.
    taken: set[Node] = set()
    for node in reversed(program.calls(aten.mul.Tensor, aten.layer_norm.default, aten.rms_norm.default)):
        if node in taken or node in constant:
            continue
        candidates = _written_out(node) if is_call(node, aten.mul.Tensor) else _built_in(node)
        if found := next((candidate for candidate in candidates if _fits(candidate, constant)), None):
            taken |= _products_within(node)
            _fuse(program, node, found)
            count += 1
    return count


def share_settings(a: Node, b: Node) -> bool:
    """Whether one kernel can do both of these norms."""
    return argument(a, "eps") == argument(b, "eps") and alike(argument(a, "weight"), argument(b, "weight"))


def has_no_weight(node: Node) -> bool:
    """Whether the model had none for this norm."""
    return is_call(argument(node, "weight"), aten.ones.default)


def _fuse(program: Program, node: Node, found: Candidate) -> None:
    result, x, weight, bias, eps, center = found
    # The weight's dtype tells `norm` whether to round before it multiplies.
    if weight is None:
        dtype = value(x).dtype if center else torch.float32
        weight = call(result, aten.ones.default, [value(x).shape[-1]], dtype=dtype, device=program.device)
    elif value(weight).dtype != value(node).dtype:
        weight = call(result, aten.to.dtype, weight, value(node).dtype)
    # norm(x) * number
    user = only_user(result)
    if user and is_call(user, aten.mul.Tensor) and isinstance(user.args[1], float) and bias is None:
        weight = call(result, aten.mul.Tensor, weight, user.args[1])
        result = user
    replace(result, call(result, norm, x, weight, bias, eps, center))


def _products_within(node: Node) -> set[Node]:
    """The norm without its weight, unless something else reads that too."""
    found = next(matches(WEIGHTED, node), None)
    if not found or not only_user(inner := found["scaled"]):
        return set()
    return {inner.all_input_nodes[0] if is_call(inner, aten.to.dtype) else inner}


def _written_out(product: Node) -> Iterator[Candidate]:
    user = only_user(product)
    for result in [user, product] if user and is_call(user, aten.to.dtype) else [product]:
        for found in (*matches(WEIGHTED, product), *matches(NORMED, product)):
            in_float32 = value(found["wide"]).dtype == torch.float32
            if in_float32 and is_last_axis(product, found["axis"]) and alike(found.get("scaled", product), product):
                yield Candidate(result, found["x"], found.get("weight"), None, found["eps"], False)


def _built_in(node: Node) -> Iterator[Candidate]:
    center = is_call(node, aten.layer_norm.default)
    x, weight, eps = (argument(node, name) for name in ("input", "weight", "eps"))
    if len(argument(node, "normalized_shape")) != 1:
        return
    bias = argument(node, "bias") if center else None
    # layer_norm(x.float()).to(x.dtype)
    user = only_user(node)
    if weight is None and user and is_call(user, aten.to.dtype) and is_call(x, aten.to.dtype):
        yield Candidate(user, x.args[0], None, bias, eps, center)
    yield Candidate(node, x, weight, bias, eps, center)


def _fits(candidate: Candidate, constant: set[Node]) -> bool:
    result, x, weight, bias, eps, center = candidate
    if not isinstance(eps, float) or not alike(result, x):
        return False
    if weight is None:
        return bias is None
    if weight not in constant or value(weight).shape != value(x).shape[-1:]:
        return False
    dtypes = [value(x).dtype] if center else [value(x).dtype, torch.float32]
    return value(weight).dtype in dtypes and (bias is None or (bias in constant and alike(bias, weight)))
