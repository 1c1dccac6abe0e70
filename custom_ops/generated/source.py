"""Write a chain as one CUDA kernel.

A block works on one token, and a thread on eight neighbouring values of each output. The code is straight: to get a
value, the writer follows the steps back to the inputs, and each view only changes the place that it asks for. Whatever
is asked for twice is computed once, so a row stays in registers across a reduction.
"""

import math
from functools import cache
from typing import NamedTuple

from autodeploy.custom_ops.generated.chain import FUNCTIONS, REDUCTIONS, Chain, Port, Shape, Step, read_chain
from autodeploy.custom_ops.generated.indices import Index, Variable, ravel, unravel
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div

Place = tuple[Index, ...]
Guard = tuple[str, ...]  # conditions that hold wherever a value is used. Without them, its place may be out of bounds

LONGEST_SERIAL_ROW = 16  # a thread reduces a row this short by itself
MOST_PIECES = 4096  # in a value of a kernel whose threads reduce together, since one block then holds a whole token
MOST_PARTIALS = 1024  # floats of shared memory for one reduction

_THREADS = 128
_MOST_THREADS = 512
_WARP = 32
_VALUE_TYPES = {"bool": "bool", "int": "i64", "float": "float"}
_STORED_TYPES = {
    "bool": "bool",
    "int32": "int",
    "int64": "i64",
    "float16": "half_t",
    "bfloat16": "half_t",
    "float32": "float",
}
_VECTOR_LOADS = {"half_t": (8, "half_in"), "float": (4, "float_in")}  # the values in 16 bytes, and how to pick one
_NEUTRAL = {"sum": "0.f", "amax": "-INF"}

_TEMPLATE = """\
#include "generated/generated.cuh"

extern "C" __global__ void __launch_bounds__({threads}) generated({parameters}, i64 tokens) {{
  const i64 token = blockIdx.x;
  const int thread = blockIdx.y * {threads} + threadIdx.x;
  {early_start}
  {before_inputs}
  wait_for_inputs();
  {late_start}
  {loads}
  {body}
  {stores}
}}
"""


class KernelSource(NamedTuple):
    text: str
    threads: int
    blocks: int  # for each token


class Reduction(NamedTuple):
    """How a block reduces the last axis of a value: first in each thread, then in warps, then in shared memory."""

    rows: int
    pieces: int  # in a row. A thread holds one piece at a time
    lanes: int  # that reduce their pieces to one partial result

    @staticmethod
    def of(shape: Shape) -> "Reduction":
        rows = math.prod(shape[:-1])
        pieces = shape[-1] // piece_size(shape[-1])
        # The lanes of one shuffle must not span two rows.
        return Reduction(rows, pieces, _WARP if rows == 1 else math.gcd(pieces, _WARP))

    @property
    def partials(self) -> int:
        """For each row."""
        return ceil_div(self.pieces, self.lanes)


def piece_size(run: int) -> int:
    return 1 if run % VECTOR else VECTOR


def count_pieces(port: Port) -> int:
    return math.prod(port.shape) // piece_size(port.run)


def shared_reductions(steps: list[Step] | tuple[Step, ...]) -> list[Reduction]:
    """Those for which threads must work together."""
    shapes = [steps[step.operands[0]].shape for step in steps if step.op in REDUCTIONS]
    return [Reduction.of(shape) for shape in shapes if shape[-1] > LONGEST_SERIAL_ROW]


@cache
def write_kernel(chain_text: str) -> KernelSource:
    return _Writer(read_chain(chain_text)).source()


class _Writer:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        reductions = shared_reductions(chain.steps)
        pieces = max([*map(count_pieces, chain.outputs), *(each.rows * each.pieces for each in reductions)])
        self._blocks = 1 if reductions else ceil_div(pieces, _THREADS)
        turns = ceil_div(pieces, _MOST_THREADS) if reductions else self._blocks
        self._threads = _WARP * ceil_div(pieces, _WARP * turns)

        # The kernel's four parts. Loads come first so that they are all in flight together.
        self._before_inputs: list[str] = []
        self._loads: list[str] = []
        self._body: list[str] = []
        self._stores: list[str] = []
        self._names: dict[str, str] = {}  # of the expressions so far
        self._values: dict[tuple[int, Place, Guard], str] = {}
        self._reduced: set[int] = set()

    def source(self) -> KernelSource:
        chain = self._chain
        for number, (port, result) in enumerate(zip(chain.outputs, chain.results, strict=True)):
            self._store(f"out{number}", port, result)
        parameters = [f"{_STORED_TYPES[port.dtype_name]}* out{i}" for i, port in enumerate(chain.outputs)]
        parameters += [f"const {_STORED_TYPES[port.dtype_name]}* in{i}" for i, port in enumerate(chain.inputs)]
        # Later kernels read the batch's metadata without waiting. One that reads integers comes first in a step, so
        # it holds them back until whatever wrote the metadata has finished.
        first = any(port.token_axis is not None and not port.dtype.is_floating_point for port in chain.inputs)
        text = _TEMPLATE.format(
            threads=self._threads,
            parameters=", ".join(parameters),
            early_start="" if first else "start_next_kernel();",
            late_start="start_next_kernel();" if first else "",
            before_inputs="\n  ".join(self._before_inputs),
            loads="\n  ".join(self._loads),
            body="\n  ".join(self._body),
            stores="\n  ".join(self._stores),
        )
        return KernelSource(text, self._threads, self._blocks)

    def _turns(self, pieces: int) -> list[tuple[Index, str, str]]:
        """For each turn that the threads need to cover `pieces`: a thread's piece, its number, and whether it exists.

        A thread past the end repeats the last piece, so that only its stores need a condition.
        """
        turns = []
        for first in range(0, pieces, self._threads * self._blocks):
            number = f"(thread + {first})"
            name = self._name("int", f"min({number}, {pieces - 1})", self._before_inputs)
            turns.append((Index.of(Variable(name, pieces)), number, f"{number} < {pieces}"))
        return turns

    def _store(self, pointer: str, port: Port, result: int) -> None:
        size = piece_size(port.run)
        stored_type = _STORED_TYPES[port.dtype_name]
        for piece, _, exists in self._turns(count_pieces(port)):
            values = [self._value(result, unravel(piece * size + lane, port.shape), ()) for lane in range(size)]
            address = _address(pointer, port, piece * size)
            if size == VECTOR and stored_type in _VECTOR_LOADS:
                self._stores.append(f"if ({exists}) store_vector({address}, Vector{{{{{', '.join(values)}}}}});")
                continue
            convert = "to_half" if stored_type == "half_t" else stored_type
            for lane, value in enumerate(values):
                self._stores.append(f"if ({exists}) ({address})[{lane}] = {convert}({value});")

    def _name(self, value_type: str, expression: str, part: list[str]) -> str:
        """A variable that holds the expression."""
        key = f"{value_type} {expression}"
        if key not in self._names:
            self._names[key] = f"v{len(self._names)}"
            part.append(f"const {value_type} {self._names[key]} = {expression};")
        return self._names[key]

    def _value(self, number: int, place: Place, guard: Guard) -> str:
        """The name of the value that step `number` has at `place`."""
        key = number, place, guard
        if key not in self._values:
            step = self._chain.steps[number]
            if (source := self._viewed_place(step, place)) is not None:
                self._values[key] = self._value(step.operands[0], source, guard)
            elif step.op == "cat":
                self._values[key] = self._joined(step, place, guard)
            else:
                expression = self._expression(number, place, guard)
                self._values[key] = self._name(_VALUE_TYPES[step.kind], expression, self._body)
        return self._values[key]

    def _viewed_place(self, step: Step, place: Place) -> Place | None:
        """For a view, the place in its operand."""
        if step.op == "reshape":
            return unravel(ravel(place, step.shape), self._shape(step.operands[0]))
        if step.op == "expand":
            return _broadcast(place, self._shape(step.operands[0]))
        if step.op == "permute":
            return tuple(place[step.options.index(axis)] for axis in range(len(place)))
        if step.op == "slice":
            axis, start, stride = step.options
            return _with_index(place, axis, place[axis] * stride + start)
        return None

    def _shape(self, number: int) -> Shape:
        return self._chain.steps[number].shape

    def _expression(self, number: int, place: Place, guard: Guard) -> str:
        step = self._chain.steps[number]
        if step.op == "scalar":
            return _literal(step)
        if step.op == "input":
            port = self._chain.inputs[step.options[0]]
            part = self._before_inputs if port.token_axis is None else self._loads
            return self._load(f"in{step.options[0]}", port, ravel(place, step.shape), guard, part)
        if step.op == "lookup":
            port = self._chain.inputs[step.options[0]]
            rows, width = port.shape
            row = self._value(step.operands[0], place[:-1], guard)
            pointer = f"in{step.options[0]} + checked_row({row}, {rows}) * {width}"
            return self._load(pointer, port._replace(shape=(width,)), place[-1], guard, self._body)
        if step.op in REDUCTIONS:
            return self._reduction(number, place, guard)
        operands = [self._value(each, _broadcast(place, self._shape(each)), guard) for each in step.operands]
        if step.op == "round":
            return f"to_float(to_half({operands[0]}))"
        return operands[0] if step.op == "convert" else FUNCTIONS[step.op].cuda.format(*operands)

    def _load(self, pointer: str, port: Port, flat: Index, guard: Guard, part: list[str]) -> str:
        """Reads the whole 16 bytes around a value where they are aligned, since its neighbours will be asked for."""
        stored_type = _STORED_TYPES[port.dtype_name]
        lanes, pick = _VECTOR_LOADS.get(stored_type, (0, ""))
        if lanes and port.run % lanes == 0 and flat.alignment % lanes == 0:
            lane = flat.constant % lanes
            bits = _guarded(f"load_bits({_address(pointer, port, flat + -lane)})", guard, "uint4{}")
            return f"{pick}({self._name('uint4', bits, part)}, {lane})"
        stored = self._name(stored_type, _guarded(f"*({_address(pointer, port, flat)})", guard, "0"), part)
        return f"to_float({stored})" if stored_type == "half_t" else stored

    def _joined(self, step: Step, place: Place, guard: Guard) -> str:
        """Computes each part that a thread may be in, under that condition, and then picks one."""
        [axis] = step.options
        choices = []
        start = 0
        for operand in step.operands:
            end = start + self._shape(operand)[axis]
            operand_is_last = end == step.shape[axis]
            before_end = operand_is_last or place[axis].below(end)
            inside = before_end is True
            if before_end:
                own_guard = guard if inside else (*guard, str(before_end))
                value = self._value(operand, _with_index(place, axis, place[axis] + -start), own_guard)
                choices.append(value if inside else f"{before_end} ? {value}")
                if inside:
                    break
                guard = (*guard, f"!{before_end}")
            start = end
        return self._name(_VALUE_TYPES[step.kind], " : ".join(choices), self._body)

    def _reduction(self, number: int, place: Place, guard: Guard) -> str:
        step = self._chain.steps[number]
        [operand] = step.operands
        shape = self._shape(operand)
        if shape[-1] <= LONGEST_SERIAL_ROW:
            row = [self._value(operand, (*place[:-1], Index(column)), guard) for column in range(shape[-1])]
            return _reduced(step.op, row)
        if number not in self._reduced:
            self._reduced.add(number)
            self._share_partials(f"partials{number}", step.op, operand)
        partials = Reduction.of(shape).partials
        first = ravel(place, step.shape) * partials
        return _guarded(f"across_partials<{step.op}, {partials}>(partials{number} + ({first}))", guard, "0.f")

    def _share_partials(self, array: str, op: str, operand: int) -> None:
        shape = self._shape(operand)
        reduction = Reduction.of(shape)
        size = piece_size(shape[-1])
        self._before_inputs.append(f"__shared__ float {array}[{reduction.rows * reduction.partials}];")
        for piece, number, exists in self._turns(reduction.rows * reduction.pieces):
            values = [self._value(operand, unravel(piece * size + lane, shape), ()) for lane in range(size)]
            own = f"{exists} ? {_reduced(op, values)} : {_NEUTRAL[op]}"
            partial = self._name("float", f"across_lanes<{op}, {reduction.lanes}>({own})", self._body)
            leads = f"{exists} && thread % {reduction.lanes} == 0"
            self._body.append(f"if ({leads}) {array}[{number} / {reduction.lanes}] = {partial};")
        self._body.append("__syncthreads();")


def _address(pointer: str, port: Port, flat: Index) -> str:
    """In memory a tensor is [runs, tokens, run]."""
    if port.token_axis is None:
        return f"{pointer} + ({flat})"
    if port.run == math.prod(port.shape):
        return f"{pointer} + token * {port.run} + ({flat})"
    run, column = divmod(flat, port.run)
    return f"{pointer} + (({run}) * tokens + token) * {port.run} + ({column})"


def _broadcast(place: Place, shape: Shape) -> Place:
    return tuple(index if size > 1 else Index() for index, size in zip(place, shape, strict=True))


def _with_index(place: Place, axis: int, index: Index) -> Place:
    return *place[:axis], index, *place[axis + 1 :]


def _guarded(expression: str, guard: Guard, otherwise: str) -> str:
    return f"{' && '.join(guard)} ? {expression} : {otherwise}" if guard else expression


def _reduced(op: str, values: list[str]) -> str:
    """Pairwise, which is shorter to wait for than one after the other."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return f"{op}({_reduced(op, values[:half])}, {_reduced(op, values[half:])})"


def _literal(step: Step) -> str:
    [number] = step.options
    if step.kind != "float":
        return f"{int(number)}ll"
    special = {"inf": "INF", "-inf": "-INF", "nan": "__int_as_float(0x7fffffff)"}
    return special.get(repr(float(number)), f"float({float(number)!r})")
