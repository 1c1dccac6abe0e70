"""Validate and tokenize what a user asks for, so that nothing invalid reaches the engine."""

import hashlib
import itertools
import secrets
from collections import abc
from dataclasses import replace
from functools import cached_property
from reprlib import repr as brief
from typing import Any

from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine.request import Completion, Request
from autodeploy.errors import RequestError
from autodeploy.scheduling.scheduler import Scheduler
from autodeploy.scheduling.sequence import Sequence
from autodeploy.text.chat import render_chat
from autodeploy.text.detokenizer import Detokenizer
from autodeploy.text.grammar import Grammars
from autodeploy.text.prompts import Prompt, check_ids, check_text, need_tokenizer, token_ids


class Intake:
    def __init__(
        self,
        tokenizer: Any,
        generation_config: dict[str, Any],
        vocab_size: int,
        max_seq_len: int,
        scheduler: Scheduler | None,  # None for a model that only encodes
    ) -> None:
        self.tokenizer, self.vocab_size, self.max_seq_len = tokenizer, vocab_size, max_seq_len
        self._generation_config, self._scheduler = generation_config, scheduler
        ends = generation_config.get("eos_token_id")
        if ends is None:
            ends = getattr(tokenizer, "eos_token_id", None)
        listed: list[Any] = ends if isinstance(ends, list) else [ends]
        self._ends: set[int] = {end for end in listed if end in range(vocab_size)}
        self._ids = itertools.count()
        self.grammars = Grammars(tokenizer if scheduler else None, vocab_size, self._ends)

    def prepare(self, prompt: Prompt, params: SamplingParams | None = None, special_tokens: bool = True) -> Request:
        if isinstance(prompt, str):
            if not prompt:
                raise RequestError("The prompt is empty. Give at least one token.")
            return self._request(prompt, self._encode_prompt(prompt, special_tokens), params)
        return self._request(None, token_ids(prompt, self.vocab_size), params)

    def prepare_chat(
        self,
        messages: abc.Sequence[Any],
        params: SamplingParams | None = None,
        tools: abc.Sequence[Any] | None = None,
        special_tokens: bool = False,  # the template writes any beginning-of-sequence token itself
        **template_options: Any,
    ) -> Request:
        text = render_chat(need_tokenizer(self.tokenizer, "A chat"), messages, tools, **template_options)
        return self._request(text, self._encode_prompt(text, special_tokens), params)

    @property
    def generates(self) -> bool:
        return self._scheduler is not None

    def encode(self, text: str, special_tokens: bool) -> list[int]:
        check_text(text)
        tokenizer = need_tokenizer(self.tokenizer, "A text prompt")
        return tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        check_ids("tokens", tokens, self.vocab_size)
        return need_tokenizer(self.tokenizer, "Decoding").decode(tokens, clean_up_tokenization_spaces=False)

    def _encode_prompt(self, text: str, special_tokens: bool) -> list[int]:
        # Tokenising megabytes only to refuse them would take seconds.
        if len(text) > self.max_seq_len and len(text) > self.max_seq_len * self._longest_token:
            raise RequestError(
                f"The prompt's {len(text)} characters exceed max_seq_len, {self.max_seq_len} tokens. "
                "Shorten the prompt, or raise max_seq_len."
            )
        return token_ids(self.encode(text, special_tokens), self.vocab_size)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, need_tokenizer(self.tokenizer, "A text prompt").get_vocab()))

    def _request(self, text: str | None, tokens: list[int], asked: SamplingParams | None) -> Request:
        if self._scheduler is None:
            raise RequestError("This model does not generate text. Use it to embed, classify or rerank.")
        if not isinstance(asked := SamplingParams() if asked is None else asked, SamplingParams):
            raise RequestError(f"params must be SamplingParams, not {brief(asked)}.")
        self._check(tokens, asked)
        params = asked.with_defaults(self._generation_config)
        number = next(self._ids)
        completions = [self._completion(tokens, params, index, number) for index in range(params.n)]
        self._scheduler.check(completions[0].sequence)
        scores: Any = None if params.prompt_logprobs is None else [None]
        return Request(
            RequestOutput(str(number), text, tokens, scores, [each.output for each in completions]), completions
        )

    def _check(self, tokens: list[int], params: SamplingParams) -> None:
        check_ids("stop_token_ids", params.stop_token_ids, self.vocab_size)
        check_ids("logit_bias", params.logit_bias or (), self.vocab_size)
        if params.stop:
            need_tokenizer(self.tokenizer, "A stop string")
        if len(tokens) + (wanted := params.max_tokens or params.min_tokens or 1) > self.max_seq_len:
            raise RequestError(
                f"The prompt's {len(tokens)} tokens and {wanted} new ones exceed max_seq_len, {self.max_seq_len}. "
                "Shorten the prompt, lower max_tokens, or raise max_seq_len."
            )

    def _completion(self, tokens: list[int], params: SamplingParams, index: int, group: int) -> Completion:
        named = frozenset(params.stop_token_ids)
        stops = named if params.ignore_eos else named | self._ends
        sequence = Sequence(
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
        return Completion(sequence, output, detokenizer, named, self.grammars.matcher(params))


def _seed(given: int | None, index: int) -> int:
    """63 bits. Hashed, so that seed 7's second sequence is not seed 8's first."""
    if given is None:
        return secrets.randbits(63)
    return int.from_bytes(hashlib.blake2b(f"{given:x} {index}".encode(), digest_size=8).digest()) >> 1
