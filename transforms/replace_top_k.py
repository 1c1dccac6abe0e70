import torch
from torch.fx import Node

from autodeploy.custom_ops.experts.top_k import fits, top_k
from autodeploy.transforms.graph import argument, call, replace, token_axis, value
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform(after=("sparsify_experts", "fuse_routing"))
def replace_top_k(program: Program) -> int:
    """On a GPU, the top k of a router that was not fused takes our kernel, since torch's is made for long rows."""
    if not program.gpu or program.gpu.capability < 80:
        return 0
    nodes = list(filter(_is_covered, program.calls(torch.ops.aten.topk.default)))
    for node in nodes:
        replace(node, call(node, top_k, node.args[0], argument(node, "k")))
    return len(nodes)


def _is_covered(node: Node) -> bool:
    x = argument(node, "self")
    k = argument(node, "k")
    along_last_axis = argument(node, "dim") in (-1, value(x).ndim - 1) and argument(node, "largest")
    return along_last_axis and token_axis(x) is not None and isinstance(k, int) and fits(value(x), k)
