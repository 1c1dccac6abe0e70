"""Structured output: which tokens may come next, according to llguidance."""

import json
import os
import subprocess
import sys
import threading
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from autodeploy.core.sampling_params import SamplingParams, StructuredOutputsParams
from autodeploy.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

# Where whitespace is free, a model can spend all its tokens on it.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CACHED_GRAMMARS = 32
_SMALL_GRAMMAR, _TRIAL_SECONDS = 1024, 10  # the former in characters
# With a quarter of the usual stack, to leave a margin. The byte tokenizer lacks the tokens that a grammar may name.
_TRIAL = r"""
import re, sys, threading
from llguidance import LLMatcher, LLTokenizer

def build(grammar):
    LLMatcher.validate_grammar(grammar)
    LLMatcher(LLTokenizer("byte"), re.sub(r"<\[\d+\]>", "<[256]>", grammar), log_level=0).compute_bitmask()

threading.stack_size(2 << 20)
threading.Thread(target=build, args=[sys.stdin.buffer.read().decode()]).start()
"""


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
        self._unusable = (
            "" if tokenizer is not None else "Structured output needs the tokenizer. Unset skip_tokenizer_init."
        )
        self._indexing, self._copying = threading.Lock(), threading.Lock()
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def vocabulary(self) -> "LLTokenizer | None":
        """The bytes of every token, if this tokenizer can tell. The first call takes about a second."""
        with self._indexing:
            if self._vocabulary is None and not self._unusable:
                from llguidance.hf import from_tokenizer

                size = max(self._vocab_size, len(self._tokenizer))
                try:
                    self._vocabulary = from_tokenizer(self._tokenizer, size, self._ends or None)
                except ValueError as error:
                    self._unusable = f"Structured output does not work with this model's tokenizer: {error}"
            return self._vocabulary

    def matcher(self, params: SamplingParams) -> Matcher | None:
        if params.structured_outputs is None:
            return None
        compiled = self._compiled(params.structured_outputs)
        with self._copying:
            return Matcher(compiled.state.deep_copy(), compiled.mask_words)

    def _compile(self, wanted: StructuredOutputsParams) -> Matcher:
        if (vocabulary := self.vocabulary()) is None:
            raise RequestError(self._unusable)
        from llguidance import LLMatcher, LLParserLimits

        try:
            grammar = _grammar(wanted)
        except ValueError as error:
            raise RequestError(f"The schema, regex or grammar cannot be read ({error}). Repair it.") from None
        if len(grammar) > _SMALL_GRAMMAR:
            _try_elsewhere(grammar)
        state = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher = Matcher(state, -(-vocabulary.vocab_size // 32))
        state.compute_bitmask()  # some faults show only now
        if fault := matcher.error:
            raise fault
        return matcher


def _try_elsewhere(grammar: str) -> None:
    """A long chain of references overflows llguidance's stack and ends its process. Some patterns take minutes."""
    try:
        subprocess.run(
            [sys.executable, "-P", "-c", _TRIAL],
            input=grammar.encode(),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            capture_output=True,
            timeout=_TRIAL_SECONDS,
            check=True,
        )
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError):
        raise RequestError("The schema, regex or grammar is too large or too deep to compile. Simplify it.") from None


def _grammar(wanted: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher, grammar_from

    if wanted.regex is not None:
        return LLMatcher.grammar_from_regex(wanted.regex)
    if wanted.choice is not None:
        return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in wanted.choice)
    if wanted.grammar is not None:
        return grammar_from("grammar", wanted.grammar)
    return LLMatcher.grammar_from_json_schema(wanted.json or {"type": "object"}, defaults=JSON_STYLE)  # type: ignore[arg-type]
