"""Let an n-gram embedding see the tokens before a token.

transformers finds those by a running maximum over the whole sequence, which hides that it reads only a few places
back. While a model is traced, the same result is spelt with plain shifts, and shifts.py gives those their state.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

_SHIFT = "_shift_right_ignore_eos"


def ngram_swaps(model: nn.Module) -> list[AbstractContextManager[Any]]:
    """Patches for the modules that shift token ids within a document. Any other kind is traced as it is written."""
    examples = {type(part): part for part in model.modules() if hasattr(part, _SHIFT)}
    return [
        patch.object(kind, _SHIFT, _shift_within_document)
        for kind, part in examples.items()
        if kind.__module__.startswith("transformers.") and _means_the_same(getattr(part, _SHIFT), part)
    ]


def _shift_within_document(embedding: Any, history: Tensor, shift: int, **_: Any) -> Tensor:
    """Each token gets the id `shift` places back, or the end-of-text id if a document has ended since.

    `history` has `context_len` ids ahead of the first token. The caller drops their results, so they get none here.
    """
    context = embedding.context_len
    end_of_text = embedding.eos_token_id

    def earlier(places: int) -> Tensor:
        return history[:, context - places : history.shape[1] - places]

    shifted = earlier(shift)
    for places in range(1, shift):
        shifted = torch.where(earlier(places) == end_of_text, end_of_text, shifted)
    return shifted


def _means_the_same(original: Callable[[Tensor, int], Tensor], embedding: Any) -> bool:
    """The method is private to transformers, so it is tried with the ends of documents in every place that matters."""
    context = getattr(embedding, "context_len", None)
    end_of_text = getattr(embedding, "eos_token_id", None)
    if not isinstance(context, int) or not isinstance(end_of_text, int):
        return False
    length = context + 3
    is_end = torch.tensor(list(product([False, True], repeat=length)))
    history = torch.where(is_end, end_of_text, end_of_text + 1 + torch.arange(length))
    return all(
        torch.equal(original(history, shift)[:, context:], _shift_within_document(embedding, history, shift))
        for shift in range(context + 1)
    )
