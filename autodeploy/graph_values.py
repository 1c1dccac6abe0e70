"""What is known of a graph's nodes before any weight is read. The tracer, transforms and loader share this."""

from typing import Any

import torch
from torch.fx import Graph, Node

# The number of tokens in example values: a prime that no model has as a size, so the token axis can be told apart.
TOKENS = 1_000_003


def value(node: Node) -> Any:
    """An example of the node's result: a meta tensor, a list of them, or a number."""
    return node.meta["val"]


def argument(node: Node, name: str) -> Any:
    """An op's argument by its name in the schema, whether it was given by position, by keyword or not at all."""
    for index, declared in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        if declared.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, declared.default_value)
    raise KeyError(f"{node.target} has no argument {name!r}")


def token_axis(node: Node) -> int | None:
    example = value(node)
    sizes = example.shape if isinstance(example, torch.Tensor) else ()
    return next((axis for axis, size in enumerate(sizes) if size and size % TOKENS == 0), None)


def constants(graph: Graph) -> set[Node]:
    """The nodes that depend on weights alone. They are computed once, as the weights are loaded."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op in ("get_attr", "call_function") and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found
