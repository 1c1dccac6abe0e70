"""From a drafter's logits to the target's vocabulary, in which the sampler's noise is defined."""

import torch
from torch import Tensor


class DraftVocabulary:
    def __init__(self, offsets: Tensor | None, target_size: int, rows: int, like: Tensor) -> None:
        """The drafter's i-th token is the target's i + offsets[i]. With no offsets, the two are the same."""
        self._ids = None if offsets is None else torch.arange(len(offsets), device=offsets.device) + offsets
        # Only the drafter's columns are ever written, so the others stay impossible.
        self._logits = like.new_full((0 if offsets is None else rows, target_size), -torch.inf)

    def spread(self, logits: Tensor) -> Tensor:
        if self._ids is None:
            return logits
        return self._logits[: len(logits)].index_copy_(1, self._ids, logits)
