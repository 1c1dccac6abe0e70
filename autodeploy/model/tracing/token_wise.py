"""Refuse a graph in which anything but attention looks past its own token.

Packing and caching are only right for such graphs, and a clean export does not show it: dozens of model
types export cleanly and then mix one sequence into the next.
"""

import torch
from torch.fx import Graph, Node

from autodeploy.errors import UnsupportedModelError
from autodeploy.transforms.graph import TOKENS, argument, token_axis, value

aten = torch.ops.aten

# Ops whose `dim` only names an axis, without computing along it.
_REARRANGE = {aten.unsqueeze, aten.squeeze, aten.stack, aten.sym_size, aten.select, aten.unbind}
# Ops that may make a token axis from nothing, because they give every token the same.
_BROADCAST = {aten.expand, aten.expand_as, aten.full, aten.zeros, aten.ones, aten.new_zeros, aten.new_ones}
_SLIDING = {aten.conv1d, aten.conv2d, aten.convolution, aten.avg_pool1d, aten.max_pool1d, aten.tril, aten.triu}


def check_token_wise(graph: Graph) -> None:
    [positions] = graph.find_nodes(op="placeholder", target="positions")
    # Our own ops that take the positions are the ones that know where a sequence starts.
    if not any(getattr(node.target, "namespace", None) == "autodeploy" for node in positions.users):
        raise UnsupportedModelError("it has no attention that goes through transformers' AttentionInterface")
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and (fault := _fault(node, node.target)):
            raise UnsupportedModelError(f"{node.target} {fault}{at(node.meta['source'])}")


def at(source: str | None) -> str:
    return f" (at {source})" if source else ""


def _fault(node: Node, op: torch._ops.OpOverload) -> str | None:
    results = value(node) if isinstance(value(node), list) else [value(node)]
    sizes = [result.numel() for result in results if isinstance(result, torch.Tensor) and result.numel()]
    sources = [source for source in node.all_input_nodes if token_axis(source) is not None]
    if not sources:
        by_length = any(isinstance(value(source), int) for source in node.all_input_nodes)
        uniform = op.overloadpacket in _BROADCAST and all(size % TOKENS == 0 for size in sizes)
        return "counts tokens from the start of the batch" if by_length and sizes and not uniform else None
    if any(size % TOKENS or size % TOKENS**2 == 0 for size in sizes):
        return "mixes tokens outside attention"
    if op.overloadpacket in _SLIDING or (op.overloadpacket not in _REARRANGE and _runs_along_tokens(node, op)):
        return "computes along the sequence outside attention"
    return None


def _runs_along_tokens(node: Node, op: torch._ops.OpOverload) -> bool:
    first = node.all_input_nodes[0]
    names = {declared.name for declared in op._schema.arguments} & {"dim", "dims"}
    if (axis := token_axis(first)) is None or op.overloadpacket == aten.permute:
        return False
    given = [argument(node, name) for name in names]
    dims = [dim for item in given for dim in (item if isinstance(item, list | tuple) else [item]) if dim is not None]
    return any(dim % value(first).ndim == axis for dim in dims)
