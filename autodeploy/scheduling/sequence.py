"""One sequence being generated, and how far it has come."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from autodeploy.core.sampling_params import SamplingParams
from autodeploy.scheduling.pieces import Piece

NO_SLOT = -1


class HashKey(NamedTuple):
    """Something other than token ids that shapes the cache from `position` on, or that must keep it apart.

    Sequences share a block only if they have the same keys up to its end.
    """

    position: int
    key: bytes


@dataclass(slots=True, eq=False)
class Sequence:
    # The caller sets these.
    id: int
    # The prompt is followed by every committed sample. Siblings share them until they start. A list of a long prompt
    # would take milliseconds to copy, hash and send, which is much of a step when nearly all of it is cached.
    tokens: "array[int]"
    params: SamplingParams
    max_len: int  # It counts the prompt and the output together.
    stop_tokens: frozenset[int] = frozenset()
    prompt_top: int | None = None  # It asks for prompt log-probabilities, with this many alternatives.
    group: int | None = None  # The siblings of one prompt have the same.
    hash_keys: tuple[HashKey, ...] = ()
    extras: Mapping[str, object] = field(default_factory=dict)  # They go to the input providers with each admission.
    pieces: tuple[Piece, ...] = ()
    takes_drafts: bool = True
    paused: bool = False  # While this is set, a decoding sequence keeps its place but gets no span.

    # The caller may read these.
    prompt_len: int = field(init=False)
    cached_tokens: int = field(init=False, default=0)  # A prefix hit supplied them at the first admission.
    finish_reason: str | None = field(init=False, default=None)

    # The rest is the scheduler's.
    slot: int = field(init=False, default=NO_SLOT)
    computed: int = field(init=False, default=0)  # It counts scheduled positions, as if every draft were accepted.
    unverified: int = field(init=False, default=0)  # This many of them are drafts in uncommitted steps.
    scored: int = field(init=False, default=0)  # This many rows were scheduled to score the prompt token after them.
    horizon: int = field(init=False, default=0)  # Decoding needs no bookkeeping below this position.
    blocks: list[list[int]] = field(init=False, default_factory=list)  # Each pool has the last columns' blocks.
    columns: int = field(init=False, default=0)  # It counts block-table columns so far, released ones included.
    hashes: list[bytes] = field(init=False, default_factory=list)  # Each full block has one, of all up to its end.
    published: int = field(init=False, default=0)  # This many columns were offered for reuse.

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)

    @property
    def sample_in_flight(self) -> bool:
        return self.computed >= len(self.tokens)

    @property
    def settled(self) -> int:
        """The earliest position at which the next span can start, however many drafts are rejected."""
        return self.computed - self.unverified

    @property
    def scoring(self) -> bool:
        """Whether some prompt tokens have yet to be scored."""
        return self.prompt_top is not None and self.scored < self.prompt_len - 1

    @property
    def skippable(self) -> int:
        """How many tokens a prefix hit may supply: none whose logits are still needed."""
        return self.scored if self.scoring else len(self.tokens) - 1

    @property
    def longest_span(self) -> int:
        """How many known tokens the next span may compute."""
        # A span is scored from its first row, so a recompute pauses where scoring left off.
        end = self.scored if self.scoring and self.computed < self.scored else len(self.tokens)
        return end - self.computed
