"""A loaded graph, cut in two where it picks the rows that get logits."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from autodeploy.custom_ops.cpu_paths import cpu_path
from autodeploy.runtime.tail import Tail, find_tail
from autodeploy.runtime.waiting import WAITS, uncaptured, watched
from autodeploy.transforms.graph import TOKENS, value

log = logging.getLogger("autodeploy")


class Network:
    """The body runs on a step's tokens and the head on its sampled rows, so each has its own buckets."""

    def __init__(
        self,
        module: GraphModule,
        device: torch.device,
        weights: Mapping[str, Tensor] | None = None,
        slow_paths: list[str] | None = None,
    ) -> None:
        """`slow_paths` gains a line for each op of a plugin that turns out to wait for the GPU."""
        self.weights = weights or {}  # These are held as the checkpoint stores them, so other programs can share them.
        # These are the values that the graph reads, by the names of the program's nodes.
        attributes = [str(node.target) for node in module.graph.find_nodes(op="get_attr")]
        self.constants: dict[str, object] = {name.removeprefix("w_"): getattr(module, name) for name in attributes}
        note_waiting = partial(_note_waiting, [] if slow_paths is None else slow_paths)
        nodes = list(module.graph.nodes)
        if device.type == "cpu":
            for node in nodes:
                node.target = cpu_path(node.target)
        for node in nodes:
            if node.meta.get(WAITS):
                node.target = uncaptured(node.target)
            elif device.type == "cuda" and _is_from_a_plugin(node.target):
                node.target = watched(node.target, device, note_waiting)
        [selection] = module.graph.find_nodes(op="placeholder", target="logit_rows")[0].users
        hidden, self._axis, _ = selection.args
        result, *further = module.graph.output_node().all_input_nodes
        head = {selection}
        for node in nodes:
            if node.op != "output" and not head.isdisjoint(node.all_input_nodes):
                head.add(node)
        inputs = [node for node in nodes if node.op == "placeholder" and node.users and node.target != "logit_rows"]
        body = [node for node in nodes if node.op == "call_function" and node not in head]

        self._inputs = [str(node.target) for node in inputs]
        tail = Tail([], [hidden]) if further else find_tail(body, hidden)
        self._body = _extract(module, inputs, body[: len(body) - len(tail.calls)], [*tail.inputs, *further])
        self._tail = _extract(module, tail.inputs, tail.calls, [hidden])
        self._tail_axes = [value(node).shape.index(TOKENS) for node in tail.inputs]
        self._head = _extract(module, [selection], [node for node in nodes if node in head - {selection}], [result])
        self.hidden_row: Tensor = value(hidden).movedim(self._axis, 0)[0]  # an example, on the meta device
        self.vocab_size: int = value(result).shape[-1]

    def body(self, inputs: Mapping[str, Any], rows: Tensor | None = None) -> Tensor:
        """One row for each token, or only these `rows`, which spares the others the end of the last layer."""
        return self.outputs(inputs, rows)[0]

    def outputs(self, inputs: Mapping[str, Any], rows: Tensor | None = None) -> list[Tensor]:
        """The body's rows, and then each output that was added to the program."""
        results = self._body.forward(*[inputs[name] for name in self._inputs])
        count = len(self._tail_axes)
        passed = results[:count]
        if rows is not None:
            passed = [each.index_select(axis, rows) for each, axis in zip(passed, self._tail_axes, strict=True)]
        [hidden] = self._tail.forward(*passed)
        return [hidden.movedim(self._axis, 0), *results[count:]]

    def reads(self, name: str) -> bool:
        return name in self._inputs

    def wrap_users(self, name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """Have the body call `wrap(op)` in place of each op that takes the input `name`."""
        [placeholder] = self._body.graph.find_nodes(op="placeholder", target=name)
        for node in placeholder.users:
            node.target = wrap(node.target)
        self._body.recompile()

    def head(self, rows: Tensor) -> Tensor:
        """Logits, [rows, vocabulary]."""
        return self._head.forward(rows.movedim(0, self._axis))[0]


def _is_from_a_plugin(target: object) -> bool:
    return isinstance(target, OpOverload) and target.namespace not in ("aten", "autodeploy")


def _note_waiting(slow_paths: list[str], op: OpOverload) -> None:
    line = f"{op.name()} waits for the GPU, so it runs outside the CUDA graphs."
    if line not in slow_paths:
        slow_paths.append(line)
        log.warning("Slow path: %s", line)


def _extract(module: GraphModule, inputs: list[Node], calls: list[Node], results: list[Node]) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}

    def copy(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in calls:
        copy(node)
    graph.output([copy(result) for result in results])
    return GraphModule(module, graph)
