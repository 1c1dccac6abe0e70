"""What the ops with a recurrent state share: where it is kept, and how a step's spans advance it.

`states` is float32 [rows, size], and each op owns the values from its `offset` on in every row. The request in slot s
keeps its state in row -1 - s. After the last token of a block, the state is also copied to the row that `table` gives
for that block, unless that is the null block. `decodes` and `prefills` hold spans, as for cached_attention.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from autodeploy.core.cache_spec import NULL_BLOCK

Advance = Callable[[slice, Tensor], Tensor]  # the result for some tokens of one sequence; updates the state in place


def over_sequences(advance: Advance, positions: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Run packed whole sequences. One starts, from a state of zeros, wherever `positions` is 0."""
    starts = (positions == 0).nonzero().flatten().tolist()
    spans = [slice(*bounds) for bounds in pairwise([*starts, len(positions)])]
    return torch.cat([advance(span, positions.new_zeros(shape, dtype=torch.float32)) for span in spans])


def over_spans(
    advance: Advance, result: Tensor, states: Tensor, table: Tensor, spans: Tensor, tokens_per_block: int
) -> Tensor:
    """Fill `result` for each span. `states` is the op's own part."""
    for slot, row, length, end in spans[spans[:, 2] > 0].tolist():
        state = states[-1 - slot]
        position = end - length
        if not position:
            state.zero_()
        while position < end:
            column, within = divmod(position, tokens_per_block)
            count = min(end - position, tokens_per_block - within)
            result[row : row + count] = advance(slice(row, row + count), state)
            row = row + count
            position = position + count
            if within + count == tokens_per_block and (snapshot := int(table[slot, column])) != NULL_BLOCK:
                states[snapshot] = state
    return result


def part(states: Tensor, offset: int, shape: tuple[int, ...]) -> Tensor:
    """One op's values in every row."""
    return states[:, offset : offset + math.prod(shape)].unflatten(1, shape)


def kernel_arguments(states: Tensor, table: Tensor, decodes: Tensor, prefills: Tensor) -> tuple[Any, ...]:
    """STATE_PARAMETERS of state.cuh. `states` is the op's own part."""
    if states.dtype != torch.float32 or any(ids.dtype != torch.int32 for ids in (table, decodes, prefills)):
        raise ValueError("States must be float32, and the block table and the spans int32.")
    spans = decodes.contiguous(), len(decodes), prefills.contiguous(), len(prefills)
    return states, len(states), states.stride(0), table, table.stride(0), *spans


def scalar_defines(dtype: torch.dtype) -> dict[str, int]:
    return {"BF16": dtype == torch.bfloat16, "FLOAT32": dtype == torch.float32}


def dense_rows(x: Tensor) -> Tensor:
    """[tokens, all the rest]. A slice of a wider projection needs no copy."""
    rows = x.flatten(1)
    return rows if rows.stride(1) == 1 else rows.clone(memory_format=torch.contiguous_format)


def with_strides(*tensors: Tensor) -> list[Tensor | int]:
    """Each tensor and the distance between its rows, as kernel arguments."""
    return [arg for rows in tensors for arg in (rows, rows.stride(0))]
