"""Structured output: which tokens may come next, according to llguidance."""

import json
import threading
from contextlib import suppress
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from autodeploy.errors import RequestError
from autodeploy.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

# Where whitespace is free, a model can spend all its tokens on it.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CACHED_GRAMMARS = 32


class Matcher:
    """Where one sequence is in its grammar."""

    def __init__(self, state: "LLMatcher", mask_words: int) -> None:
        self.state, self.mask_words = state, mask_words

    def advance(self, token: int) -> bool:
        """Take a sampled token. True if that completes the output."""
        return self.state.consume_token(token) and self.state.is_stopped()

    @property
    def error(self) -> RequestError | None:
        if not self.state.is_error():
            return None
        cause = self.state.get_error().strip()[:500]
        return RequestError(f"The output cannot be held to this schema, regex or grammar ({cause}). Change it.")


def masks(matchers: list[Matcher]) -> NDArray[np.int32]:
    """A row for each matcher, with a bit set for each token that it allows next. Check their errors afterwards."""
    from llguidance.numpy import fill_next_token_bitmask_par

    rows = np.zeros((len(matchers), matchers[0].mask_words), np.int32)
    fill_next_token_bitmask_par(_threads(), [(matcher.state, row) for row, matcher in enumerate(matchers)], rows)
    return rows


@cache
def _threads() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor()


class Grammars:
    """Compiles grammars for one tokenizer. Any thread may use it."""

    def __init__(self, tokenizer: Any, vocab_size: int, ends: set[int]) -> None:
        self._tokenizer, self._vocab_size, self._ends = tokenizer, vocab_size, sorted(ends)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def vocabulary(self) -> "LLTokenizer | None":
        """The bytes of every token, if this tokenizer can tell. The first call takes about a second."""
        with suppress(RequestError):
            return self._index()
        return None

    def matcher(self, params: SamplingParams) -> Matcher | None:
        if params.structured_outputs is None:
            return None
        compiled = self._compiled(params.structured_outputs)
        with self._lock:
            return Matcher(compiled.state.deep_copy(), compiled.mask_words)

    def _index(self) -> "LLTokenizer":
        if self._tokenizer is None:
            raise RequestError("Structured output needs the tokenizer. Unset skip_tokenizer_init.")
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._vocabulary is None:
                size = max(self._vocab_size, len(self._tokenizer))
                try:
                    self._vocabulary = from_tokenizer(self._tokenizer, size, self._ends or None)
                except ValueError as error:
                    raise RequestError(f"Structured output does not work with this tokenizer: {error}") from None
            return self._vocabulary

    def _compile(self, wanted: StructuredOutputsParams) -> Matcher:
        vocabulary = self._index()
        from llguidance import LLMatcher, LLParserLimits

        try:
            state = LLMatcher(vocabulary, _grammar(wanted), log_level=0, limits=LLParserLimits(verbose_errors=False))
        except ValueError as error:
            raise RequestError(f"The schema, regex or grammar cannot be read ({error}). Repair it.") from None
        matcher = Matcher(state, -(-vocabulary.vocab_size // 32))
        state.compute_bitmask()  # some faults show only now
        if error := matcher.error:
            raise error
        return matcher


def _grammar(wanted: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher, grammar_from

    if wanted.regex is not None:
        return LLMatcher.grammar_from_regex(wanted.regex)
    if wanted.choice is not None:
        return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in wanted.choice)
    if wanted.grammar is not None:
        return grammar_from("grammar", wanted.grammar)
    return LLMatcher.grammar_from_json_schema(wanted.json or {"type": "object"}, defaults=JSON_STYLE)  # type: ignore[arg-type]
