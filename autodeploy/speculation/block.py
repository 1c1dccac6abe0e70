"""Run a drafter that fills in a block of masks at once: DFlash, DFlash2 or DSpark."""

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.speculation.drafter import Batch, Drafter, Guess, Round
from autodeploy.speculation.head_config import HeadConfig
from autodeploy.speculation.parts import LoadedPart
from autodeploy.speculation.vocabulary import DraftVocabulary


class BlockDrafter(Drafter):
    """A block is only as long as the round's drafts need, since the caches have no room past them."""

    def __init__(self, parts: dict[str, LoadedPart], vocabulary: DraftVocabulary, head: HeadConfig) -> None:
        self._parts = parts
        self._vocabulary = vocabulary
        self._mask_token = head.options["mask_token_id"]
        self._idle_rows = 0 if head.predicts_from_anchor else 1  # These first rows of a block predict nothing.
        self._candidates = head.options.get("selector_top_k")  # A correction chooses among only so many tokens.

    def follow(self, batch: Batch, taps: list[Tensor]) -> None:
        [features] = taps
        self._parts["write"].run(batch | {"features": features})

    def propose(self, current: Round, guess: Guess) -> Tensor:
        masks = self._idle_rows + current.drafts - 1
        block = F.pad(current.tokens[:, None], (0, masks), value=self._mask_token)
        batch = current.batch(block, 0, current.counts)
        step = self._parts["step"]
        if step.network.reads("features"):  # DFlash2's convolutions need each row's place in its block.
            places = torch.arange(block.shape[1], dtype=step.network.hidden_row.dtype, device=block.device)
            batch["features"] = places.repeat(len(block))[:, None]
        # The states are put in the order of the drafts, so that each draft's rows lie together.
        states = step.run(batch).unflatten(0, block.shape)[:, self._idle_rows :].transpose(0, 1)
        states = states.contiguous()
        logits = self._parts["head"].run({"features": states.flatten(0, 1)}).unflatten(0, states.shape[:2])
        if self._candidates:
            least = logits.topk(self._candidates).values[..., -1:]
            logits = logits.masked_fill(logits < least, -torch.inf)
        drafts = [current.tokens]
        for number, own in enumerate(logits):
            if correct := self._parts.get("correct"):
                own = own + correct.run({"tokens": drafts[-1], "features": states[number]})
            drafts.append(guess(self._vocabulary.spread(own), current.slots, current.positions[number]))
        return torch.stack(drafts[1:], dim=1)

    def settle(self, current: Round, tokens: Tensor, taps: list[Tensor], accepted: Tensor) -> None:
        self.follow(current.batch(tokens, 0, accepted), taps)
