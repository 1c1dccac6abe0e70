"""Structured output: which tokens may come next, according to llguidance."""

import copy
import json
import logging
import os
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from autodeploy.core.sampling_params import SamplingParams, StructuredOutputsParams
from autodeploy.errors import RequestError
from autodeploy.text.conversation.markers import markers_of
from autodeploy.text.json_schema import styled

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("autodeploy")

_CACHED_GRAMMARS = 32
_SMALL_GRAMMAR = 1024  # characters
_TRIAL_CPU_SECONDS = 60  # A busy host changes nothing, and 512 ordinary tools take about one.
# With a quarter of the usual stack, to leave a margin. The byte tokenizer lacks the tokens that a grammar may name.
_TRIAL = rf"""
import os, re, resource, sys, threading
from llguidance import LLMatcher, LLTokenizer

def build(grammar):
    LLMatcher.validate_grammar(grammar)
    LLMatcher(LLTokenizer("byte"), re.sub(r"<\[[\d,]+\]>", "<[256]>", grammar), log_level=0).compute_bitmask()

os.nice(10)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({_TRIAL_CPU_SECONDS}, {_TRIAL_CPU_SECONDS}))
threading.stack_size(2 << 20)
threading.Thread(target=build, args=[sys.stdin.buffer.read().decode()]).start()
"""


class Matcher(ABC):
    """What one sequence may write next."""

    mask_words: int  # A mask has this many words of 32 bits.

    @abstractmethod
    def advance(self, token: int) -> bool:
        """Take a sampled token. True if that completes the output."""

    @classmethod
    @abstractmethod
    def fill(cls, rows: NDArray[np.int32], matchers: Mapping[int, Self]) -> None:
        """In the row that each key names, set a bit for each token that may come next."""

    @property
    @abstractmethod
    def error(self) -> RequestError | None:
        """Why no token may."""


class GrammarMatcher(Matcher):
    """Where one sequence is in its grammar."""

    def __init__(self, state: "LLMatcher", mask_words: int, spellings: Mapping[int, list[int]]) -> None:
        """`spellings` has, for each marker token, ordinary tokens with the same text."""
        self.state = state
        self.mask_words = mask_words
        self.spellings = spellings

    def advance(self, token: int) -> bool:
        if token in self.spellings and not self.state.validate_tokens([token]):
            # Where a grammar dictates a marker's text, llguidance asks for the token and then takes only the text.
            return self.state.consume_tokens(self.spellings[token]) and self.state.is_stopped()
        return self.state.consume_token(token) and self.state.is_stopped()

    @classmethod
    def fill(cls, rows: NDArray[np.int32], matchers: Mapping[int, Self]) -> None:
        from llguidance.numpy import fill_next_token_bitmask_par

        fill_next_token_bitmask_par(_threads(), [(matcher.state, row) for row, matcher in matchers.items()], rows)

    @property
    def error(self) -> RequestError | None:
        if not self.state.is_error():
            return None
        cause = self.state.get_error().strip()[:500]
        return RequestError(f"The output cannot be held to this schema, regex or grammar ({cause}). Change it.")


def masks(matchers: list[Matcher]) -> NDArray[np.int32]:
    """A row for each matcher, with a bit set for each token that it allows next. Check their errors afterwards."""
    # A grammar's mask is the wider one if the tokenizer has more tokens than the model.
    rows = np.zeros((len(matchers), max(matcher.mask_words for matcher in matchers)), np.int32)
    for kind in {type(matcher) for matcher in matchers}:
        kind.fill(rows, {row: matcher for row, matcher in enumerate(matchers) if type(matcher) is kind})
    return rows


@cache
def _threads() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor()


class Grammars:
    """Compiles grammars for one tokenizer. Any thread may use it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase | None", vocab_size: int, ends: set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._ends = sorted(ends)
        self._vocabulary: LLTokenizer | None = None
        self._spellings: dict[int, list[int]] = {}
        self._unusable = (
            "" if tokenizer is not None else "Structured output needs the tokenizer. Unset skip_tokenizer_init."
        )
        self._indexing = threading.Lock()
        self._copying = threading.Lock()
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def vocabulary(self) -> "LLTokenizer | None":
        """The bytes of every token, if this tokenizer can tell. The first call takes about a second."""
        with self._indexing:
            if self._vocabulary is None and self._tokenizer is not None and not self._unusable:
                try:
                    self._vocabulary = self._index(self._tokenizer)
                except ValueError as error:
                    self._unusable = f"Structured output does not work with this model's tokenizer: {error}"
            return self._vocabulary

    def matcher(self, params: SamplingParams) -> GrammarMatcher | None:
        if params.structured_outputs is None:
            return None
        compiled = self._compiled(params.structured_outputs)
        with self._copying:
            return GrammarMatcher(compiled.state.deep_copy(), compiled.mask_words, compiled.spellings)

    def _index(self, tokenizer: "PreTrainedTokenizerBase") -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("it is written in Python, and llguidance reads only those of the tokenizers library")
        backend = copy.copy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        # A grammar's free text never holds a special token, so a grammar can tell where any marker is.
        markers = markers_of(tokenizer)
        description = json.loads(backend.to_str())
        for added in description["added_tokens"]:
            added["special"] |= added["id"] in markers.texts
        size = max(self._vocab_size, len(tokenizer))
        vocabulary = LLTokenizer(json.dumps(description), size, self._ends or tokenizer.eos_token_id)
        others = {token: text for token, text in markers.texts.items() if token not in self._ends}
        self._spellings = {token: vocabulary.greedy_tokenize(text) for token, text in others.items()}
        return vocabulary

    def _compile(self, wanted: StructuredOutputsParams) -> GrammarMatcher:
        if (vocabulary := self.vocabulary()) is None:
            raise RequestError(self._unusable)
        from llguidance import LLMatcher, LLParserLimits

        grammar = as_lark(wanted)
        markers = markers_of(self._tokenizer)
        if markers.found_in(grammar.replace("\\", "")) & markers.special:
            # Asked for the text of a special token, llguidance would force that token, which the output skips.
            grammar = f'%llguidance {{"no_forcing": true}}\n{grammar}'
        try_compiling(grammar)
        state = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher = GrammarMatcher(state, -(-vocabulary.vocab_size // 32), self._spellings)
        state.compute_bitmask()  # some faults show only now
        if fault := matcher.error:
            raise fault
        for warning in state.get_grammar_warnings():
            log.warning("A part of a schema that is not strict is not enforced: %.200r", warning)
        return matcher


def try_compiling(grammar: str) -> None:
    """A long chain of references overflows llguidance's stack and ends its process. Some patterns take minutes."""
    if len(grammar) > _SMALL_GRAMMAR and not _compiles_elsewhere(grammar):
        raise RequestError("The schema, regex or grammar is too large or too deep to compile. Simplify it.")


@lru_cache(_CACHED_GRAMMARS)
def _compiles_elsewhere(grammar: str) -> bool:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-c", _TRIAL]
    return subprocess.run(command, input=grammar.encode(), env=environment, capture_output=True).returncode == 0


def as_lark(wanted: StructuredOutputsParams) -> str:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if wanted.regex is not None:
        return f"start: /{regex_to_lark(wanted.regex, '')}/" if wanted.regex else 'start: ""'
    if wanted.choice is not None:
        return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in wanted.choice)
    try:
        if wanted.grammar is not None:
            return any_to_lark(wanted.grammar)
        schema = json.loads(str(wanted.json or '{"type": "object"}'))
    except Exception as error:  # the reader of GBNF raises this bare class
        raise RequestError(f"The schema, regex or grammar cannot be read ({error}). Repair it.") from None
    return f"start: %json {json.dumps(styled(schema) if isinstance(schema, dict) else schema)}"
