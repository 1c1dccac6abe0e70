import torch
from torch.fx import Node

from autodeploy.custom_ops import packed_linear as ops
from autodeploy.transforms.graph import argument, call, constants, replace, value
from autodeploy.transforms.patterns import only_user
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.quantize_fp8 import in_fp8

aten = torch.ops.aten

_WORTH_PACKING = 1 << 17  # values of a float32 matrix


@transform(after=("gather_logits", "merge_linears"), before="fuse_linears")
def pack_cpu_weights(program: Program) -> int:
    """In float32 on a CPU, matrices are laid out for their kernel, and a half-precision checkpoint's stay 16 bits."""
    if program.device.type != "cpu" or program.dtype != torch.float32 or not ops.available():
        return 0
    constant, narrow = constants(program.graph), program.stored_dtype in (torch.bfloat16, torch.float16)

    def gains(weight: Node) -> bool:
        if weight not in constant or value(weight).ndim != 2 or in_fp8(program, weight):
            return False
        # A tied weight is held twice, which only halving it pays for.
        return narrow or (only_user(weight) is not None and value(weight).numel() >= _WORTH_PACKING)

    linears = [n for n in program.calls(aten.linear.default) if n not in constant and gains(argument(n, "weight"))]
    for node in linears:
        packed = call(node, ops.pack_weight, argument(node, "weight"), narrow)
        replace(node, call(node, ops.packed_linear, node.args[0], packed, argument(node, "bias")))
    return len(linears)
