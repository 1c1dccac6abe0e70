import operator
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.linear.activation import gated_activation
from autodeploy.custom_ops.linear.float32_linear import float32_linear
from autodeploy.custom_ops.linear.fused_linear import NO_NORMS, fused_linear
from autodeploy.custom_ops.linear.norm import add_norm, norm
from autodeploy.transforms.fuse_activations import activation_name
from autodeploy.transforms.graph import argument, call, is_call, replace, value
from autodeploy.transforms.patterns import Call, Either, hoist_constants, match, only_user
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten

# x.square(), or x.pow(2)
SQUARE = Either(Call(aten.square.default, ...), Call(aten.pow.Tensor_Scalar, ..., 2))


@transform(after="gather_logits")
def fuse_linears(program: Program) -> int:
    """Each linear layer takes our small-batch matmul, along with the norm before it and the activation after it."""
    constant = hoist_constants(program.graph)
    linears = [node for node in program.calls(aten.linear.default) if is_plain(node, constant)]
    usual = [node for node in linears if value(node).dtype == program.dtype]
    for linear in usual:
        _fuse(linear)
    # A model in half precision may keep a router or a gate in float32.
    wider = [node for node in linears if node not in usual and value(node).dtype == torch.float32 and program.gpu]
    wider = [node for node in wider if argument(node, "bias") is None]
    for linear in wider:
        replace(linear, call(linear, float32_linear, *linear.args[:2]))
    return len(usual) + len(wider)


def is_plain(linear: Node, constant: set[Node]) -> bool:
    """The kernel starts to read its weights while earlier kernels still run, so they must be constants."""
    weight = argument(linear, "weight")
    bias = argument(linear, "bias")
    if linear in constant or weight not in constant or value(weight).ndim != 2 or not value(weight).is_contiguous():
        return False
    return bias is None or (bias in constant and value(bias).shape == value(weight).shape[:1])


def _fuse(linear: Node) -> None:
    first, x, norms = norms_before(linear)
    last, activation, gated = activation_after(linear)
    weights = argument(linear, "weight"), argument(linear, "bias")
    fused = call(first, fused_linear, x, *weights, activation, gated, *norms)
    replace(last, call(first, operator.getitem, fused, 0))
    replace_totals(first, fused)


def replace_totals(first: Node, fused: Node) -> None:
    """If `fused` has taken in an add_norm, its second result is that one's total."""
    if is_call(first, add_norm):
        for total in [user for user in first.users if user.args[1] == 1]:
            replace(total, call(first, operator.getitem, fused, 1))


def norms_before(linear: Node) -> tuple[Node, Any, tuple[Any, ...]]:
    """The first node to fuse, its input, and the fields of Norms."""
    x: Any = linear.args[0]
    if is_call(x, norm) and only_user(x):
        return x, x.args[0], (None, None, *x.args[1:])
    if is_call(x, operator.getitem) and is_call(source := x.args[0], add_norm):
        # The fused op still returns the total, but keeps a norm of it to itself.
        reads_total = x.args[1] == 1
        has_norm = argument(source, "weight") is not None
        only_total = reads_total and not has_norm
        only_reader_of_norm = not reads_total and only_user(x)
        if only_total or only_reader_of_norm:
            return source, source.args[0], source.args[1:]
    return linear, x, NO_NORMS


def activation_after(linear: Node) -> tuple[Node, Any, bool]:
    """The last node to fuse, its activation, and whether that is gated."""
    user = only_user(linear)
    if user and is_call(user, gated_activation):
        return user, argument(user, "activation"), True
    if user and (name := activation_name(user)):
        return user, name, False
    if user and is_call(user, aten.relu.default):
        square = only_user(user)
        if square and match(SQUARE, square):
            return square, "relu2", False
        return user, "relu", False
    return linear, "identity", False
