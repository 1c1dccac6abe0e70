"""Build a chain step by step, with values that can be written as tensors are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.generated.chain import FUNCTIONS, KINDS, Chain, Kind, Port, Shape, Step
from autodeploy.transforms.graph import TOKENS, token_axis, value


class NotCoveredError(Exception):
    """A generated kernel cannot do this, so the op stays torch's."""


@dataclass(frozen=True)
class Value:
    """A step of the chain that is being built."""

    builder: "Builder"
    number: int
    shape: Shape
    kind: Kind
    node: Node | None = None  # whose result it is, if it is not just a part of an op

    def __add__(self, other: "Operand") -> "Value":
        return self.builder.apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.builder.apply("sub", self, other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.builder.apply("mul", self, other)

    def apply(self, function: str, *others: "Operand") -> "Value":
        return self.builder.apply(function, self, *others)

    def axis(self, dim: int) -> int:
        """`dim` counted from the front, for an op that works along it. So it must not be the node's token axis."""
        if not self.shape or (self.node and dim % len(self.shape) == token_axis(self.node)):
            raise NotCoveredError
        return dim % len(self.shape)

    def convert(self, kind: Kind) -> "Value":
        return self if kind == self.kind else self.builder.step("convert", [self], self.shape, kind)

    def cast(self, dtype: torch.dtype) -> "Value":
        """As if it were stored in `dtype`."""
        converted = self.convert(kind_of(dtype))
        if dtype != self.builder.half_dtype:
            return converted
        return self.builder.step("round", [converted], self.shape, "float")

    def reshape(self, shape: Sequence[int]) -> "Value":
        return self if tuple(shape) == self.shape else self._moved("reshape", shape)

    def with_rank(self, rank: int) -> "Value":
        return self.reshape((1,) * (rank - len(self.shape)) + self.shape)

    def expand(self, shape: Sequence[int]) -> "Value":
        return self if tuple(shape) == self.shape else self.with_rank(len(shape))._moved("expand", shape)

    def permute(self, axes: Sequence[int]) -> "Value":
        if list(axes) == sorted(axes):
            return self
        return self._moved("permute", [self.shape[axis] for axis in axes], *axes)

    def take(self, axis: int, places: range) -> "Value":
        shape = (*self.shape[:axis], len(places), *self.shape[axis + 1 :])
        return self._moved("slice", shape, axis, places.start, places.step)

    def reduce(self, op: str, axes: Sequence[int]) -> "Value":
        """Each of `axes` keeps a size of 1."""
        if self.kind != "float":
            raise NotCoveredError
        kept = [axis for axis in range(len(self.shape)) if axis not in axes]
        outer = [self.shape[axis] for axis in kept]
        rows = self.permute([*kept, *sorted(axes)]).reshape([*outer, math.prod(self.shape[axis] for axis in axes)])
        reduced = rows._moved(op, [*outer, 1])
        return reduced.reshape([1 if axis in axes else size for axis, size in enumerate(self.shape)])

    def mean(self, axes: Sequence[int]) -> "Value":
        return self.reduce("sum", axes) * (1 / math.prod(self.shape[axis] for axis in axes))

    def _moved(self, op: str, shape: Sequence[int], *options: int) -> "Value":
        return self.builder.step(op, [self], shape, self.kind, *options)


Operand = Value | float


class Builder:
    def __init__(self, dtype: torch.dtype) -> None:
        """A kernel knows one half-precision dtype: the model's, if that is one."""
        self.half_dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16
        self.steps: list[Step] = []
        self.sources: list[Node] = []  # the node behind each input
        self._inputs: list[Port] = []

    def step(self, op: str, operands: Sequence[Value], shape: Sequence[int], kind: Kind, *options: Any) -> Value:
        self.steps.append(Step(op, tuple(operand.number for operand in operands), options, tuple(shape), kind))
        return Value(self, len(self.steps) - 1, tuple(shape), kind)

    def read(self, node: Node) -> Value:
        port = self.port(node)
        read = self.step("input", [], port.shape, kind_of(port.dtype), self._add_input(node, port))
        return replace(read, node=node)

    def lookup(self, table: Node, rows: int, index: Value) -> Value:
        """`table` is taken as a matrix of `rows`."""
        width = value(table).numel() // rows
        port = self.port(table)._replace(shape=(rows, width))
        return self.step("lookup", [index], (*index.shape, width), kind_of(port.dtype), self._add_input(table, port))

    def scalar(self, number: Operand) -> Value:
        if isinstance(number, Value):
            return number
        if not isinstance(number, int | float):
            raise NotCoveredError
        kind: Kind = "bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "float"
        return self.step("scalar", [], (), kind, number)

    def apply(self, function: str, *operands: Operand) -> Value:
        """One of FUNCTIONS, with torch's broadcasting and promotion."""
        values = [self.scalar(operand) for operand in operands]
        conditions = 1 if function == "where" else 0
        result = FUNCTIONS[function].result
        kind = "float" if result == "float" else _widest(values[conditions:])
        values = values[:conditions] + [each.convert(kind) for each in values[conditions:]]
        rank = max(len(each.shape) for each in values)
        values = [each.with_rank(rank) for each in values]
        shape = [max(sizes) for sizes in zip(*(each.shape for each in values), strict=True)]
        return self.step(function, values, shape, result or kind)

    def cat(self, parts: Sequence[Value], axis: int) -> Value:
        parts = [part.convert(_widest(parts)) for part in parts if part.shape[axis]]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return parts[0] if len(parts) == 1 else self.step("cat", parts, shape, parts[0].kind, axis)

    def port(self, node: Node) -> Port:
        example = value(node)
        stored = self.half_dtype, torch.float32, torch.int32, torch.int64, torch.bool
        if not isinstance(example, torch.Tensor) or example.dtype not in stored or not example.numel():
            raise NotCoveredError
        return Port(str(example.dtype).removeprefix("torch."), token_shape(node), token_axis(node))

    def chain(self, outputs: dict[Node, Value]) -> Chain:
        half_dtype_name = str(self.half_dtype).removeprefix("torch.")
        results = tuple(result.number for result in outputs.values())
        return Chain(half_dtype_name, tuple(self._inputs), tuple(self.steps), tuple(map(self.port, outputs)), results)

    def _add_input(self, node: Node, port: Port) -> int:
        self.sources.append(node)
        self._inputs.append(port)
        return len(self._inputs) - 1


def token_shape(node: Node) -> Shape:
    """The node's shape for one token."""
    return tuple(size // TOKENS if axis == token_axis(node) else size for axis, size in enumerate(value(node).shape))


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype.is_floating_point:
        return "float"
    return "bool" if dtype == torch.bool else "int"


def _widest(values: Sequence[Value]) -> Kind:
    return max((each.kind for each in values), key=list(KINDS).index)
