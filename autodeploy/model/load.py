"""Give a graph its weights.

The graph is its own load plan. Whatever depends on weights alone, such as the concatenation that merges three
projections, is computed here, once, and its sources are let go at once. So no transform costs a second copy.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.custom_ops.host_table import empty_on_host, host_table, slabs
from autodeploy.custom_ops.take import Take, take
from autodeploy.transforms.graph import argument, constants, value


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


def resident_values(
    graph: Graph, read: Callable[..., Tensor], tidy: bool = True, loaded: Mapping[str, Any] | None = None
) -> Iterator[tuple[Node, Any]]:
    """Each resident constant in turn. Without `tidy` it is faster, for values that are not kept.

    A table on the host is too large to hold twice. So if it is in `loaded`, by its node's name, it is written in place.
    """
    constant = constants(graph)
    kept = resident(graph)
    cuts = [node for node in constant if node.target in (take, host_table)]
    parts = {node for node in cuts if node.all_input_nodes[0].op == "get_attr"}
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
            elif node in parts and node.target is host_table:
                values[node] = _read_host_table(node, read, (loaded or {}).get(node.name))
            elif node in parts:
                values[node] = read(str(node.all_input_nodes[0].target), Take(*node.args[1:]))  # type: ignore[arg-type]
            else:
                args, kwargs = map_arg((node.args, node.kwargs), sources.__getitem__)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        readers[node] -= 1
        return values[node] if readers[node] else values.pop(node)

    for node in kept:
        yield node, compute(node, read)


def host_table_slabs(node: Node, read: Callable[..., Tensor]) -> Iterator[Tensor]:
    """The rows of a table that stays on the host, as many at a time as the device has room for."""
    name = str(argument(node, "weight").target)
    for part in slabs(argument(node, "bounds"), value(node)[0].nbytes):
        yield read(name, part)


def _read_host_table(node: Node, read: Callable[..., Tensor], table: Tensor | None) -> Tensor:
    filled = 0
    for slab in host_table_slabs(node, read):
        if table is None:
            table = empty_on_host(value(node).shape, slab.dtype, slab.device)
        table[filled : filled + len(slab)] = slab
        filled += len(slab)
    assert table is not None
    return table


@torch.no_grad()
def load(graph: Graph, read: Callable[..., Tensor]) -> GraphModule:
    """A runnable copy of `graph`. `read` gives a weight by its name, or with a Take that part of it."""
    constant = constants(graph)
    weights = torch.nn.Module()
    loaded = Graph()
    copies: dict[Node, Node] = {}
    for node, computed in resident_values(graph, read):
        setattr(weights, f"w_{node.name}", computed)
        copies[node] = loaded.get_attr(f"w_{node.name}")
        copies[node].meta = dict(node.meta)
    for node in graph.nodes:
        if node not in constant:
            copies[node] = loaded.node_copy(node, copies.__getitem__)
    return GraphModule(weights, loaded)
