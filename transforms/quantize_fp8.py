import operator
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.activation import gated_activation
from autodeploy.custom_ops.fp8 import quantize_weight
from autodeploy.custom_ops.fp8_linear import fp8_linear
from autodeploy.custom_ops.fused_linear import NO_NORMS
from autodeploy.transforms.fuse_activations import activation_name
from autodeploy.transforms.fuse_linears import is_plain, norms_before, replace_totals
from autodeploy.transforms.graph import argument, call, is_call, replace
from autodeploy.transforms.patterns import hoist_constants, only_user
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten


@transform(after=("gather_logits", "merge_linears"), before="fuse_linears")
def quantize_fp8(program: Program) -> int:
    """The layers of `program.fp8_weights` compute in FP8, and take in the norm or the activation before them."""
    if not program.fp8_weights:
        return 0
    constant = hoist_constants(program.graph)
    linears = [
        node
        for node in program.calls(aten.linear.default)
        if is_plain(node, constant) and in_fp8(program, argument(node, "weight"))
    ]
    for linear in linears:
        _quantize(linear)
    return len(linears)


def in_fp8(program: Program, weight: Node) -> bool:
    """Whether a weight, as transforms have joined or cut it, is made of FP8 ones alone."""
    if weight.op == "get_attr":
        return weight.target in program.fp8_weights
    return bool(weight.all_input_nodes) and all(in_fp8(program, source) for source in weight.all_input_nodes)


def _quantize(linear: Node) -> None:
    first, x, norms = norms_before(linear)
    activation, gated = "identity", False
    if norms is NO_NORMS:
        x, activation, gated = _activation_before(x)
    quantized = call(first, quantize_weight, argument(linear, "weight"))
    weights = [call(first, operator.getitem, quantized, index) for index in range(2)]
    fused = call(first, fp8_linear, x, *weights, argument(linear, "bias"), activation, gated, *norms)
    replace(linear, call(first, operator.getitem, fused, 0))
    replace_totals(first, fused)


def _activation_before(x: Node) -> tuple[Any, str, bool]:
    """Its input, its name, and whether it is gated."""
    if only_user(x) and is_call(x, gated_activation):
        return x.args[0], argument(x, "activation"), True
    if only_user(x) and (name := activation_name(x)):
        return x.args[0], name, False
    return x, "identity", False
