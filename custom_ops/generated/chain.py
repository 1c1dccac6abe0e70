"""A chain of small ops as it acts on one token, and its torch reference.

A shape here is a tensor's shape for a single token, so no step can mix tokens. Values are float32, int64 or bool,
whatever dtype they are stored in.
"""

import json
import math
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["bool", "int", "float"]
Shape = tuple[int, ...]

KINDS: dict[Kind, torch.dtype] = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}  # narrowest first


class Function(NamedTuple):
    reference: Callable[..., Tensor]
    cuda: str  # an expression, with a place for each operand
    result: Kind | None = None  # None is the widest kind of its operands. "float" converts its operands too


FUNCTIONS = {
    "add": Function(torch.add, "{} + {}"),
    "sub": Function(torch.sub, "{} - {}"),
    "mul": Function(torch.mul, "{} * {}"),
    "neg": Function(torch.neg, "-{}"),
    "abs": Function(torch.abs, "absolute({})"),
    "maximum": Function(torch.maximum, "maximum({}, {})"),
    "minimum": Function(torch.minimum, "minimum({}, {})"),
    "and": Function(torch.bitwise_and, "{} & {}"),
    "or": Function(torch.bitwise_or, "{} | {}"),
    "xor": Function(torch.bitwise_xor, "{} ^ {}"),
    "remainder": Function(torch.remainder, "floored_remainder({}, {})"),
    "where": Function(torch.where, "{} ? {} : {}"),
    "eq": Function(torch.eq, "{} == {}", "bool"),
    "ne": Function(torch.ne, "{} != {}", "bool"),
    "lt": Function(torch.lt, "{} < {}", "bool"),
    "le": Function(torch.le, "{} <= {}", "bool"),
    "div": Function(torch.div, "{} / {}", "float"),
    "pow": Function(torch.pow, "powf({}, {})", "float"),
    "sqrt": Function(torch.sqrt, "sqrtf({})", "float"),
    "rsqrt": Function(torch.rsqrt, "rsqrtf({})", "float"),
    "exp": Function(torch.exp, "expf({})", "float"),
    "expm1": Function(torch.expm1, "expm1f({})", "float"),
    "log": Function(torch.log, "logf({})", "float"),
    "log1p": Function(torch.log1p, "log1pf({})", "float"),
    "sin": Function(torch.sin, "sinf({})", "float"),
    "cos": Function(torch.cos, "cosf({})", "float"),
    "tanh": Function(torch.tanh, "tanhf({})", "float"),
    "erf": Function(torch.erf, "erff({})", "float"),
    "floor": Function(torch.floor, "floorf({})", "float"),
    "sigmoid": Function(torch.sigmoid, "sigmoid({})", "float"),
}
REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "amax": torch.amax}
VIEWS = "reshape", "expand", "permute", "slice"  # They only change the place of a value.


class Step(NamedTuple):
    """One value of a chain. `op` is one of FUNCTIONS, whose operands broadcast, or one of these:

    input: the chain's input number `options[0]`.
    scalar: the number `options[0]`.
    convert: its operand as another kind.
    round: its operand, rounded to the chain's half-precision dtype.
    reshape, expand: its operand in the step's shape.
    permute: its operand with the axes `options`.
    slice: with `options` of (axis, start, stride). The stride may be negative.
    cat: its operands, joined along the axis `options[0]`.
    sum, amax: along the last axis, which keeps a size of 1.
    gather: torch.gather of its first operand along the axis `options[0]`, with its second as the index.
    lookup: the rows of input number `options[0]`, a matrix of weights, that its operand names.
    """

    op: str
    operands: tuple[int, ...]  # the numbers of earlier steps
    options: tuple[Any, ...]
    shape: Shape
    kind: Kind


class Port(NamedTuple):
    """A tensor that a chain reads or writes."""

    dtype_name: str
    shape: Shape
    token_axis: int | None  # the real size of this axis is its size in `shape` times the tokens. None for a weight

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    @property
    def run(self) -> int:
        """How many of a token's values lie side by side in memory."""
        return math.prod(self.shape[self.token_axis or 0 :])

    def full_shape(self, tokens: int) -> list[int]:
        return [size * tokens if axis == self.token_axis else size for axis, size in enumerate(self.shape)]


class Chain(NamedTuple):
    half_dtype_name: str
    inputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Port, ...]
    results: tuple[int, ...]  # the step that each output stores

    def text(self) -> str:
        """An op's arguments can only be plain values, so a graph holds a chain as this."""
        return json.dumps(self, separators=(",", ":"))

    def count_tokens(self, inputs: list[Tensor]) -> int:
        for port, tensor in zip(self.inputs, inputs, strict=True):
            if port.token_axis is not None:
                return tensor.shape[port.token_axis] // port.shape[port.token_axis]
        raise ValueError("A chain needs an input that has tokens.")

    def reference(self, inputs: list[Tensor]) -> list[Tensor]:
        """Each value has an axis of tokens ahead of its step's shape, whose size is 1 where all tokens are alike."""
        tokens = self.count_tokens(inputs)
        values: list[Tensor] = []
        for step in self.steps:
            operands = [values[number] for number in step.operands]
            values.append(self._compute(step, operands, inputs, tokens).to(KINDS[step.kind]))
        outputs = []
        for port, result in zip(self.outputs, self.results, strict=True):
            runs = values[result].expand(tokens, *port.shape).reshape(tokens, -1, port.run).transpose(0, 1)
            outputs.append(runs.reshape(port.full_shape(tokens)).to(port.dtype, copy=True))
        return outputs

    def _compute(self, step: Step, operands: list[Tensor], inputs: list[Tensor], tokens: int) -> Tensor:
        if step.op in FUNCTIONS:
            return FUNCTIONS[step.op].reference(*operands)
        if step.op in REDUCTIONS:
            return REDUCTIONS[step.op](operands[0], -1, keepdim=True)
        match step.op, step.options:
            case "input", [number] if self.inputs[number].token_axis is None:
                return inputs[number].reshape(1, *step.shape)
            case "input", [number]:
                runs = inputs[number].reshape(-1, tokens, self.inputs[number].run)
                return runs.transpose(0, 1).reshape(tokens, *step.shape)
            case "scalar", [number]:
                return torch.full([1], number, dtype=KINDS[step.kind], device=inputs[0].device)
            case "convert", _:
                return operands[0]
            case "round", _:
                return operands[0].to(getattr(torch, self.half_dtype_name))
            case "reshape", _:
                return operands[0].reshape(-1, *step.shape)
            case "expand", _:
                return operands[0].expand(-1, *step.shape)
            case "permute", axes:
                return operands[0].permute(0, *(axis + 1 for axis in axes))
            case "slice", [axis, start, stride]:
                places = start + stride * torch.arange(step.shape[axis], device=operands[0].device)
                return operands[0].index_select(axis + 1, places)
            case "cat", [axis]:
                return torch.cat([part.expand(tokens, *part.shape[1:]) for part in operands], axis + 1)
            case "gather", [axis]:
                source, places = (each.expand(tokens, *each.shape[1:]) for each in operands)
                return source.gather(axis + 1, places)
            case "lookup", [number]:
                return inputs[number].reshape(self.inputs[number].shape)[operands[0]]
        raise ValueError(f"A chain has no such step as {step}.")


@cache
def read_chain(text: str) -> Chain:
    half_dtype_name, inputs, steps, outputs, results = _as_tuples(json.loads(text))
    return Chain(
        half_dtype_name,
        tuple(map(Port._make, inputs)),
        tuple(map(Step._make, steps)),
        tuple(map(Port._make, outputs)),
        results,
    )


def _as_tuples(item: Any) -> Any:
    return tuple(map(_as_tuples, item)) if isinstance(item, list) else item
