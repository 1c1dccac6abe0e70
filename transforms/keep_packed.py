import operator

import torch
from torch.fx import Node

from autodeploy.custom_ops.quantized.linear import quantized_linear
from autodeploy.custom_ops.quantized.slabs import arrange
from autodeploy.transforms.fuse_linears import activation_after, is_plain, norms_before, replace_totals
from autodeploy.transforms.graph import argument, call, replace, value
from autodeploy.transforms.patterns import hoist_constants
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.quantized import kept_packed

aten = torch.ops.aten


# activation(linear(norm(x), dequantize(packed), bias))
@transform(after=("gather_logits", "merge_linears", "quantize_fp8"), before="fuse_linears")
def keep_packed(program: Program) -> int:
    """A quantised linear layer keeps its stored codes and scales, which its kernels widen in registers."""
    constant = hoist_constants(program.graph)
    arranged: dict[tuple[Node, bool], list[Node]] = {}  # Layers that share a weight share its slabs too.
    count = 0
    for linear in program.calls(aten.linear.default):
        weight = argument(linear, "weight")
        if not is_plain(linear, constant) or not (packed := kept_packed(program, weight)):
            continue
        first, x, norms = norms_before(linear)
        last, activation, gated = activation_after(linear)
        scheme = str(packed.scheme)
        if (weight, gated) not in arranged:
            both = call(weight, arrange, packed.node, scheme, gated)
            arranged[weight, gated] = [call(weight, operator.getitem, both, index) for index in range(2)]
        layer = *arranged[weight, gated], argument(linear, "bias"), scheme, len(value(weight))
        fused = call(first, quantized_linear, x, *layer, activation, gated, *norms)
        replace(last, call(first, operator.getitem, fused, 0))
        replace_totals(first, fused)
        count += 1
    return count
