"""A batch's metadata, made on the device, for spans that each take the same number of rows."""

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op
from autodeploy.custom_ops.launch.vectors import ceil_div

_THREADS = 128


@op()
def rectangle(
    slots: Tensor, starts: Tensor, counts: Tensor, offset: int, width: int, padding_slot: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's slot, each row's position, and the spans, as cached_attention takes them.

    Span i starts at row `i * width` and at position `starts[i] + offset`. It ends after `width` rows, or with the
    position `starts[i] + counts[i]`, and its other rows are padding. With a count below 0, all of them are.
    """
    lengths = (counts + 1 - offset).clamp(0, width) * (counts >= 0)
    columns = torch.arange(width, dtype=torch.int32, device=slots.device)
    is_real = columns < lengths[:, None]
    row_slots = torch.where(is_real, slots[:, None], padding_slot)
    positions = torch.where(is_real, starts[:, None] + offset + columns, 0)
    first_rows = torch.arange(len(slots), dtype=torch.int32, device=slots.device) * width
    spans = torch.stack([slots, first_rows, lengths, starts + offset + lengths], dim=1)
    return row_slots.flatten(), positions.flatten(), spans * (lengths > 0)[:, None]


@fake(rectangle)
def _results(
    slots: Tensor, starts: Tensor, counts: Tensor, offset: int, width: int, padding_slot: int
) -> tuple[Tensor, Tensor, Tensor]:
    rows = len(slots) * width
    return slots.new_empty(rows), slots.new_empty(rows), slots.new_empty(len(slots), 4)


@cuda(rectangle)
def _(
    slots: Tensor, starts: Tensor, counts: Tensor, offset: int, width: int, padding_slot: int
) -> tuple[Tensor, Tensor, Tensor]:
    results = _results(slots, starts, counts, offset, width, padding_slot)
    inputs = slots.contiguous(), starts.contiguous(), counts.contiguous()
    grid = (ceil_div(len(slots) * width, _THREADS),)
    kernel("rectangle").launch(grid, _THREADS, *results, *inputs, len(slots), offset, width, padding_slot)
    return results
