"""Run the graph after a transform beside the graph before it.

Only rewritten nodes run twice. One that agrees with its twin hands on the twin's value, so rounding never adds up from
layer to layer. One that differs hands on its own, since a later rewritten node may make up for it.
"""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from autodeploy.compiler.verify.changes import Changes
from autodeploy.compiler.verify.interpreter import Interpreter, Read
from autodeploy.compiler.verify.rounding import compare, jittered
from autodeploy.compiler.verify.sample import Sample
from autodeploy.transforms.graph import token_axis, value
from autodeploy.transforms.program import Program

_RECENT_WEIGHTS = 4  # both graphs read the same ones in turn


class Comparison(NamedTuple):
    node: Node
    error: float
    bound: float
    crash: Exception | None = None


class _Own(NamedTuple):
    """A value that the graph before does not have."""

    value: Any
    noisy: Any
    cause: Comparison | None  # the first node on its way that differed


class _Reference:
    """The graph before, run as far as it is asked for. `wanted` says until which piece a node may be asked for."""

    def __init__(self, interpreter: Interpreter, read: Read, wanted: dict[Node, int]) -> None:
        self._interpreter = interpreter
        self._read = read
        self._wanted = wanted
        self._pieces = iter(interpreter.pieces)
        self._done = set[Node]()
        self._values: dict[Node, Any] = {}

    def value(self, node: Node, now: int) -> Any:
        while node not in self._done:
            self._values = {
                held: result
                for held, result in self._values.items()
                if self._wanted.get(held, -1) >= now or not self._done.issuperset(held.users)
            }
            piece = next(self._pieces)
            sources = {source: self._values[source] for source in self._interpreter.sources(piece)}
            self._values |= self._interpreter.run(piece, sources, self._read)
            self._done.update(piece)
        return self._values[node]


class Lockstep:
    def __init__(self, before: Program, after: Program, changes: Changes, sample: Sample) -> None:
        self._before = Interpreter(before, sample)
        self._after = Interpreter(after, sample)
        self._dtype = after.dtype
        self._device = after.device
        computed = {node for piece in self._before.pieces for node in piece}
        self._twins = {
            node: [twin for twin in changes.twins(node) if twin in computed]
            for piece in self._after.pieces
            for node in piece
        }
        # A cache carries a change from the node that writes it to those that read it.
        known = {repr((piece, self._before.caches(piece))) for piece in self._before.pieces}
        self.rewritten = {
            node
            for piece in self._after.pieces
            if not changes.rewritten.isdisjoint(piece) or repr((piece, self._after.caches(piece))) not in known
            for node in piece
        }
        output = after.graph.output_node()
        self._checked = {
            node for node in self.rewritten if self._twins[node] and (node is output or isinstance(value(node), Tensor))
        }
        self._final = {output}  # nodes that reach the result past every later check
        for node in reversed(self._twins):
            if any(user in self._final and user not in self._checked for user in node.users):
                self._final.add(node)

    def comparisons(self, read: Read) -> Iterator[Comparison]:
        """Those that agree, in order. If a difference reaches the result, the last is the node where it began."""
        read = lru_cache(_RECENT_WEIGHTS)(read)
        pieces = self._after.pieces
        last_use = {node: now for now, piece in enumerate(pieces) for node in (*piece, *self._after.sources(piece))}
        wanted = {
            twin: last_use[node] for node in sorted(last_use, key=last_use.__getitem__) for twin in self._twins[node]
        }
        reference = _Reference(self._before, read, wanted)
        generator = torch.Generator(self._device).manual_seed(0)
        own: dict[Node, _Own] = {}
        for now, piece in enumerate(pieces):
            own = {node: held for node, held in own.items() if last_use[node] >= now}
            sources = self._after.sources(piece)
            if piece[0] not in self.rewritten and own.keys().isdisjoint(sources):
                continue
            shared = {x: reference.value(self._twins[x][0], now) for x in sources if x not in own}
            given = {x: own.get(x) or _Own(shared[x], shared[x], None) for x in sources}
            cause = next((held.cause for held in given.values() if held.cause), None)
            jitter = partial(jittered, generator=generator, fp8=self._after.reads_fp8(piece))
            try:
                values = self._after.run(piece, {x: held.value for x, held in given.items()}, read)
                noisy = self._after.run(piece, {x: jitter(held.noisy) for x, held in given.items()}, read)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                yield cause or Comparison(piece[-1], torch.inf, 0.0, error)
                return
            for node in piece:
                if node in self._checked:
                    expected = [reference.value(twin, now) for twin in self._twins[node]]
                    found = self._compare(node, values[node], noisy[node], expected)
                    if not (differing := [each for each in found if each.error > each.bound]):
                        yield from found
                        continue
                    cause = cause or differing[0]
                    if node in self._final:
                        yield cause
                        return
                own[node] = _Own(values[node], noisy[node], cause)

    def _compare(self, node: Node, actual: Tensor, noisy: Tensor, references: list[Tensor]) -> list[Comparison]:
        axis = token_axis(node.all_input_nodes[0] if node.op == "output" else node)
        usable = [expected for expected in references if not expected.isnan().any()]  # float16 may have overflowed
        return [Comparison(node, *compare(actual, noisy, expected, axis, self._dtype)) for expected in usable]
