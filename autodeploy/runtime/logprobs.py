"""Log-probabilities under the model's raw distribution, computed on the device and read later."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.core.scores import Scores


class ScoreTensors(NamedTuple):
    """Host tensors, valid once the device has run all that was queued when score() returned."""

    tokens: Tensor  # [rows, 1 + top]: the actual token, then the likeliest ones in order
    logprobs: Tensor  # the same shape
    ranks: Tensor  # [rows], of the actual token

    def arrays(self) -> Scores:
        return Scores(*(part.numpy() for part in self))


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
