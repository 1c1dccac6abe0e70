"""One batch as plain data: what the scheduler asks of the runner."""

from dataclasses import dataclass, field
from typing import NamedTuple

from autodeploy.core.sampling_params import SamplingParams

PENDING = -1  # in place of a token id: the slot's latest sample, which has not reached the host yet


class Admission(NamedTuple):
    """A sequence takes a slot, for the first time or after preemption."""

    slot: int
    params: SamplingParams  # with every default filled in, and a seed of its own
    tokens: list[int]  # the prompt and all that was generated so far
    prompt_len: int


class Scoring(NamedTuple):
    """Packed rows whose logits score the prompt tokens that follow them."""

    span: int
    targets: list[int]  # one for each of the span's first len(targets) rows
    top: int  # how many of the likeliest tokens to report as well


@dataclass(slots=True)
class Step:
    """Span i computes `lengths[i]` tokens of the sequence in `slots[i]`, from position `starts[i]` on.

    A slot, 0 to max_batch_size - 1, is a sequence's row in the block tables and in the sampler's state.
    """

    slots: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # all spans, packed
    sampled: list[int] = field(default_factory=list)  # the spans whose last row samples a token
    scored: list[Scoring] = field(default_factory=list)
    admitted: list[Admission] = field(default_factory=list)
    new_blocks: list[tuple[int, int, int, int]] = field(default_factory=list)  # pool, slot, column, block
    restored: tuple[tuple[int, int], ...] = ()  # a slot, and the snapshot that its state starts as
