"""One sequence being generated, and how far it has come."""

from dataclasses import dataclass, field

from autodeploy.core.sampling_params import SamplingParams

NO_SLOT = -1


@dataclass(slots=True, eq=False)
class Sequence:
    """The caller sets the fields up to `group` and reads the next three. The rest is the scheduler's."""

    id: int
    tokens: list[int]  # the prompt, then every committed sample
    params: SamplingParams
    max_len: int  # prompt and output together
    stop_tokens: frozenset[int] = frozenset()
    prompt_top: int | None = None  # asks for prompt log-probabilities, with this many alternatives
    group: int | None = None  # the same for the siblings of one prompt

    prompt_len: int = field(init=False)
    cached_tokens: int = field(init=False, default=0)  # supplied by a prefix hit at first admission
    finish_reason: str | None = field(init=False, default=None)

    slot: int = field(init=False, default=NO_SLOT)
    computed: int = field(init=False, default=0)  # positions scheduled, whether or not the device has run them
    scored: int = field(init=False, default=0)  # rows scheduled to score the prompt token after them
    horizon: int = field(init=False, default=0)  # decoding needs no bookkeeping below this position
    blocks: list[list[int]] = field(init=False, default_factory=list)  # for each pool, the last columns' blocks
    columns: int = field(init=False, default=0)  # block-table columns so far, released ones included
    hashes: list[bytes] = field(init=False, default_factory=list)  # for each full block, of all tokens to its end
    published: int = field(init=False, default=0)  # columns offered for reuse

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)  # it grows, and siblings are made from one list
        self.prompt_len = len(self.tokens)

    @property
    def sample_in_flight(self) -> bool:
        return self.computed >= len(self.tokens)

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
