"""A smaller language model with the same tokenizer drafts one token after another."""

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.speculation.drafter import Batch, Drafter, Guess, Round
from autodeploy.speculation.parts import LoadedPart


class ModelDrafter(Drafter):
    def __init__(self, model: LoadedPart, vocab_size: int) -> None:
        """`vocab_size` is the target's. Models of one family often pad their vocabularies to different sizes."""
        self._model = model
        self._vocab_size = vocab_size

    def follow(self, batch: Batch, taps: list[Tensor]) -> None:
        # A step of decodes alone means that drafts do not pay just now, and a whole pass would then be a pure loss.
        # The gaps that this leaves in the drafter's cache make those sequences' later drafts worse.
        if len(batch["prefills"]):
            self._hidden(batch)

    def propose(self, current: Round, guess: Guess) -> Tensor:
        drafts = [current.tokens]
        for offset in range(current.drafts):
            batch = self._decode(current, drafts[-1], offset)
            logits = self._model.network.head(self._hidden(batch))
            logits = F.pad(logits, (0, self._vocab_size - logits.shape[1]), value=-torch.inf)
            drafts.append(guess(logits, batch["slots"], batch["positions"]))
        return torch.stack(drafts[1:], dim=1)

    def settle(self, current: Round, tokens: Tensor, taps: list[Tensor], accepted: Tensor) -> None:
        self._hidden(self._decode(current, tokens[:, -1], current.drafts))  # The last draft may have been accepted.

    def _decode(self, current: Round, tokens: Tensor, offset: int) -> Batch:
        return current.batch(tokens[:, None], offset, current.counts)

    def _hidden(self, batch: Batch) -> Tensor:
        return self._model.run(batch | {"tokens": batch["tokens"].clamp(max=self._model.network.vocab_size - 1)})
