"""Guess that a sequence goes on as it did the last time that it ended this way."""

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op

LONGEST_MATCH = 24  # Longer matches count as this long, which bounds the work on a text that repeats itself.
_THREADS = 1024


@op()
def continue_suffix(history: Tensor, slots: Tensor, ends: Tensor, count: int) -> Tensor:
    """The `count` tokens that follow the best earlier match of the end of each `history[slots[i], : ends[i] + 1]`.

    The best match is the longest, and of those the latest. A continuation that reaches the end goes on with its own
    start, as a periodic text would. With no match, the last token repeats.
    """
    drafts = history.new_empty(len(slots), count)
    for row, (slot, end) in enumerate(zip(slots.tolist(), ends.tolist(), strict=True)):
        tokens = history[slot, : end + 1]
        matching = torch.ones(end, dtype=torch.bool, device=history.device)  # Entry j is for a match that ends at j.
        best = end - 1
        for back in range(min(LONGEST_MATCH, end)):
            matching[:back] = False
            matching[back:] &= tokens[: end - back] == tokens[end - back]
            if not matching.any():
                break
            best = int(matching.nonzero()[-1])
        drafts[row] = tokens[best + 1 + torch.arange(count, device=history.device) % (end - best)]
    return drafts


@fake(continue_suffix)
def _(history: Tensor, slots: Tensor, ends: Tensor, count: int) -> Tensor:
    return history.new_empty(len(slots), count)


@cuda(continue_suffix)
def _(history: Tensor, slots: Tensor, ends: Tensor, count: int) -> Tensor:
    drafts = history.new_empty(len(slots), count)
    arguments = drafts, history, history.stride(0), slots.contiguous(), ends.contiguous(), count
    kernel("continue_suffix", LONGEST_MATCH=LONGEST_MATCH).launch((len(slots),), _THREADS, *arguments)
    return drafts
