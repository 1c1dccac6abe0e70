"""Share a token's work in a chain among blocks and threads.

A thread works on one piece of a value at a time: eight neighbours, or one value where the rows are not multiples of 8.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autodeploy.custom_ops.generated.chain import REDUCTIONS, VIEWS, Chain, Port, Shape, Step
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div

WARP = 32
LONGEST_SERIAL_ROW = 16  # A thread reduces a row this short by itself.
MOST_PIECES = 4096  # in a value of a kernel whose threads reduce together, since one block may hold a whole token
MOST_PARTIALS = 1024  # floats of shared memory for one reduction

_THREADS = 128
_MOST_THREADS = 512
_LEAVES = "input", "scalar"  # These steps compute nothing.


class Reduction(NamedTuple):
    """How a block reduces the last axis of a value: first in each thread, then in warps, then in shared memory."""

    rows: int
    pieces: int  # in a row
    lanes: int  # that reduce their pieces to one partial result

    @staticmethod
    def of(shape: Shape, parts: int = 1) -> "Reduction":
        """For a block that has one of `parts` equal parts of the rows."""
        rows = math.prod(shape[:-1]) // parts
        pieces = shape[-1] // piece_size(shape[-1])
        # The lanes of one shuffle must not span two rows.
        return Reduction(rows, pieces, WARP if rows == 1 else math.gcd(pieces, WARP))

    @property
    def partials(self) -> int:
        """For each row."""
        return ceil_div(self.pieces, self.lanes)


class Section(NamedTuple):
    """Some of a chain's outputs, and the blocks that compute them for one token."""

    outputs: tuple[int, ...]
    threads: int
    blocks: int
    reduces: bool  # Threads reduce together, so each block has an equal part of every value, in whole rows.


def piece_size(run: int) -> int:
    return 1 if run % VECTOR else VECTOR


def count_pieces(port: Port) -> int:
    return math.prod(port.shape) // piece_size(port.run)


def shared_reductions(steps: Sequence[Step], among: Iterable[int] | None = None) -> list[Reduction]:
    """Those for which threads must work together."""
    chosen = steps if among is None else [steps[number] for number in among]
    shapes = [steps[step.operands[0]].shape for step in chosen if step.op in REDUCTIONS]
    return [Reduction.of(shape) for shape in shapes if shape[-1] > LONGEST_SERIAL_ROW]


def spread_steps(chain: Chain) -> set[int]:
    """The steps that a warp computes with one value in each lane, and then reads by shuffles.

    They are the small ones that are reduced. Otherwise one thread would compute a whole matrix, round after round.
    """
    spread = set()
    for step in chain.steps:
        if step.op in REDUCTIONS:
            [number] = step.operands
            while chain.steps[number].op in VIEWS:
                [number] = chain.steps[number].operands
            if chain.steps[number].op not in _LEAVES and math.prod(chain.steps[number].shape) <= WARP:
                spread.add(number)
    return spread


def divide(chain: Chain) -> list[tuple[int, ...]]:
    """The outputs of each section. Unrelated work runs side by side, unless one block can do it all in one turn."""
    every_output = tuple(range(len(chain.outputs)))
    spread = spread_steps(chain)
    if not spread and _most_pieces(chain, every_output) <= _MOST_THREADS:
        return [every_output]

    groups: list[tuple[int, ...]] = []
    for output in every_output:
        related = [group for group in groups if any(_share_work(chain, output, other) for other in group)]
        groups = [group for group in groups if group not in related]
        groups.append((*_merged(related), output))

    def is_elementwise(group: tuple[int, ...]) -> bool:
        steps = _steps_behind(chain, group)
        return not (steps & spread or shared_reductions(chain.steps, steps))

    elementwise = _merged(filter(is_elementwise, groups))
    return [group for group in groups if not is_elementwise(group)] + ([elementwise] if elementwise else [])


def layouts(chain: Chain, outputs: tuple[int, ...], least_threads: int = 0) -> list[Section]:
    """The ways to lay out a section, with the best first. The last one always works."""
    pieces = _most_pieces(chain, outputs)
    wanted = max(_THREADS, least_threads)
    reductions = shared_reductions(chain.steps, _steps_behind(chain, outputs))
    if not reductions:
        blocks = ceil_div(pieces, wanted)
        return [Section(outputs, _whole_warps(pieces, blocks), blocks, reduces=False)]

    def in_parts(parts: int) -> Section:
        own = pieces // parts
        return Section(outputs, _whole_warps(own, ceil_div(own, _MOST_THREADS)), parts, reduces=True)

    if pieces <= _MOST_THREADS:
        return [in_parts(1)]
    # Every value must divide evenly. Take the fewest parts that a block's threads cover in one turn.
    most = math.gcd(*(each.rows for each in reductions), *(count_pieces(chain.outputs[each]) for each in outputs))
    enough = (parts for parts in range(1, most) if most % parts == 0 and pieces // parts <= wanted)
    return [in_parts(next(enough, most)), in_parts(1)]


def _merged(groups: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(output for group in groups for output in group)


def _whole_warps(pieces: int, turns: int) -> int:
    return WARP * ceil_div(pieces, WARP * turns)


def _most_pieces(chain: Chain, outputs: tuple[int, ...]) -> int:
    """In the largest value that the threads share out."""
    reductions = shared_reductions(chain.steps, _steps_behind(chain, outputs))
    stored = [count_pieces(chain.outputs[output]) for output in outputs]
    return max(stored + [each.rows * each.pieces for each in reductions])


def _steps_behind(chain: Chain, outputs: Iterable[int]) -> set[int]:
    needed = {chain.results[output] for output in outputs}
    for number in reversed(range(len(chain.steps))):
        if number in needed:
            needed.update(chain.steps[number].operands)
    return needed


def _share_work(chain: Chain, first: int, second: int) -> bool:
    """Whether two outputs need the same large value. A small one, such as a rotation's angles, is computed twice."""
    size = min(math.prod(chain.outputs[output].shape) for output in (first, second))
    common = _steps_behind(chain, [first]) & _steps_behind(chain, [second])
    computed = [chain.steps[number] for number in common if chain.steps[number].op not in (*VIEWS, *_LEAVES)]
    return any(math.prod(step.shape) >= size for step in computed) or bool(shared_reductions(chain.steps, common))
