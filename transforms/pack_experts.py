import operator

from torch.fx import Node

from autodeploy.custom_ops.experts.experts import expert_linear
from autodeploy.custom_ops.experts.fused_experts import fused_experts
from autodeploy.custom_ops.experts.packed_experts import packed_expert_linear, packed_experts
from autodeploy.custom_ops.quantized.slabs import arrange
from autodeploy.transforms.graph import argument, call, replace, value
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.quantized import Packed, kept_packed


@transform(after=("fuse_experts", "quantize_fp8"))
def pack_experts(program: Program) -> int:
    """Quantised experts keep their stored codes and scales, which their kernels widen in registers."""
    count = 0
    for layer in program.calls(fused_experts):
        up = kept_packed(program, argument(layer, "up"))
        down = kept_packed(program, argument(layer, "down"))
        if up and down:
            weights = *_arranged(layer, up, argument(layer, "gated")), *_arranged(layer, down)
            replace(layer, call(layer, packed_experts, layer.args[0], *weights, *layer.args[3:], **layer.kwargs))
            count += 1
    for linear in program.calls(expert_linear):
        if weight := kept_packed(program, argument(linear, "weight")):
            x, bias, choices = (argument(linear, name) for name in ("x", "bias", "choices"))
            outputs = value(linear).shape[1]
            replace(linear, call(linear, packed_expert_linear, x, *_arranged(linear, weight), outputs, bias, choices))
            count += 1
    return count


def _arranged(before: Node, weight: Packed, gated: bool = False) -> tuple[Node, Node, str]:
    """Its slabs, row scales and scheme. They are constants, so the packed matrix is let go as soon as it is loaded."""
    scheme = str(weight.scheme)
    both = call(before, arrange, weight.node, scheme, gated)
    return call(before, operator.getitem, both, 0), call(before, operator.getitem, both, 1), scheme
