"""Log-probabilities under the model's raw distribution, computed on the device and read later."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from autodeploy.core.scores import ENTRY, ScoreRow

_ENTRY_DTYPE = np.dtype([("token", np.int32), ("logprob", np.float32), ("rank", np.int32)])


class ScoreTensors(NamedTuple):
    """Host tensors, valid once the device has run all that was queued when score() returned."""

    tokens: Tensor  # [rows, 1 + top]: the actual token, then the likeliest ones in order
    logprobs: Tensor  # the same shape
    ranks: Tensor  # [rows], of the actual token

    def rows(self, tops: Iterable[int] | None = None) -> list[ScoreRow]:
        """Each has its actual token and its `tops[row]` likeliest, or all. Tokens that tie share a rank."""
        logprobs = self.logprobs.numpy()
        ranks = np.ones(logprobs.shape, np.int32)
        places = np.arange(2, logprobs.shape[1])
        is_lower = logprobs[:, 2:] < logprobs[:, 1:-1]
        ranks[:, 2:] = np.maximum.accumulate(np.where(is_lower, places, 1), axis=1)
        ranks[:, 0] = self.ranks.numpy()
        rows = packed(self.tokens.numpy(), logprobs, ranks)
        if tops is None:
            return rows
        return [ScoreRow(row[: (1 + top) * ENTRY.size]) for row, top in zip(rows, tops, strict=True)]


def packed(tokens: ArrayLike, logprobs: NDArray[np.float32], ranks: ArrayLike) -> list[ScoreRow]:
    """`logprobs` is [rows, entries], and the others are broadcast to that."""
    entries = np.empty(logprobs.shape, _ENTRY_DTYPE)
    entries["token"] = tokens
    entries["logprob"] = logprobs
    entries["rank"] = ranks
    return [ScoreRow(row.tobytes()) for row in entries]


def score(logits: Tensor, tokens: Tensor, top: int) -> ScoreTensors:
    """Score `tokens[i]` and the `top` likeliest under `logits[i]`, without waiting for the device.

    It briefly takes up to two float32 copies of `logits`. A failed row's token, -1, is scored as token 0.
    """
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    likeliest = logprobs.topk(min(top, logits.shape[1])).indices
    chosen = torch.cat([tokens.long().clamp(min=0)[:, None], likeliest], dim=1)
    values = logprobs.gather(1, chosen)
    ranks = logprobs.gt_(values[:, :1]).sum(-1).int() + 1  # in place, since summing booleans would widen them to int64
    return ScoreTensors(*(part.to("cpu", non_blocking=True) for part in (chosen, values, ranks)))
