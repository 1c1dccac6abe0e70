"""A model as lm-eval sees it. Our engine and transformers share this, so that both are asked exactly the same."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm.auto import tqdm

from autodeploy.core.sampling_params import SamplingParams
from autodeploy.errors import RequestError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("autodeploy")

Answer = TypeVar("Answer")


class Continuation(NamedTuple):
    tokens: list[int]
    scored: int  # So many of the tokens, at the end, are the continuation.


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool


class Backend(TemplateLM):  # type: ignore[misc]
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_seq_len: int) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self._max_seq_len = max_seq_len

    @abstractmethod
    def likelihoods(self, continuations: list[Continuation]) -> Iterator[tuple[int, Likelihood]]:
        """Each one's index and result, in any order."""

    @abstractmethod
    def texts(self, prompts: list[list[int]], params: list[SamplingParams]) -> Iterator[tuple[int, str]]:
        """Each prompt's index and generated text, in any order."""

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What a text's first token is conditioned on."""
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens is not False, verbose=False)

    def _loglikelihood_tokens(self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any) -> list[Likelihood]:
        lengths = [len(target) for *_, target in requests]
        if (longest := max(lengths, default=0)) + 2 > self._max_seq_len:
            raise RequestError(f"The task scores {longest} tokens at once. Set max_seq_len to {longest + 2} or more.")
        prompts = self._fitted([context + target for _, context, target in requests], [1] * len(requests))
        return _in_order(self.likelihoods(list(map(Continuation, prompts, lengths))), len(prompts))

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        width = self._max_seq_len - 2  # less a token to condition on, and the one that is sampled
        windows: list[Any] = [
            (index, *make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, width, 1)
        ]
        totals = [0.0] * len(requests)
        for (index, *_), likelihood in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += likelihood.logprob
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        params = [_sampling(request.args[1], seed) for seed, request in enumerate(requests)]
        prompts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        prompts = self._fitted(prompts, [each.max_tokens or 1 for each in params])
        return _in_order(self.texts(prompts, params), len(prompts))

    def _fitted(self, prompts: list[list[int]], new_tokens: list[int]) -> list[list[int]]:
        """Like lm-eval's own backends, this cuts the start of a prompt that leaves no room for its new tokens."""
        limit = self._max_seq_len
        if (most := max(new_tokens, default=0)) >= limit:
            raise RequestError(f"The task generates {most} tokens. Raise max_seq_len past that.")
        fitted = [tokens[count - limit :] for tokens, count in zip(prompts, new_tokens, strict=True)]
        if cut := sum(len(short) < len(whole) for short, whole in zip(fitted, prompts, strict=True)):
            log.warning("%d of %d prompts lost their start to fit max_seq_len, %d.", cut, len(prompts), limit)
        return fitted


def _in_order(answers: Iterable[tuple[int, Answer]], count: int) -> list[Answer]:
    by_index = dict(iter(tqdm(answers, total=count, unit="request", disable=None)))
    return [by_index[index] for index in range(count)]


def _sampling(options: dict[str, Any], seed: int) -> SamplingParams:
    fields = dict(normalize_gen_kwargs(options))
    if not fields.pop("do_sample"):
        fields["temperature"] = 0
    if fields.pop("num_beams", 1) != 1:
        raise RequestError("The task asks for beam search, which the engine does not do. Remove num_beams from it.")
    stop = [text for text in fields.pop("until") if text]
    max_tokens = fields.pop("max_gen_toks")
    return SamplingParams(**{"seed": seed, **fields}, stop=stop, max_tokens=max_tokens)
