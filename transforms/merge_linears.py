import operator
from collections import defaultdict
from collections.abc import Callable
from functools import cache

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
    groups = _without_shared_weights(list(by_input.values()))
    joined = cache(_joined)  # a model that loops over its layers reads the same weights in each turn
    for linears in groups:
        _merge(linears, joined)
    return len(groups)


def _without_shared_weights(groups: list[list[Node]]) -> list[list[Node]]:
    """Keeps the layers whose weights are only ever read beside the same others. Any other would be held twice."""
    company = {linear: [argument(each, "weight") for each in linears] for linears in groups for linear in linears}

    def keeps_company(linear: Node) -> bool:
        return all(company.get(user) == company[linear] for user in argument(linear, "weight").users)

    kept = [list(filter(keeps_company, linears)) for linears in groups]
    return [linears for linears in kept if len(linears) > 1]


def _can_merge(linear: Node, constant: set[Node]) -> bool:
    weight = argument(linear, "weight")
    bias = argument(linear, "bias")
    if linear in constant or weight not in constant or value(weight).ndim != 2:
        return False
    outputs = len(value(weight))
    plain_bias = bias is None or (bias in constant and value(bias).shape == (outputs,))
    # An odd size would leave the other results unaligned.
    return plain_bias and outputs % VECTOR == 0


def _joined(weights: tuple[Node, ...], biases: tuple[Node | None, ...]) -> tuple[Node, Node | None]:
    """One weight and one bias for all the layers. Zeros stand in for a bias that only some have."""
    given = [bias for bias in biases if bias]
    before = max(*weights, *given).next
    weight = call(before, aten.cat.default, list(weights))
    if not given:
        return weight, None
    filled = [
        bias or call(before, aten.new_zeros.default, given[0], [len(value(own))])
        for own, bias in zip(weights, biases, strict=True)
    ]
    return weight, call(before, aten.cat.default, filled)


def _merge(linears: list[Node], joined: Callable[..., tuple[Node, Node | None]]) -> None:
    first = linears[0]
    linears = sorted(linears, key=_is_gate, reverse=True)  # as gated_activation expects
    weights = tuple(argument(linear, "weight") for linear in linears)
    biases = tuple(argument(linear, "bias") for linear in linears)
    sizes = [len(value(weight)) for weight in weights]
    merged = call(first, aten.linear.default, first.args[0], *joined(weights, biases))
    parts = call(first, aten.split_with_sizes.default, merged, sizes, -1)
    for index, linear in enumerate(linears):
        replace(linear, call(linear, operator.getitem, parts, index))


def _is_gate(linear: Node) -> bool:
    return is_call(only_user(linear), aten.silu.default, aten.gelu.default)
