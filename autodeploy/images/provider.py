"""Feed the graph's image inputs. A step of text leaves them blank, and costs the host nothing."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from autodeploy.core.providers import Limits
from autodeploy.core.step import Admission, Step
from autodeploy.images.prompts import PICTURES
from autodeploy.images.tower import Tower
from autodeploy.model.vision.needs import Needs
from autodeploy.model.vision.pictures import Placed, placed_runs, rope_shifts
from autodeploy.runtime.transfer import staged
from autodeploy.transforms.insert_image_inputs import BLOCKS, IS_IMAGE, ROPE_POSITIONS, rows_input


class ImageInputs:
    """Rope's position is a token's place, plus its slot's shift, plus its row's.

    A slot has a shift once its last picture is behind it. Until then its rows have all of it.
    """

    def __init__(self, tower: Tower, needs: Needs, dtype: torch.dtype, most_blocks: int, limits: Limits) -> None:
        self._tower = tower
        self._needs = needs
        self._device = limits.device
        self._unfinished: dict[int, Sequence[Placed]] = {}  # The keys are slots that are not past their pictures.
        self._shifted_slots: set[int] = set()
        self._used_rows = 0  # The rows from here on are blank.
        rows = max(limits.max_num_tokens, limits.max_batch_size)
        with torch.device(limits.device):
            self._is_image = torch.zeros(rows, 1, dtype=torch.bool)
            self._rows = torch.zeros(1 + needs.deepstack, rows, needs.width, dtype=dtype)
            self._row_shifts = torch.zeros(rows, needs.rope_axes, dtype=torch.int32)
            self._slot_shifts = torch.zeros(limits.max_batch_size + 1, needs.rope_axes, dtype=torch.int32)
            self._blocks = torch.zeros(most_blocks, 4, dtype=torch.int32)

    def prepare(self, step: Step) -> None:
        """A step with a new picture runs the tower here, which does wait for the device."""
        if self._used_rows:
            self._blank()
        for admission in step.admitted:
            self._admit(admission)
        if not self._unfinished:
            return
        blocks: list[tuple[int, int, int, int]] = []
        row = 0
        for slot, start, length in zip(step.slots, step.starts, step.lengths, strict=True):
            if pictures := self._unfinished.get(slot):
                span = range(start, start + length)
                self._fill(slot, row, span, pictures)
                blocks += [(slot, row + run.start - start, len(run), run.stop) for run in self._runs(span, pictures)]
            row += length
        if blocks:
            self._upload(self._blocks[: len(blocks)], np.array(blocks, np.int32))

    def inputs(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        count = len(batch["tokens"])
        inputs = {rows_input(index): rows[:count] for index, rows in enumerate(self._rows)}
        inputs[IS_IMAGE] = self._is_image[:count]
        inputs[BLOCKS] = self._blocks
        if self._needs.rope_axes:
            shifts = self._slot_shifts.index_select(0, batch["slots"]) + self._row_shifts[:count]
            inputs[ROPE_POSITIONS] = (batch["positions"][:, None] + shifts).T.contiguous()
        return inputs

    def _blank(self) -> None:
        used = slice(self._used_rows)
        for buffer in (self._is_image[used], self._rows[1:, used], self._row_shifts[used], self._blocks):
            buffer.zero_()
        self._used_rows = 0

    def _admit(self, admission: Admission) -> None:
        slot = admission.slot
        self._unfinished.pop(slot, None)
        if pictures := admission.extras.get(PICTURES):
            self._unfinished[slot] = cast(Sequence[Placed], pictures)
        if slot in self._shifted_slots:
            self._shifted_slots.remove(slot)
            self._slot_shifts[slot].zero_()

    def _fill(self, slot: int, row: int, span: range, pictures: Sequence[Placed]) -> None:
        self._used_rows = row + len(span)
        begun = [placed for placed in pictures if placed.start < span.stop]
        for placed in begun:
            start = max(placed.start, span.start)
            end = min(placed.end, span.stop)
            if start < end:
                encoded = self._tower.encoded(placed.picture)
                source = slice(start - placed.start, end - placed.start)
                target = slice(row + start - span.start, row + end - span.start)
                self._is_image[target] = encoded.is_image[source]
                self._rows[:, target] = encoded.rows[:, source]
        is_past_all = pictures[-1].end <= span.stop
        if is_past_all:
            del self._unfinished[slot]
        if not self._needs.rope_axes:
            return
        own_shifts = [(placed.start, self._tower.shifts(placed.picture)) for placed in begun]
        shifts = rope_shifts(range(span.start, span.stop + 1), own_shifts, self._needs.rope_axes)
        if is_past_all:
            self._shifted_slots.add(slot)
            self._upload(self._slot_shifts[slot], shifts[-1])
            shifts = shifts - shifts[-1]
        self._upload(self._row_shifts[row : row + len(span)], shifts[:-1])

    def _runs(self, span: range, pictures: Sequence[Placed]) -> list[range]:
        """The bidirectional blocks in a span. The scheduler never splits one."""
        if not self._needs.bidirectional_layers:
            return []
        runs = placed_runs(pictures, self._needs.image_tokens)
        return [run for run in runs if run.start in span and len(run) > 1]

    def _upload(self, target: Tensor, array: np.ndarray) -> None:
        target.copy_(staged(array, self._device), non_blocking=True)
