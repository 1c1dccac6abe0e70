"""Write the CUDA code of one section of a chain.

The code is straight: to get a value, the writer follows the steps back to the inputs, and each view only changes the
place that it asks for. Whatever is asked for twice is computed once, so a row stays in registers across a reduction.
"""

import math
from typing import NamedTuple

from autodeploy.custom_ops.generated.chain import FUNCTIONS, REDUCTIONS, Chain, Port, Shape, Step
from autodeploy.custom_ops.generated.indices import Index, Variable, ravel, unravel
from autodeploy.custom_ops.generated.layout import (
    LONGEST_SERIAL_ROW,
    WARP,
    Reduction,
    Section,
    count_pieces,
    piece_size,
    spread_steps,
)
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div

Place = tuple[Index, ...]

STORED_TYPES = {
    "bool": "bool",
    "int32": "int",
    "int64": "i64",
    "float16": "half_t",
    "bfloat16": "half_t",
    "float32": "float",
}
_VALUE_TYPES = {"bool": "bool", "int": "i64", "float": "float"}
_VECTOR_LOADS = {"half_t": (8, "half_in"), "float": (4, "float_in")}  # the values in 16 bytes, and how to pick one
_NEUTRAL = {"sum": "0.f", "amax": "-INF"}


class RowElsewhereError(Exception):
    """A block may need the reduction of a row that another block has."""


class Turn(NamedTuple):
    """A thread's share of a value that the block goes over in one or more turns."""

    piece: Index
    number: str  # among the block's pieces
    exists: str


def reads_vectors(port: Port) -> bool:
    """Whether a kernel may read this input 16 bytes at a time, so that it must be aligned."""
    lanes, _ = _VECTOR_LOADS.get(STORED_TYPES[port.dtype_name], (0, ""))
    return bool(lanes) and port.run % lanes == 0


class SectionWriter:
    def __init__(self, chain: Chain, section: Section) -> None:
        self._chain = chain
        self._section = section
        self._spread = spread_steps(chain)
        # Blocks that do not reduce act as one large block, which has the only part.
        self._part = Variable("block", section.blocks if section.reduces else 1)
        self._threads = section.threads * section.blocks // self._part.size

        # Loads come first so that they are all in flight together.
        self._before_inputs: list[str] = []
        self._loads: list[str] = []
        self._body: list[str] = []
        self._stores: list[str] = []
        self._names: dict[str, str] = {}  # of the expressions so far
        self._values: dict[tuple[int, Place], str] = {}
        self._partials: dict[int, int] = {}  # for each row, of the reductions so far
        # How many gathers are being written. Their loads need a computed place, so they cannot come first.
        self._gathers = 0

    def code(self) -> str:
        chain = self._chain
        for output in self._section.outputs:
            self._store(f"out{output}", chain.outputs[output], chain.results[output])
        thread = "threadIdx.x" if self._section.reduces else f"block * {self._section.threads} + threadIdx.x"
        before = [f"const int thread = {thread};", *self._before_inputs, "wait_for_inputs();"]
        # Later kernels read the batch's metadata without waiting. One that reads integers comes first in a step, so
        # it holds them back until whatever wrote the metadata has finished.
        first = any(port.token_axis is not None and not port.dtype.is_floating_point for port in chain.inputs)
        opening = [*before, "start_next_kernel();"] if first else ["start_next_kernel();", *before]
        return "\n".join([*opening, *self._loads, *self._body, *self._stores])

    def _turns(self, pieces: int) -> list[Turn]:
        """A thread past the end repeats the last piece, so that only its stores need a condition."""
        own = pieces // self._part.size
        turns = []
        for first in range(0, own, self._threads):
            count = min(self._threads, own - first)
            piece = Index.of(self._part) * own + self._at_most("thread", count) + first
            turns.append(Turn(piece, f"(thread + {first})", f"thread < {count}"))
        return turns

    def _at_most(self, number: str, count: int) -> Index:
        """`number`, or the last of `count` if it is beyond them."""
        return Index.of(Variable(self._name("int", f"min({number}, {count - 1})", self._before_inputs), count))

    def _store(self, pointer: str, port: Port, result: int) -> None:
        size = piece_size(port.run)
        stored_type = STORED_TYPES[port.dtype_name]
        for piece, _, exists in self._turns(count_pieces(port)):
            values = [self._value(result, unravel(piece * size + lane, port.shape)) for lane in range(size)]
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

    def _value(self, number: int, place: Place) -> str:
        """The name of the value that step `number` has at `place`."""
        key = number, place
        if key not in self._values:
            step = self._chain.steps[number]
            if (source := self._viewed_place(step, place)) is not None:
                self._values[key] = self._value(step.operands[0], source)
            else:
                self._values[key] = self._name(_VALUE_TYPES[step.kind], self._expression(number, place), self._body)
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

    def _expression(self, number: int, place: Place) -> str:
        step = self._chain.steps[number]
        if number in self._spread:
            own_place = unravel(self._at_most(f"thread % {WARP}", math.prod(step.shape)), step.shape)
            if place != own_place:
                return f"__shfl_sync(ALL_LANES, {self._value(number, own_place)}, {ravel(place, step.shape)})"
        if step.op == "cat":
            return self._joined(step, place)
        if step.op == "gather":
            return self._gathered(step, place)
        if step.op == "scalar":
            return _literal(step)
        if step.op == "input":
            port = self._chain.inputs[step.options[0]]
            usual_part = self._before_inputs if port.token_axis is None else self._loads
            part = self._body if self._gathers else usual_part
            return self._load(f"in{step.options[0]}", port, ravel(place, step.shape), part)
        if step.op == "lookup":
            port = self._chain.inputs[step.options[0]]
            rows, width = port.shape
            row = self._value(step.operands[0], place[:-1])
            pointer = f"in{step.options[0]} + checked_row({row}, {rows}) * {width}"
            return self._load(pointer, port._replace(shape=(width,)), place[-1], self._body)
        if step.op in REDUCTIONS:
            return self._reduction(number, place)
        operands = [self._value(each, _broadcast(place, self._shape(each))) for each in step.operands]
        if step.op == "round":
            return f"to_float(to_half({operands[0]}))"
        return operands[0] if step.op == "convert" else FUNCTIONS[step.op].cuda.format(*operands)

    def _load(self, pointer: str, port: Port, flat: Index, part: list[str]) -> str:
        """Reads the whole 16 bytes around a value where they are aligned, since its neighbours will be asked for."""
        stored_type = STORED_TYPES[port.dtype_name]
        if reads_vectors(port):
            lanes, pick = _VECTOR_LOADS[stored_type]
            if flat.alignment % lanes == 0:
                lane = flat.constant % lanes
                bits = self._name("uint4", f"load_bits({_address(pointer, port, flat + -lane)})", part)
                return f"{pick}({bits}, {lane})"
        stored = self._name(stored_type, f"*({_address(pointer, port, flat)})", part)
        return f"to_float({stored})" if stored_type == "half_t" else stored

    def _joined(self, step: Step, place: Place) -> str:
        """Computes each part that a thread may be in, at the nearest place inside it, and then picks one."""
        [axis] = step.options
        choices = []
        start = 0
        for operand in step.operands:
            size = self._shape(operand)[axis]
            index = place[axis] + -start
            if (inside := index.clamped(size)) is not None:
                choices.append((index.below(size), self._value(operand, _with_index(place, axis, inside))))
            start += size
        *earlier, (_, last) = choices
        return " : ".join([*(f"{condition} ? {value}" for condition, value in earlier), last])

    def _gathered(self, step: Step, place: Place) -> str:
        source, places = step.operands
        [axis] = step.options
        size = self._shape(source)[axis]
        index = Variable(self._name("int", f"checked_row({self._value(places, place)}, {size})", self._body), size)
        self._gathers += 1
        value = self._value(source, _with_index(place, axis, Index.of(index)))
        self._gathers -= 1
        return value

    def _reduction(self, number: int, place: Place) -> str:
        step = self._chain.steps[number]
        [operand] = step.operands
        shape = self._shape(operand)
        if shape[-1] <= LONGEST_SERIAL_ROW:
            row = [self._value(operand, (*place[:-1], Index(column))) for column in range(shape[-1])]
            return _reduced(step.op, row)
        reduction = Reduction.of(shape, self._part.size)
        own_row = ravel(place, step.shape) + Index.of(self._part) * -reduction.rows
        if self._part.size > 1 and (own_row.smallest < 0 or own_row.largest >= reduction.rows):
            raise RowElsewhereError
        if number not in self._partials:
            self._partials[number] = self._share_partials(f"partials{number}", step.op, operand, reduction)
        partials = self._partials[number]
        return f"across_partials<{step.op}, {partials}>(partials{number} + ({own_row * partials}))"

    def _share_partials(self, array: str, op: str, operand: int, reduction: Reduction) -> int:
        """Gives their number in each row."""
        shape = self._shape(operand)
        size = piece_size(shape[-1])
        turns = self._turns(self._part.size * reduction.rows * reduction.pieces)
        own = []
        for turn in turns:
            values = [self._value(operand, unravel(turn.piece * size + lane, shape)) for lane in range(size)]
            own.append(f"({turn.exists} ? {_reduced(op, values)} : {_NEUTRAL[op]})")
        partials = reduction.partials
        if reduction.rows == 1:
            # All of a thread's pieces are in one row, so it reduces them before it shares them.
            own = [_reduced(op, own)]
            partials = min(partials, ceil_div(self._threads, WARP))

        self._before_inputs.append(f"__shared__ float {array}[{reduction.rows * partials}];")
        for turn, value in zip(turns, own, strict=False):
            partial = self._name("float", f"across_lanes<{op}, {reduction.lanes}>({value})", self._body)
            leads = f"{turn.exists} && thread % {reduction.lanes} == 0"
            self._body.append(f"if ({leads}) {array}[{turn.number} / {reduction.lanes}] = {partial};")
        self._body.append("__syncthreads();")
        return partials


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
