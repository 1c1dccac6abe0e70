"""Run a graph piece by piece, reading each weight when it is needed.

Every value covers the whole sample. Only the nodes from a cache's first use to its last go step by step, with that
cache alone allocated. So a graph may have some of its caches and still mix whole sequences elsewhere.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.compiler.verify.changes import operations
from autodeploy.compiler.verify.sample import Sample, Served
from autodeploy.core.cache_spec import SizedPool, StateSpec
from autodeploy.core.providers import Limits
from autodeploy.core.step import Step
from autodeploy.custom_ops.attention.plan_attention import plan_attention
from autodeploy.custom_ops.linear.fp8 import FP8
from autodeploy.runtime.inputs import GraphInputs
from autodeploy.runtime.kv_memory import KvMemory
from autodeploy.transforms.graph import TOKENS, constants, value
from autodeploy.transforms.program import Program

Piece = list[Node]
Read = Callable[[str], Tensor]

_STALE = torch.finfo(FP8).max  # what a cache holds where nothing was written: large, yet finite in every dtype


class Interpreter:
    def __init__(self, program: Program, sample: Sample) -> None:
        self._program = program
        self._sample = sample
        self._constant = constants(program.graph)
        self._providers = GraphInputs(program, Limits(program.device, sample.size, sample.tokens))
        self.pieces = _pieces(program)

    def sources(self, piece: Piece) -> list[Node]:
        """The results of earlier pieces that this one reads."""
        return [node for node in _outside(piece) if node.op == "call_function" and node not in self._constant]

    def caches(self, piece: Piece) -> dict[str, Any]:
        """The spec of each cache that the piece uses."""
        names = [str(node.target) for node in _outside(piece) if node.op == "placeholder"]
        return {name: self._program.caches[name] for name in names if name in self._program.caches}

    def reads_fp8(self, piece: Piece) -> bool:
        """Whether one of its weights or caches is FP8."""
        return any(getattr(value(node), "dtype", None) == FP8 for node in _outside(piece))

    def run(self, piece: Piece, sources: dict[Node, Any], read: Read) -> dict[Node, Any]:
        weights = {node: _compute_constant(node, read) for node in _outside(piece) if node in self._constant}
        if self.caches(piece):
            return self._run_in_steps(piece, sources, weights)
        return _run(piece, sources | weights, self._provide(self._sample.step, self._sample.inputs))

    def _provide(self, step: Step, batch: dict[str, Any]) -> dict[str, Any]:
        self._providers.prepare(step)
        return self._providers.inputs(batch)

    @cached_property
    def _service(self) -> tuple[list[SizedPool], list[Served]]:
        return self._sample.serve(self._program)

    def _run_in_steps(self, piece: Piece, sources: dict[Node, Any], weights: dict[Node, Any]) -> dict[Node, Any]:
        (pools, steps) = self._service
        caches = self.caches(piece)
        tables = list(self._program.tables.items())
        read = {node.target for node in _outside(piece)}
        used = [pool for pool, (table, names) in enumerate(tables) if not read.isdisjoint([table, *names])]
        own = {tables[pool][0]: [name for name in tables[pool][1] if name in caches] for pool in used}
        kv = KvMemory(replace(self._program, tables=own), [pools[pool] for pool in used], self._sample.size)
        for name in caches:
            kv.tensors[name].fill_(_STALE)

        results: dict[Node, Any] = {}
        for step, rows, inputs in steps:
            kv.assign([each._replace(pool=used.index(each.pool)) for each in step.new_blocks if each.pool in used])
            given = {node: self._take(rows, value(node), whole) for node, whole in sources.items()}
            # An earlier piece's plan was for its last step alone. Without one, attention makes its own.
            given |= {node: None for node in sources if node.target is plan_attention}
            for node, part in _run(piece, given | weights, self._provide(step, inputs) | kv.tensors).items():
                results[node] = self._put(rows, value(node), part, results.get(node))
        return results

    def _take(self, rows: Tensor, example: Any, whole: Any) -> Any:
        if isinstance(example, list | tuple):
            return list(map(partial(self._take, rows), example, whole))
        if (axis := _token_axis(example)) is None:
            return whole
        return whole.unflatten(axis, (self._sample.tokens, -1)).index_select(axis, rows).flatten(axis, axis + 1)

    def _put(self, rows: Tensor, example: Any, part: Any, whole: Any) -> Any:
        if isinstance(example, list | tuple):
            return list(map(partial(self._put, rows), example, part, whole or [None] * len(part)))
        if (axis := _token_axis(example)) is None:
            return part
        if whole is None:
            whole = part.new_zeros(
                *part.shape[:axis], example.shape[axis] // TOKENS * self._sample.tokens, *part.shape[axis + 1 :]
            )
        whole.unflatten(axis, (self._sample.tokens, -1)).index_copy_(axis, rows, part.unflatten(axis, (len(rows), -1)))
        return whole


def _token_axis(example: Any) -> int | None:
    return next((axis for axis, size in enumerate(getattr(example, "shape", ())) if size and not size % TOKENS), None)


def _pieces(program: Program) -> list[Piece]:
    """Single nodes, and the runs of nodes that use a cache. Ops have a part each of a state, so it joins none."""
    nodes = [*operations(program.graph), program.graph.output_node()]
    place = {node: index for index, node in enumerate(nodes)}
    reach = dict(place)
    for name, spec in program.caches.items():
        if not isinstance(spec, StateSpec) and (users := program.input(name).users):
            first = min(users, key=place.__getitem__)
            reach[first] = max(reach[first], *(place[user] for user in users))
    pieces: list[Piece] = []
    end = -1
    for node in nodes:
        if place[node] > end:
            pieces.append([])
        pieces[-1].append(node)
        end = max(end, reach[node])
    return pieces


def _outside(piece: Piece) -> list[Node]:
    return list(dict.fromkeys(source for node in piece for source in node.all_input_nodes if source not in piece))


def _run(piece: Piece, given: dict[Node, Any], inputs: dict[str, Any]) -> dict[Node, Any]:
    values = given | {node: inputs[str(node.target)] for node in _outside(piece) if node.op == "placeholder"}
    for node in piece:
        values[node] = _call(node, values.__getitem__)
    return {node: values[node] for node in piece}


def _compute_constant(node: Node, read: Read) -> Any:
    return read(str(node.target)) if node.op == "get_attr" else _call(node, partial(_compute_constant, read=read))


def _call(node: Node, value_of: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    return args[0] if node.op == "output" else node.target(*args, **kwargs)  # type: ignore[operator]
