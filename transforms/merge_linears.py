import operator
from collections import defaultdict

import torch
from torch.fx import Node

from autodeploy.custom_ops.launch.vectors import VECTOR
from autodeploy.transforms.graph import argument, call, is_call, replace, value
from autodeploy.transforms.patterns import hoist_constants, only_user
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.quantized import storage_of

aten = torch.ops.aten


@transform(after="gather_logits", before=("fuse_activations", "fuse_linears"))
def merge_linears(program: Program) -> int:
    """Linear layers that read one input, such as Q, K and V, become one matmul. Gives the number of groups."""
    constant = hoist_constants(program.graph)
    by_input = defaultdict(list)
    for node in program.calls(aten.linear.default):
        if _can_merge(node, constant):
            by_input[node.args[0], storage_of(program, argument(node, "weight"))].append(node)
    groups = [linears for linears in by_input.values() if len(linears) > 1]
    for linears in groups:
        _merge(linears)
    return len(groups)


def _can_merge(linear: Node, constant: set[Node]) -> bool:
    weight, bias = argument(linear, "weight"), argument(linear, "bias")
    if linear in constant or weight not in constant or value(weight).ndim != 2:
        return False
    outputs = len(value(weight))
    plain_bias = bias is None or (bias in constant and value(bias).shape == (outputs,))
    # A shared weight would be held twice, and an odd size would leave the other results unaligned.
    return plain_bias and only_user(weight) is linear and outputs % VECTOR == 0


def _merge(linears: list[Node]) -> None:
    first = linears[0]
    linears = sorted(linears, key=_is_gate, reverse=True)  # as gated_activation expects
    weights, biases = ([argument(linear, name) for linear in linears] for name in ("weight", "bias"))
    sizes = [len(value(weight)) for weight in weights]
    bias = None
    if given := next(filter(None, biases), None):
        biases = [b or call(first, aten.new_zeros.default, given, [n]) for b, n in zip(biases, sizes, strict=True)]
        bias = call(first, aten.cat.default, biases)
    merged = call(first, aten.linear.default, first.args[0], call(first, aten.cat.default, weights), bias)
    parts = call(first, aten.split_with_sizes.default, merged, sizes, -1)
    for index, linear in enumerate(linears):
        replace(linear, call(linear, operator.getitem, parts, index))


def _is_gate(linear: Node) -> bool:
    return is_call(only_user(linear), aten.silu.default, aten.gelu.default)
