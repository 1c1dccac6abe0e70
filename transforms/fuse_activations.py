import math

import torch
from torch.fx import Node

from autodeploy.custom_ops.linear.activation import gated_activation
from autodeploy.transforms.graph import argument, call, is_call, replace, value
from autodeploy.transforms.patterns import Call, Capture, Slice, add, alike, match, mul, only_user, part
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten

X = Capture("x")
# x + 0.044715 * x.pow(3)
CUBIC = add(X, mul(Call(aten.pow.Tensor_Scalar, X, 3), 0.044715))
# 0.5 * x * (1 + tanh(sqrt(2 / pi) * cubic))
GELU_TANH = mul(mul(X, 0.5), add(Call(aten.tanh.default, mul(CUBIC, math.sqrt(2 / math.pi))), 1))


@transform(before="fuse_linears")
def fuse_activations(program: Program) -> int:
    """A GELU that is written out becomes one op, and so does activation(gate) * up on the halves of one tensor."""
    count = 0
    for node in program.calls(aten.mul.Tensor):
        if found := match(GELU_TANH, node):
            replace(node, call(node, aten.gelu.default, found["x"], approximate="tanh"))
            count += 1
        elif alike(node, *node.args):
            a = node.all_input_nodes[0]
            b = node.all_input_nodes[-1]
            count += _fuse_gate(node, a, b) or _fuse_gate(node, b, a)
    return count


def activation_name(node: Node | None) -> str | None:
    """Its name among the ACTIVATIONS that kernels know."""
    if node and is_call(node, aten.gelu.default):
        return "gelu_tanh" if argument(node, "approximate") == "tanh" else "gelu"
    return "silu" if is_call(node, aten.silu.default) else None


def _fuse_gate(product: Node, activated: Node, up: Node) -> bool:
    name = activation_name(activated)
    if not name or not only_user(activated) or not value(product).ndim:
        return False
    both, start, width = part(activated.all_input_nodes[0])
    if start or part(up) != Slice(both, width, 2 * width) or value(both).shape[-1] != 2 * width:
        return False
    replace(product, call(product, gated_activation, both, name))
    return True
