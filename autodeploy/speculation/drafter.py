"""What the verifier asks of a drafter. Nothing here waits for the device, so a CUDA graph can hold a whole round."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from autodeploy.core.step import Admission
from autodeploy.custom_ops.speculation.rectangle import rectangle

Batch = dict[str, Tensor]  # It holds `tokens`, `positions`, `slots`, `decodes` and `prefills`, as a graph takes them.
Guess = Callable[[Tensor, Tensor, Tensor], Tensor]  # It maps logits, slots and positions to tokens, like the sampler.


@dataclass(frozen=True)
class Round:
    """One step in which decoding sequences take drafts. Each tensor is int32, with an entry for each sequence.

    The caches have room from `starts` up to and including `starts + counts`. A drafter must not write past that.
    """

    slots: Tensor
    positions: Tensor  # Row 0 has the positions of `tokens`, and row n those of the n-th drafts.
    counts: Tensor  # A sequence takes this many drafts. It is -1 for the entries that pad the batch.
    tokens: Tensor  # Each is its sequence's latest sample, which no model has seen yet.
    padding_slot: int

    @property
    def starts(self) -> Tensor:
        return self.positions[0]

    @property
    def drafts(self) -> int:
        """The largest count that the round allows."""
        return len(self.positions) - 1

    def batch(self, tokens: Tensor, offset: int, counts: Tensor, as_prefills: bool = False) -> Batch:
        """A span for each row of `tokens`, from `starts + offset` up to and including `starts + counts` at most.

        The tokens past that are padding.

        Attention is fastest with such spans among the decodes, but recurrent layers take only single tokens there.
        """
        width = tokens.shape[1]
        slots, positions, spans = rectangle(self.slots, self.starts, counts, offset, width, self.padding_slot)
        batch = {"tokens": tokens.flatten(), "positions": positions, "slots": slots}
        if as_prefills:
            return batch | {"decodes": spans[:0], "prefills": spans}
        return batch | {"decodes": spans, "prefills": spans[:0]}


class Drafter(ABC):
    """A drafter may be wrong in any way. That costs speed, and never changes a result."""

    def admit(self, admissions: list[Admission]) -> None:  # noqa: B027
        """Sequences have taken slots. This runs on the host, before their first step."""

    @abstractmethod
    def follow(self, batch: Batch, taps: list[Tensor]) -> None:
        """Keep up with a step that has no drafts. `taps` are the hidden states that the drafter asked for."""

    @abstractmethod
    def propose(self, current: Round, guess: Guess) -> Tensor:
        """The drafts, [sequences, current.drafts].

        `guess` draws with the noise that the verifier will use, which makes a sampled draft likelier to be accepted.
        """

    @abstractmethod
    def settle(self, current: Round, tokens: Tensor, taps: list[Tensor], accepted: Tensor) -> None:
        """Keep up with the round, whose `tokens` were each latest sample and its drafts. `accepted` of those stand."""
