"""What a transform did to a graph. A node keeps its name for life, and no name is used twice."""

from collections.abc import Callable

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from autodeploy.transforms.graph import constants, value


def operations(graph: Graph) -> list[Node]:
    """The nodes that run in every step."""
    constant = constants(graph)
    return [node for node in graph.nodes if node.op == "call_function" and node not in constant]


class Changes:
    def __init__(self, before: Graph, after: Graph) -> None:
        self._old = {node.name: node for node in before.nodes}
        varying = {*operations(after), after.output_node()}
        self._replaced = {
            node: [self._old[name] for name in node.meta.get("replaces", ()) if name in self._old] for node in varying
        }
        successors = {old: new.name for new, olds in self._replaced.items() for old in olds}
        self.rewritten: set[Node] = set()  # of `after`: new, or with other arguments than their old ones' successors
        for node in after.nodes:
            old = self._old.get(node.name)
            same = old and _spelling(old, lambda x: successors.get(x, x.name)) == _spelling(node, lambda x: x.name)
            # A weight or a tuple is not compared itself, but through the nodes that read it.
            hidden = [x for x in node.all_input_nodes if x not in varying or not isinstance(value(x), Tensor)]
            if not same or self._replaced.get(node) or not self.rewritten.isdisjoint(hidden):
                self.rewritten.add(node)

    def twins(self, node: Node) -> list[Node]:
        """The nodes of the graph before whose value `node` stands for."""
        return [*filter(None, [self._old.get(node.name)]), *self._replaced.get(node, ())]


def _spelling(node: Node, name: Callable[[Node], str]) -> str:
    return repr((node.op, node.target, map_arg((node.args, node.kwargs), name)))
