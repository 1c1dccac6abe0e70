"""A drafter with no weights. It copies from the sequence's own prompt and output, as edits and quotations do."""

import numpy as np
import torch
from torch import Tensor

from autodeploy.core.providers import Limits
from autodeploy.core.step import Admission
from autodeploy.custom_ops.speculation.continue_suffix import continue_suffix
from autodeploy.runtime.transfer import staged
from autodeploy.speculation.drafter import Batch, Drafter, Guess, Round


class SuffixDrafter(Drafter):
    def __init__(self, limits: Limits, max_seq_len: int) -> None:
        self._history = torch.zeros(limits.max_batch_size + 1, max_seq_len, dtype=torch.int32, device=limits.device)

    def admit(self, admissions: list[Admission]) -> None:
        # A prefix hit skips tokens, so the steps alone would not show all of them.
        for admission in admissions:
            tokens = staged(np.array(admission.tokens, np.int32), self._history.device)
            self._history[admission.slot, : len(tokens)].copy_(tokens, non_blocking=True)

    def follow(self, batch: Batch, taps: list[Tensor]) -> None:
        self._history[batch["slots"], batch["positions"]] = batch["tokens"]

    def propose(self, current: Round, guess: Guess) -> Tensor:
        self._history[current.slots, current.starts] = current.tokens
        return continue_suffix(self._history, current.slots, current.starts, current.drafts)

    def settle(self, current: Round, tokens: Tensor, taps: list[Tensor], accepted: Tensor) -> None:
        self.follow(current.batch(tokens, 0, accepted), taps)
