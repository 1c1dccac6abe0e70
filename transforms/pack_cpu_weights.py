import torch

from autodeploy.custom_ops.linear import packed_linear as ops
from autodeploy.transforms.graph import argument, call, constants, replace, value
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.quantize_fp8 import in_fp8

aten = torch.ops.aten


@transform(after=("gather_logits", "merge_linears"), before="fuse_linears")
def pack_cpu_weights(program: Program) -> int:
    """A half-precision checkpoint that computes in float32 on a CPU keeps its matrices in 16 bits."""
    widened = program.dtype == torch.float32 and program.stored_dtype in (torch.bfloat16, torch.float16)
    if program.gpu or not widened or not ops.available():
        return 0
    constant = constants(program.graph)
    linears = [
        node
        for node in program.calls(aten.linear.default)
        if node not in constant and argument(node, "weight") in constant and value(argument(node, "weight")).ndim == 2
    ]
    linears = [node for node in linears if not in_fp8(program, argument(node, "weight"))]
    for node in linears:
        packed = call(node, ops.pack_weight, argument(node, "weight"))
        replace(node, call(node, ops.packed_linear, node.args[0], packed, argument(node, "bias")))
    return len(linears)
