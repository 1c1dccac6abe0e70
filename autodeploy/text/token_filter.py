"""`allowed_token_ids` and `bad_words`. Like a grammar, they give a mask of the tokens that may come next."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from autodeploy.errors import RequestError
from autodeploy.text.grammar import Matcher

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# From the first tokens of words, to the last tokens that would complete them.
Endings = dict[tuple[int, ...], list[int]]

_CACHED_LISTS = 32


class TokenFilter(Matcher):
    def __init__(self, vocab_size: int, allowed: Collection[int] | None, endings: Endings) -> None:
        self.mask_words = -(-vocab_size // 32)
        is_allowed = np.zeros(32 * self.mask_words, bool)
        is_allowed[slice(vocab_size) if allowed is None else list(allowed)] = True
        self._mask = np.packbits(is_allowed, bitorder="little")
        self._endings = endings
        self._lengths = {len(start) for start in endings}
        self._output: list[int] = []
        self._is_stuck = False

    def advance(self, token: int) -> bool:
        self._output.append(token)
        return False

    @classmethod
    def fill(cls, rows: NDArray[np.int32], matchers: Mapping[int, Self]) -> None:
        for row, matcher in matchers.items():
            matcher._fill(rows[row])

    def _fill(self, row: NDArray[np.int32]) -> None:
        mask = row.view(np.uint8)
        mask[: len(self._mask)] = self._mask
        written = len(self._output)
        for length in self._lengths:
            latest = tuple(self._output[max(written - length, 0) :])
            for token in self._endings.get(latest, ()):
                mask[token // 8] &= 0xFF ^ (1 << token % 8)
        self._is_stuck = not row.any()

    @property
    def error(self) -> RequestError | None:
        if not self._is_stuck:
            return None
        return RequestError("bad_words leaves none of allowed_token_ids. Allow more tokens.", "bad_words")


@lru_cache(_CACHED_LISTS)
def endings_of(words: Sequence[str], tokenizer: "PreTrainedTokenizerBase", vocab_size: int) -> Endings:
    """A word has other tokens after a space than at the start of a line, so both spellings count."""
    endings: Endings = defaultdict(list)
    for word in words:
        for spelling in (word.lstrip() or word, f" {word.lstrip()}" if word.strip() else word):
            tokens = tokenizer.encode(spelling, add_special_tokens=False, verbose=False)
            # The model can never write a token that only its tokenizer has.
            if tokens and tokens[-1] < vocab_size:
                endings[tuple(tokens[:-1])].append(tokens[-1])
    return dict(endings)
