"""Helpers for reading and editing a traced graph.

Every node carries an example of its result: a meta tensor whose token axis has the size TOKENS.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

__all__ = ["TOKENS", "argument", "call", "constants", "is_call", "replace", "reshape", "token_axis", "value"]

aten = torch.ops.aten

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


def is_call(node: object, *targets: Callable[..., Any]) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def call(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Insert `target(*args, **kwargs)` ahead of the node `before`, and work out its example value."""
    graph: Graph = before.graph
    with graph.inserting_before(before):
        node = graph.call_function(target, args, kwargs)
    on_meta = {**kwargs, "device": "meta"} if "device" in kwargs else kwargs
    node.meta["val"] = target(*map_arg(args, value), **map_arg(on_meta, value))
    node.meta["source"] = before.meta.get("source")
    return node


def reshape(before: Node, node: Node, shape: tuple[int, ...] | list[int]) -> Node:
    """`node` in the shape of an example value, for any number of tokens."""
    if tuple(shape) == value(node).shape:
        return node
    return call(before, aten.reshape.default, node, [-1 if size and size % TOKENS == 0 else size for size in shape])


def replace(old: Node, new: Node) -> None:
    """Give `old`'s users `new` instead, unless they are `new` itself. The pipeline removes what falls dead."""
    was = value(old)
    now = value(new)
    if isinstance(was, torch.Tensor) and (was.shape, was.dtype) != (now.shape, now.dtype):
        raise ValueError(f"{new} is {now.dtype} {list(now.shape)}, but {old} was {was.dtype} {list(was.shape)}")
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
    new.meta["replaces"] = [*new.meta.get("replaces", ()), *old.meta.get("replaces", ()), old.name]  # for `verify`
