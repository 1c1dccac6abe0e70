"""Give a graph its weights.

The graph is its own load plan. Whatever depends on weights alone, such as the concatenation that merges three
projections, is computed here, once, and its sources are let go at once. So no transform costs a second copy.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.custom_ops.take import Take, take
from autodeploy.transforms.graph import constants


def resident(graph: Graph) -> list[Node]:
    """The constants that the rest of the graph reads, which are the ones that stay in memory."""
    constant = constants(graph)
    return [node for node in graph.nodes if node in constant and not constant.issuperset(node.users)]


class SharedReader:
    """Reads weights, and knows by name those that are still in memory, so that several graphs hold one copy."""

    def __init__(self, read: Callable[..., Tensor]) -> None:
        self._read = read
        self.resident = WeakValueDictionary[str, Tensor]()

    def __call__(self, name: str, part: Take | None = None) -> Tensor:
        if part:
            return self._read(name, part)
        if (tensor := self.resident.get(name)) is None:
            tensor = self.resident[name] = self._read(name)
        return tensor


def resident_values(graph: Graph, read: Callable[..., Tensor], tidy: bool = True) -> Iterator[tuple[Node, Any]]:
    """Each resident constant in turn. Without `tidy` it is faster, for values that are not kept."""
    constant = constants(graph)
    kept = resident(graph)
    parts = {node for node in constant if node.target is take and node.all_input_nodes[0].op == "get_attr"}
    readers = Counter(source for node in constant - parts for source in node.all_input_nodes) + Counter(kept)
    values: dict[Node, Any] = {}

    # `read` is an argument, since a closure that refers to itself keeps what it holds until a garbage collection.
    def compute(node: Node, read: Callable[..., Tensor]) -> Any:
        """The node's value, for one of its readers."""
        if node not in values:
            sources = {} if node in parts else {source: compute(source, read) for source in node.all_input_nodes}
            if tidy:
                # Or torch would cut this value out of a larger freed block, whose remainder the cache could never use.
                torch.cuda.empty_cache()
            if node.op == "get_attr":
                values[node] = read(str(node.target))
            elif node in parts:
                values[node] = read(str(node.all_input_nodes[0].target), Take(*node.args[1:]))  # type: ignore[arg-type]
            else:
                args, kwargs = map_arg((node.args, node.kwargs), sources.__getitem__)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        readers[node] -= 1
        return values[node] if readers[node] else values.pop(node)

    for node in kept:
        yield node, compute(node, read)


@torch.no_grad()
def load(graph: Graph, read: Callable[..., Tensor]) -> GraphModule:
    """A runnable copy of `graph`. `read` gives a weight by its name, or with a Take that part of it."""
    constant = constants(graph)
    weights = torch.nn.Module()
    loaded = Graph()
    copies: dict[Node, Node] = {}
    for node, value in resident_values(graph, read):
        setattr(weights, f"w_{node.name}", value)
        copies[node] = loaded.get_attr(f"w_{node.name}")
        copies[node].meta = dict(node.meta)
    for node in graph.nodes:
        if node not in constant:
            copies[node] = loaded.node_copy(node, copies.__getitem__)
    return GraphModule(weights, loaded)
