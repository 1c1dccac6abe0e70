"""Describe a graph's nodes for a reader."""

import torch
from torch.fx import Node

from autodeploy.transforms.graph import TOKENS, value

aten = torch.ops.aten


def op_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "autodeploy"


def is_free(node: Node) -> bool:
    """Whether the node launches no kernel: a view, a pick from a tuple, or arithmetic on sizes."""
    if node.target in (aten.to.dtype, aten.contiguous.default):  # their schemas allow a view
        return False
    return getattr(node.target, "is_view", False) or op_name(node) == "getitem" or isinstance(value(node), int)


def shape(node: Node) -> str:
    """Such as T x 9 x 64, where T counts tokens."""
    example = value(node)
    example = example[0] if isinstance(example, list | tuple) else example
    sizes = [size for size in getattr(example, "shape", ()) if size != 1]
    return " \N{MULTIPLICATION SIGN} ".join(
        "T" if size == TOKENS else f"{size // TOKENS}T" if size and not size % TOKENS else str(size) for size in sizes
    )


def weights(node: Node, constant: set[Node]) -> list[str]:
    """The names of the weights that the node reads, as they are or through other constants."""
    if node.op == "get_attr":
        return [str(node.target)]
    names = (name for source in node.all_input_nodes if source in constant for name in weights(source, constant))
    return list(dict.fromkeys(names))
