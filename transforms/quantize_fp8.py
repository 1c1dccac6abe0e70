import operator
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.attention.attention import attention
from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.custom_ops.attention.latent_attention import latent_attention
from autodeploy.custom_ops.experts.experts import expert_linear
from autodeploy.custom_ops.experts.fp8_experts import fp8_expert_linear, fp8_experts
from autodeploy.custom_ops.experts.fused_experts import fused_experts
from autodeploy.custom_ops.linear.activation import gated_activation
from autodeploy.custom_ops.linear.fp8 import quantize_weight, stored_fp8, takes
from autodeploy.custom_ops.linear.fp8_linear import fp8_linear
from autodeploy.custom_ops.linear.fp8_mlp import fp8_mlp
from autodeploy.custom_ops.linear.fused_linear import NO_NORMS
from autodeploy.custom_ops.quantized.scheme import dequantize
from autodeploy.transforms.fuse_activations import activation_name
from autodeploy.transforms.fuse_linears import activation_after, is_plain, norms_before, replace_totals
from autodeploy.transforms.graph import argument, call, is_call, replace
from autodeploy.transforms.patterns import hoist_constants, only_user
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.quantized import as_packed, stored_names

aten = torch.ops.aten
_ATTENTION = attention, cached_attention, latent_attention
_EXPERT_OPS: dict[Any, Any] = {expert_linear: fp8_expert_linear, fused_experts: fp8_experts}


@transform(after=("gather_logits", "merge_linears", "fuse_experts"), before="fuse_linears")
def quantize_fp8(program: Program) -> int:
    """The layers of `program.fp8_weights` compute in FP8, and take in the norm or the activation before them."""
    if not program.fp8_weights:
        return 0
    constant = hoist_constants(program.graph)
    linears = [node for node in program.calls(aten.linear.default) if is_plain(node, constant)]
    layers = [
        node
        for node in (*linears, *program.calls(*_EXPERT_OPS))
        if all(matrix in constant and in_fp8(program, matrix) for matrix in _matrices(node))
    ]
    left = layers.copy()
    while left:
        layer = left.pop(0)
        if layer.target in _EXPERT_OPS:
            _quantize_experts(layer)
        else:
            _quantize_linear(layer, left)
    return len(layers)


def in_fp8(program: Program, weight: Node) -> bool:
    """Whether a constant weight, as transforms have joined or cut it, is made of FP8 ones alone."""
    names = stored_names(weight)
    if not names or not names <= program.fp8_weights:
        return False
    if packed := as_packed(weight):
        return takes(packed.scheme, program.gpu)
    return not _was_packed(weight)  # To quantise it now would round it a second time.


def _was_packed(constant: Node) -> bool:
    return is_call(constant, dequantize) or any(map(_was_packed, constant.all_input_nodes))


def _matrices(layer: Node) -> list[Node]:
    return [argument(layer, name) for name in (("up", "down") if layer.target is fused_experts else ("weight",))]


def _stored(before: Node, weight: Any) -> list[Node]:
    """Its codes and scales. They are constants, so the weight itself is let go as soon as it is loaded."""
    packed = as_packed(weight)
    both = (
        call(before, stored_fp8, packed.node, str(packed.scheme)) if packed else call(before, quantize_weight, weight)
    )
    return [call(before, operator.getitem, both, index) for index in range(2)]


def _quantize_experts(layer: Node) -> None:
    matrices = _matrices(layer)
    stored = [part for matrix in matrices for part in _stored(layer, matrix)]
    rest = layer.args[1 + len(matrices) :]
    replace(layer, call(layer, _EXPERT_OPS[layer.target], layer.args[0], *stored, *rest, **layer.kwargs))


def _quantize_linear(linear: Node, left: list[Node]) -> None:
    """If only an activation lies between it and a linear layer that is `left` to do, it takes that one too."""
    first, x, norms = norms_before(linear)
    activation = "identity"
    gated = False
    if norms is NO_NORMS:
        x, activation, gated = _activation_before(x)
    op = fp8_linear
    layers = [linear]
    inner, name, is_gated = activation_after(linear)
    down = only_user(inner) if inner is not linear and (activation, gated) == ("identity", False) else None
    if down and down in left and is_call(down, aten.linear.default):
        op = fp8_mlp
        layers = [linear, down]
        activation = name
        gated = is_gated
        left.remove(down)
    weights = [part for one in layers for part in (*_stored(first, argument(one, "weight")), argument(one, "bias"))]
    hints = {"before_attention": True} if op is fp8_linear and _feeds_attention(linear) else {}
    fused = call(first, op, x, *weights, activation, gated, *norms, **hints)
    replace(layers[-1], call(first, operator.getitem, fused, 0))
    replace_totals(first, fused)


def _feeds_attention(linear: Node) -> bool:
    """Whether attention comes next, with no other linear layer in between."""
    node = linear.next
    while node.op != "output" and not is_call(node, aten.linear.default, *_ATTENTION):
        node = node.next
    return is_call(node, *_ATTENTION)


def _activation_before(x: Node) -> tuple[Any, str, bool]:
    """Its input, its name, and whether it is gated."""
    if only_user(x) and is_call(x, gated_activation):
        return x.args[0], argument(x, "activation"), True
    if only_user(x) and (name := activation_name(x)):
        return x.args[0], name, False
    return x, "identity", False
