"""Decide, for one column of a round, which sequences' drafts stand."""

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op
from autodeploy.custom_ops.launch.vectors import ceil_div

NO_RATE = -1.0
_THREADS = 128


@op(mutates=("gained", "accepted"))
def judge_drafts(
    samples: Tensor,
    live_slots: Tensor,
    tokens: Tensor,
    starts: Tensor,
    counts: Tensor,
    gained: Tensor,
    accepted: Tensor,
    column: int,
    padding_slot: int,
    no_token: int,
    rate: float,
) -> Tensor:
    """Note each live sequence's sample, and give the slots that go on: those whose next draft equals it.

    samples, live_slots, starts, counts: [sequences]. One that has dropped out has `padding_slot`.
    tokens: [sequences, columns], each sequence's latest token and then its `counts` drafts
    gained: the same shape. Its `column` gets the samples, or `no_token` for a sequence that has dropped out.
    accepted: [sequences]. It gets `column` for a live sequence, and starts as -1 for one that never was.
    rate: unless it is NO_RATE, this share of the drafts stands whatever the samples are, and replaces them.
    """
    is_live = live_slots != padding_slot
    draft = tokens[:, min(column + 1, tokens.shape[1] - 1)]
    matches = samples == draft if rate == NO_RATE else _luck(starts, live_slots) < rate
    stands = is_live & (column < counts) & matches
    gained[:, column] = torch.where(is_live, torch.where(stands, draft, samples), no_token)
    accepted.copy_(torch.where(is_live, column, accepted if column else -1))
    return torch.where(stands, live_slots, padding_slot)


def _luck(starts: Tensor, slots: Tensor) -> Tensor:
    """A number from 0 to 1 for each sequence, which is the same in every column and on every rank."""
    bits = (starts.long() * 4096 + slots + 1) % 2**32
    for _ in range(2):
        bits = (bits ^ bits >> 16) * 0x45D9F3B % 2**32
    return ((bits ^ bits >> 16) >> 8) / 2**24


@fake(judge_drafts)
def _(samples: Tensor, *_: object) -> Tensor:
    return torch.empty_like(samples)


@cuda(judge_drafts)
def _(
    samples: Tensor,
    live_slots: Tensor,
    tokens: Tensor,
    starts: Tensor,
    counts: Tensor,
    gained: Tensor,
    accepted: Tensor,
    column: int,
    padding_slot: int,
    no_token: int,
    rate: float,
) -> Tensor:
    if not gained.is_contiguous() or not accepted.is_contiguous():
        raise ValueError("The kernel writes `gained` and `accepted` in place, so they must be contiguous.")
    going_on = torch.empty_like(samples)
    inputs = [tensor.contiguous() for tensor in (samples, live_slots, tokens, starts, counts)]
    numbers = *tokens.shape, column, padding_slot, no_token, float(rate)
    grid = (ceil_div(len(samples), _THREADS),)
    kernel("judge_drafts").launch(grid, _THREADS, going_on, gained, accepted, *inputs, *numbers)
    return going_on
