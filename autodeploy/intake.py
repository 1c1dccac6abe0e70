"""Validate and tokenize what a user asks for, so that nothing invalid reaches the engine."""

import hashlib
import itertools
import operator
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from reprlib import repr as brief
from typing import Any

from autodeploy.chat import render_chat
from autodeploy.detokenizer import Detokenizer
from autodeploy.errors import RequestError
from autodeploy.grammar import Grammars
from autodeploy.job import Completion, Job
from autodeploy.outputs import CompletionOutput, RequestOutput
from autodeploy.sampling_params import SamplingParams
from autodeploy.scheduling.request import Request
from autodeploy.scheduling.scheduler import Scheduler

Prompt = str | Sequence[int]


class Intake:
    def __init__(
        self, tokenizer: Any, generation_config: dict[str, Any], vocab_size: int, max_seq_len: int, scheduler: Scheduler
    ) -> None:
        self.tokenizer, self.vocab_size, self.max_seq_len = tokenizer, vocab_size, max_seq_len
        self._generation_config, self._check_fits = generation_config, scheduler.check
        ends = generation_config.get("eos_token_id")
        if ends is None:
            ends = getattr(tokenizer, "eos_token_id", None)
        self._ends = {end for end in (ends if isinstance(ends, list) else [ends]) if end in range(vocab_size)}
        self._ids = itertools.count()
        self.grammars = Grammars(tokenizer, vocab_size, self._ends)

    def prepare(self, prompt: Prompt, params: SamplingParams | None = None, special_tokens: bool = True) -> Job:
        if isinstance(prompt, str):
            if not prompt:
                raise RequestError("The prompt is empty. Give at least one token.")
            return self._job(prompt, self._encode_prompt(prompt, special_tokens), params)
        try:
            if isinstance(prompt, bytes | Mapping):
                raise TypeError
            tokens = list(map(operator.index, prompt))
        except TypeError:
            raise RequestError(f"A prompt must be a string or a list of token ids, not {brief(prompt)}.") from None
        return self._job(None, tokens, params)

    def prepare_chat(
        self,
        messages: Sequence[Any],
        params: SamplingParams | None = None,
        tools: Sequence[Any] | None = None,
        **template_options: Any,
    ) -> Job:
        text = render_chat(self.need_tokenizer("A chat"), messages, tools, **template_options)
        # The template writes any beginning-of-sequence token itself.
        return self._job(text, self._encode_prompt(text, special_tokens=False), params)

    def need_tokenizer(self, what: str) -> Any:
        if self.tokenizer is None:
            raise RequestError(f"{what} needs the tokenizer. Use token ids, or unset skip_tokenizer_init.")
        return self.tokenizer

    def encode(self, text: str, special_tokens: bool) -> list[int]:
        tokenizer = self.need_tokenizer("A text prompt")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The prompt is not valid Unicode at character {error.start}. Repair it.") from None
        return tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        self._check_ids("tokens", tokens)
        return self.need_tokenizer("Decoding").decode(tokens, clean_up_tokenization_spaces=False)

    def _encode_prompt(self, text: str, special_tokens: bool) -> list[int]:
        # Tokenising megabytes only to refuse them would take seconds.
        if len(text) > self.max_seq_len and len(text) > self.max_seq_len * self._longest_token:
            raise RequestError(
                f"The prompt's {len(text)} characters exceed max_seq_len, {self.max_seq_len} tokens. "
                "Shorten the prompt, or raise max_seq_len."
            )
        return self.encode(text, special_tokens)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.need_tokenizer("A text prompt").get_vocab()))

    def _job(self, text: str | None, tokens: list[int], asked: SamplingParams | None) -> Job:
        if not isinstance(asked := SamplingParams() if asked is None else asked, SamplingParams):
            raise RequestError(f"params must be SamplingParams, not {brief(asked)}.")
        self._check(tokens, asked)
        params = asked.with_defaults(self._generation_config)
        number = next(self._ids)
        completions = [self._completion(tokens, params, index, number) for index in range(params.n)]
        self._check_fits(completions[0].request)
        scores: Any = None if params.prompt_logprobs is None else [None]
        return Job(RequestOutput(str(number), text, tokens, scores, [each.output for each in completions]), completions)

    def _check(self, tokens: list[int], params: SamplingParams) -> None:
        if not tokens:
            raise RequestError("The prompt is empty. Give at least one token.")
        self._check_ids("The prompt", (min(tokens), max(tokens)))
        self._check_ids("stop_token_ids", params.stop_token_ids)
        self._check_ids("logit_bias", params.logit_bias or ())
        if params.stop:
            self.need_tokenizer("A stop string")
        if len(tokens) + (wanted := params.max_tokens or params.min_tokens or 1) > self.max_seq_len:
            raise RequestError(
                f"The prompt's {len(tokens)} tokens and {wanted} new ones exceed max_seq_len, {self.max_seq_len}. "
                "Shorten the prompt, lower max_tokens, or raise max_seq_len."
            )

    def _check_ids(self, where: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{where} has the token id {token}. Valid ids are 0 to {self.vocab_size - 1}.")

    def _completion(self, tokens: list[int], params: SamplingParams, index: int, group: int) -> Completion:
        named = frozenset(params.stop_token_ids)
        stops = named if params.ignore_eos else named | self._ends
        request = Request(
            id=next(self._ids),
            tokens=tokens,
            params=replace(params, seed=_seed(params.seed, index), stop_token_ids=tuple(stops)),
            max_len=min(len(tokens) + (params.max_tokens or self.max_seq_len), self.max_seq_len),
            stop_tokens=stops,
            prompt_top=None if index else params.prompt_logprobs,
            group=group if params.n > 1 else None,
        )
        output = CompletionOutput(index, logprobs=None if params.logprobs is None else [])
        detokenizer = None if self.tokenizer is None else Detokenizer(self.tokenizer, tokens, params)
        return Completion(request, output, detokenizer, named, self.grammars.matcher(params))


def _seed(given: int | None, index: int) -> int:
    """63 bits. Hashed, so that seed 7's second sequence is not seed 8's first."""
    if given is None:
        return secrets.randbits(63)
    return int.from_bytes(hashlib.blake2b(f"{given:x} {index}".encode(), digest_size=8).digest()) >> 1
