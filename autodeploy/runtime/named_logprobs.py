"""The log-probabilities of the tokens that a request names in `logprob_token_ids`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.core.scores import ScoreRow
from autodeploy.runtime.logprobs import packed
from autodeploy.runtime.transfer import upload


class NamedScores(NamedTuple):
    """Host tensors, valid once the device has run all that was queued when score_named() returned."""

    tokens: Sequence[int]
    logprobs: Tensor  # [rows, tokens]
    ranks: Tensor  # the same shape

    def added_to(self, rows: list[ScoreRow]) -> list[ScoreRow]:
        """There are fewer `rows` than ours if drafts were rejected."""
        ours = packed(self.tokens, self.logprobs.numpy(), self.ranks.numpy())
        return [ScoreRow(row + named) for row, named in zip(rows, ours, strict=False)]


def score_named(logits: Tensor, tokens: Sequence[int]) -> NamedScores:
    """Score the same tokens under each row of one sequence's logits, without waiting for the device."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    values = logprobs.index_select(1, upload(np.array(tokens), logits.device))
    no_likelier = torch.searchsorted(logprobs.sort().values, values, right=True)
    ranks = logits.shape[1] - no_likelier + 1
    return NamedScores(tokens, values.to("cpu", non_blocking=True), ranks.to("cpu", non_blocking=True))
