"""Run a drafter that goes from a state and the token after it to the next state: EAGLE-3, or an MTP head.

Its cache has an entry at position p for the target's state at p and the token at p + 1. That token is not known when a
step computes p, so each slot carries its last state over into its next step.
"""

import numpy as np
import torch
from torch import Tensor

from autodeploy.core.providers import Limits
from autodeploy.core.step import Admission
from autodeploy.runtime.transfer import upload
from autodeploy.speculation.drafter import Batch, Drafter, Guess, Round
from autodeploy.speculation.parts import LoadedPart
from autodeploy.speculation.vocabulary import DraftVocabulary


class ChainedDrafter(Drafter):
    def __init__(self, parts: dict[str, LoadedPart], vocabulary: DraftVocabulary, limits: Limits) -> None:
        self._parts = parts
        self._vocabulary = vocabulary
        self._padding_slot = limits.max_batch_size
        state = parts["step"].network.hidden_row
        self._carried = state.new_zeros(limits.max_batch_size + 1, *state.shape, device=limits.device)
        self._has_carried = torch.zeros(limits.max_batch_size + 1, dtype=torch.bool, device=limits.device)

    def admit(self, admissions: list[Admission]) -> None:
        if admissions:
            slots = upload(np.array([admission.slot for admission in admissions]), self._carried.device)
            self._has_carried.index_fill_(0, slots, False)

    def follow(self, batch: Batch, taps: list[Tensor]) -> None:
        states = self._states(batch, taps)
        slots = batch["slots"]
        if len(batch["prefills"]):
            self._follow_spans(batch, states)
        else:
            self._write_earlier(batch, self._carried.index_select(0, slots), self._has_carried.index_select(0, slots))
            self._carried[slots] = states
        self._has_carried.index_fill_(0, slots.long(), True)

    def propose(self, current: Round, guess: Guess) -> Tensor:
        state = self._carried.index_select(0, current.slots)
        drafts = [current.tokens]
        for number in range(current.drafts):
            batch = current.batch(drafts[-1][:, None], number - 1, current.counts)
            state = self._parts["step"].run(batch | {"features": state})
            logits = self._parts["head"].run(batch | {"features": state})
            drafts.append(guess(self._vocabulary.spread(logits), current.slots, current.positions[number]))
        return torch.stack(drafts[1:], dim=1)

    def settle(self, current: Round, tokens: Tensor, taps: list[Tensor], accepted: Tensor) -> None:
        """Replace the entries that came from the drafter's own states by those from the target's."""
        states = self._states(current.batch(tokens, 0, accepted), taps).unflatten(0, tokens.shape)
        batch = current.batch(tokens[:, 1:], 0, accepted - 1)
        self._parts["write"].run(batch | {"features": states[:, :-1].flatten(0, 1)})
        last = accepted.clamp(min=0).long()[:, None, None]
        self._carried[current.slots] = states.take_along_dim(last, dim=1)[:, 0]

    def _states(self, batch: Batch, taps: list[Tensor]) -> Tensor:
        [features] = taps
        project = self._parts.get("project")
        return project.run(batch | {"features": features}) if project else features

    def _follow_spans(self, batch: Batch, states: Tensor) -> None:
        slots = batch["slots"]
        is_first = slots != slots.roll(1)
        is_first[:1] = True
        earlier = torch.where(is_first[:, None], self._carried.index_select(0, slots), states.roll(1, dims=0))
        self._write_earlier(batch, earlier, ~is_first | self._has_carried.index_select(0, slots))
        slot, first_row, length, _ = torch.cat([batch["decodes"], batch["prefills"]]).T
        last_rows = (first_row + length - 1).clamp(min=0)
        self._carried[torch.where(length > 0, slot, self._padding_slot)] = states.index_select(0, last_rows)

    def _write_earlier(self, batch: Batch, earlier: Tensor, is_known: Tensor) -> None:
        """Write each row's entry one position back, from the state before the row.

        That state is not known for a sequence's first row. After a prefix hit, the entry is in the shared block.
        """
        shifted = {
            "tokens": batch["tokens"],
            "features": earlier,
            "slots": torch.where(is_known, batch["slots"], self._padding_slot),
            "positions": (batch["positions"] - 1).clamp(min=0),
        }
        if self._parts["write"].network.reads("decodes"):  # Only a drafter of several layers attends in order to write.
            shifted |= {name: _shift(batch[name], is_known) for name in ("decodes", "prefills")}
        self._parts["write"].run(batch | shifted)


def _shift(spans: Tensor, is_known: Tensor) -> Tensor:
    """The spans one position back, without a first row that has no state before it."""
    slot, first_row, length, end = spans.T
    dropped = (~is_known).index_select(0, first_row).int()
    shifted = torch.stack([slot, first_row + dropped, length - dropped, end - 1], dim=1)
    return shifted * (length > dropped)[:, None]
