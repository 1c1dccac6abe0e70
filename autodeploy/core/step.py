"""One batch as plain data: what the scheduler asks of the runner, and what comes back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autodeploy.core.sampling_params import SamplingParams
from autodeploy.core.scores import ScoreRow

# In place of a token id, PENDING stands for the slot's latest sample, which has not reached the host yet.
# PENDING - n stands for the n-th draft after that sample, which the device makes during the step.
PENDING = -1
NOT_FINITE = -1  # A result has this in place of a token where the logits had NaN or no finite maximum.


class Admission(NamedTuple):
    """A sequence takes a slot, for the first time or after preemption."""

    slot: int
    params: SamplingParams  # Every default is filled in, and the seed is the sequence's own.
    tokens: Sequence[int]  # These are the prompt and all that was generated so far.
    prompt_len: int
    extras: Mapping[str, object] = {}  # Input providers read these, each under its own name.


class Scoring(NamedTuple):
    """Packed rows whose logits score the prompt tokens that follow them."""

    span: int
    targets: list[int]  # There is one for each of the span's first len(targets) rows.
    top: int  # This many of the likeliest tokens are reported as well.


class TableEntries(NamedTuple):
    """Blocks for consecutive columns of one slot's block table."""

    pool: int
    slot: int
    first_column: int
    blocks: list[int]


class BlockCopy(NamedTuple):
    """A copy of one block of a pool, over all of its layers. Either end may be `on_host`."""

    pool: int
    source: int
    target: int


def on_host(index: int) -> int:
    """How a copy names one of the host's blocks."""
    return -1 - index


def host_index(block: int) -> int | None:
    return -1 - block if block < 0 else None


@dataclass(slots=True)
class Step:
    """Span i computes `lengths[i]` tokens of the sequence in `slots[i]`, from position `starts[i]` on.

    A slot, 0 to max_batch_size - 1, is a sequence's row in the block tables and in the sampler's state.
    Spans of one token come first, since the kernels take those and the longer ones as two lists.

    In a step without prompts, a span may end in drafts. It then samples after its first token, and after each draft
    for as long as the drafts equal the samples. The host schedules the next step before it knows how many did. So where
    a span begins with PENDING, its start is only the latest that it can be, and the device holds the true one.
    """

    slots: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # The tokens of all spans are packed in order.
    sampled: list[int] = field(default_factory=list)  # These spans reach the end of their sequences, and so sample.
    drafts: dict[int, int] = field(default_factory=dict)  # This has the number of drafts of each span with any.
    scored: list[Scoring] = field(default_factory=list)
    admitted: list[Admission] = field(default_factory=list)
    new_blocks: list[TableEntries] = field(default_factory=list)
    copies: list[BlockCopy] = field(default_factory=list)  # They are made in order, before the spans run.
    # These run beside the spans and in no order, and are done before the next step. A step may have nothing else.
    background_copies: list[BlockCopy] = field(default_factory=list)


@dataclass(slots=True)
class StepResult:
    """What a step gave. The first two lists follow `Step.sampled`."""

    tokens: list[list[int]]  # A span gives its accepted drafts, and one token more.
    logprobs: list[list[ScoreRow]] | None = None  # It is None if no sequence asked for them.
    prompt_scores: list[tuple[int, list[ScoreRow]]] = field(default_factory=list)  # a span, and some of its rows
