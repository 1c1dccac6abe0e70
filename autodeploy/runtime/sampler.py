"""The sampling state of every slot, kept on the device so that a step never waits for the host."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from autodeploy.core.step import Admission
from autodeploy.custom_ops.sample import (
    BIASED,
    GENERATED,
    IN_PROMPT,
    MARKS_ALIGNMENT,
    SETTINGS_LAYOUT,
    STOPS,
    Settings,
    sample,
)
from autodeploy.runtime.transfer import upload

_INT32_MAX = 2**31 - 1


class Sampler:
    """Slot `max_batch_size` is for padding rows. It is never admitted, so it stays plain greedy."""

    def __init__(self, max_batch_size: int, vocab_size: int, device: torch.device | str) -> None:
        slots = max_batch_size + 1
        width = _padded(vocab_size)
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device)
        self._both_settings = torch.zeros(2, slots, SETTINGS_LAYOUT.size // 8, dtype=torch.int64, device=device)
        self._settings, self._unmarked_settings = self._both_settings
        self._guesses = self.last_tokens.clone()
        # Left unset: only a sequence with penalties, a bias or min_tokens touches its row.
        self._marks = torch.empty(slots, width, dtype=torch.int32, device=device)
        self._biases = torch.empty(slots, width, dtype=torch.float32, device=device)

    @staticmethod
    def memory(max_batch_size: int, vocab_size: int) -> int:
        """The bytes that a Sampler holds on its device."""
        return (max_batch_size + 1) * (2 * (4 + SETTINGS_LAYOUT.size) + 8 * _padded(vocab_size))

    def admit(self, admissions: list[Admission]) -> None:
        """Give each sequence its slot, in stream order: steps that are already queued see the old state."""
        if not admissions:
            return
        device = self.last_tokens.device
        settings = [_settings(admission) for admission in admissions]
        both = [each for own in settings for each in (own, own._replace(marked=False))]
        packed = np.frombuffer(bytearray().join(SETTINGS_LAYOUT.pack(*each) for each in both), np.int64)
        slots = [admission.slot for admission in admissions]
        rows = upload(np.column_stack([slots, packed.reshape(len(slots), -1)]), device)
        self._both_settings.index_copy_(1, rows[:, 0], rows[:, 1:].unflatten(1, (2, -1)).transpose(0, 1))
        if marked := [admission for admission, own in zip(admissions, settings, strict=True) if own.marked]:
            self._set_marks(marked)
            self._set_biases(marked)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """The token that follows `positions[i]` in `slots[i]`, or -1 if row i has NaN or no finite maximum."""
        return sample(logits, slots, positions, self._settings, self._marks, self._biases, self.last_tokens)

    def guess(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """What `sample` would give without penalties and biases, with the same noise. It changes no slot's state."""
        state = self._unmarked_settings, self._marks, self._biases, self._guesses
        return sample(logits, slots, positions, *state).clamp_(min=0)

    def _set_marks(self, admissions: list[Admission]) -> None:
        device = self._marks.device
        self._marks.index_fill_(0, upload(np.array([admission.slot for admission in admissions]), device), 0)
        places = []
        marks = []
        for admission in admissions:
            for mark, tokens in _marked_tokens(admission).items():
                places.append(self._places(admission.slot, tokens))
                marks.append(np.full(len(tokens), mark, np.int32))
        if any(map(len, places)):
            index = upload(np.concatenate(places), device)
            self._marks.view(-1).index_add_(0, index, upload(np.concatenate(marks), device))

    def _set_biases(self, admissions: list[Admission]) -> None:
        device = self._biases.device
        biases = {admission.slot: admission.params.logit_bias for admission in admissions}
        places = [self._places(slot, own) for slot, own in biases.items() if own]
        values = [np.fromiter(own.values(), np.float32, len(own)) for own in biases.values() if own]
        if places:
            index = upload(np.concatenate(places), device)
            self._biases.view(-1).index_copy_(0, index, upload(np.concatenate(values), device))

    def _places(self, slot: int, tokens: Collection[int]) -> NDArray[np.int64]:
        """Where a slot's tokens are in a flattened table."""
        return np.fromiter(tokens, np.int64, len(tokens)) + slot * self._marks.shape[1]


def _padded(vocab_size: int) -> int:
    return vocab_size + -vocab_size % MARKS_ALIGNMENT


def _within_float32(positive: float) -> float:
    return min(max(positive, 1e-30), 1e30)


def _settings(admission: Admission) -> Settings:
    params: Any = admission.params  # no field that is read here is None any more
    penalised = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    return Settings(
        seed=params.seed,
        top_k=min(max(params.top_k, 0), _INT32_MAX),
        marked=bool(penalised or params.logit_bias or (params.min_tokens and params.stop_token_ids)),
        stops_from=min(admission.prompt_len + params.min_tokens - 1, _INT32_MAX),
        temperature=params.temperature and _within_float32(params.temperature),
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=_within_float32(params.repetition_penalty),
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
    )


def _marked_tokens(admission: Admission) -> dict[int, Collection[int]]:
    """For each mark, the tokens that it is added to. Only a generated token may be there several times."""
    _, params, tokens, prompt_len, _ = admission
    return {
        IN_PROMPT: set(tokens[:prompt_len]) if params.repetition_penalty != 1 else (),
        STOPS: set(params.stop_token_ids) if params.min_tokens else (),
        BIASED: params.logit_bias or (),
        GENERATED: tokens[prompt_len:],
    }
