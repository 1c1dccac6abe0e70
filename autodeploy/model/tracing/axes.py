"""Find and move the token axis of a graph's tensors.

An example value has TOKENS tokens, so a size of TOKENS - 1 stands for one less than the number of tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from autodeploy.transforms.graph import TOKENS, call, is_call, value

aten = torch.ops.aten

NEAR = 2**13  # How far from a multiple of TOKENS a size may be, and still count as depending on the tokens.


def family(node: Node) -> str:
    """The name of the node's aten op, whichever overload it is. It is empty for any other node."""
    target = node.target
    is_aten = isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"
    return target.overloadpacket.__name__ if is_aten else ""  # type: ignore[union-attr]


def graph_input(graph: Graph, name: str) -> Node:
    [node] = graph.find_nodes(op="placeholder", target=name)
    return node


def tensors(node: Node) -> list[Tensor]:
    """The examples of the node's results."""
    results = value(node) if isinstance(value(node), list) else [value(node)]
    return [result for result in results if isinstance(result, Tensor)]


def size_at(size: int, length: int) -> int:
    """What a size in an example value is for `length` tokens."""
    multiple = round(size / TOKENS)
    rest = size - multiple * TOKENS
    return multiple * length + rest if abs(rest) <= NEAR else size


def long_axes(example: Tensor) -> list[int]:
    """The axes that have about one entry for each token."""
    return [axis for axis, size in enumerate(example.shape) if abs(size - TOKENS) <= NEAR]


def is_square(node: Node) -> bool:
    """Whether the node has a value for each pair of tokens."""
    return isinstance(value(node), Tensor) and list(value(node).shape).count(TOKENS) == 2


def ancestors(node: Node) -> set[Node]:
    """The node and all that it is computed from."""
    found = {node}
    waiting = [node]
    while waiting:
        new = set(waiting.pop().all_input_nodes) - found
        found |= new
        waiting += new
    return found


def descendants(*nodes: Node) -> set[Node]:
    """The nodes and all that is computed from their values, as opposed to their sizes."""
    found = set(nodes)
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        new = {user for user in node.users if user not in found and node in value_inputs(user)}
        found |= new
        waiting += new
    return found


def value_inputs(node: Node) -> list[Node]:
    """The node's inputs, without one from which it takes only a shape or a dtype."""
    name = family(node)
    if name == "sym_size" or name.endswith("_like") or name.startswith("new_") or name in ("copy", "fill"):
        return [source for source in node.all_input_nodes if source is not node.args[0] or source in node.args[1:]]
    if name == "expand_as":
        return node.all_input_nodes[:1]
    return node.all_input_nodes


def permute(before: Node, node: Node, order: Sequence[int]) -> Node:
    """`node.permute(order)`, spelt as a transposition where it is one, since the fusions' patterns look for that."""
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if not moved:
        return node
    if len(moved) == 2:
        return call(before, aten.transpose.int, node, *moved)
    return call(before, aten.permute.default, node, list(order))


def permutation(node: Node) -> list[int] | None:
    """The order in which the node takes its input's axes, if that is all that it does."""
    order = list(range(value(node).ndim)) if isinstance(value(node), Tensor) else []
    if is_call(node, aten.permute.default):
        return [order[axis] for axis in node.args[1]]  # type: ignore[union-attr, index]
    if is_call(node, aten.numpy_T.default):
        return order[::-1]
    if is_call(node, aten.transpose.int):
        first, second = node.args[1:]
    elif is_call(node, aten.mT.default, aten.t.default) and len(order) > 1:
        first = -2
        second = -1
    else:
        return None
    order[first], order[second] = order[second], order[first]  # type: ignore[index]
    return order
