"""A model's generation settings. Each key that changes transformers' tokens is applied to requests, or refused.

`SamplingParams.with_defaults` reads the keys that are only defaults of its fields. The rest are read here.
"""

import math
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, ValidationError

from autodeploy.core.sampling_params import DEFAULT_KEYS, SamplingParams
from autodeploy.errors import AutoDeployError, CheckpointError, RequestError, UnsupportedModelError

# What our sampler cannot do, each with the value that asks for nothing.
_REFUSED: dict[str, Any] = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "token_healing": False,
    "forced_bos_token_id": None,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "dola_layers": None,
    "watermarking_config": None,
}
# transformers applies these only when it samples.
_REFUSED_WHEN_SAMPLING: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


TokenIds = Annotated[list[int], BeforeValidator(_listed)]
Word = Annotated[list[NonNegativeInt], Field(min_length=1)]


class _Applied(BaseModel):
    """An id may be written as a string, as in "2"."""

    eos_token_id: TokenIds = []
    forced_eos_token_id: TokenIds = []
    suppress_tokens: TokenIds = []
    begin_suppress_tokens: TokenIds = []
    bad_words_ids: list[Word] = []
    sequence_bias: list[tuple[Word, Annotated[float, Field(lt=math.inf)]]] = []
    min_length: NonNegativeInt = 0
    stop_strings: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = []


# These are all the keys that bear on generation, by which they are found among those of a config.json.
KEYS = {"do_sample", *DEFAULT_KEYS, *_Applied.model_fields, *_REFUSED, *_REFUSED_WHEN_SAMPLING}


class GenerationConfig:
    def __init__(self, values: Mapping[str, Any], vocab_size: int) -> None:
        """Raises if the values ask for something that no request could be given."""
        self._values = values
        try:
            applied = _Applied.model_validate(values)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            fault = f"The model's generation settings have {key}: {brief(values[key])}, which is not valid."
            raise CheckpointError(f"{fault} Repair it, or replace it through override_generation_config.") from None
        self._refuse(_REFUSED, UnsupportedModelError)
        if values.get("do_sample") is not False:
            self._refuse(_REFUSED_WHEN_SAMPLING, UnsupportedModelError)
        vocabulary = range(vocab_size)
        self.ends = {token for token in applied.eos_token_id if token in vocabulary}
        self._bias = {token: bias for token, bias in _bias(applied).items() if token in vocabulary}
        self._banned_at_first = {token for token in applied.begin_suppress_tokens if token in vocabulary}
        # transformers gives these the same score, and greedy decoding then takes the lowest.
        self._forced_end = min((token for token in applied.forced_eos_token_id if token in vocabulary), default=None)
        self._min_length = applied.min_length
        self._stop_strings = tuple(applied.stop_strings)

    def filled(self, asked: SamplingParams, prompt_len: int) -> SamplingParams:
        """The request's fields, with the model's defaults, biases and stop strings."""
        # min_length counts the prompt too.
        params = asked.with_defaults({"min_new_tokens": max(0, self._min_length - prompt_len), **self._values})
        if params.temperature:
            self._refuse(_REFUSED_WHEN_SAMPLING, RequestError)
        bias = params.logit_bias or self._bias
        if params.logit_bias and self._bias:
            bias = {**bias, **{token: own + bias.get(token, 0) for token, own in self._bias.items()}}
        return params.unchecked(logit_bias=bias or None, stop=(*params.stop, *self._stop_strings))

    def for_sampler(self, params: SamplingParams, stops: frozenset[int]) -> SamplingParams:
        """The sampler bans its `stop_token_ids` for the first `min_tokens` tokens, and reads nothing else into them."""
        min_tokens = params.min_tokens or 0
        banned = stops if min_tokens else frozenset()
        if not self._banned_at_first <= banned:
            if min_tokens > 1 and banned:
                raise RequestError(_refusal(["begin_suppress_tokens"], "together with a least length"), "min_tokens")
            banned |= self._banned_at_first
            min_tokens = 1
        return params.unchecked(stop_token_ids=tuple(banned), min_tokens=min_tokens)

    def forced_end(self, params: SamplingParams) -> int | None:
        """The token that takes the last place of an output that reaches its limit."""
        if self._forced_end is None or params.ignore_eos or params.structured_outputs or params.filters_tokens:
            return None
        if params.logprobs is not None:
            raise RequestError(_refusal(["forced_eos_token_id"], "together with logprobs"), "logprobs")
        return self._forced_end

    def _refuse(self, idle_values: Mapping[str, Any], error: type[AutoDeployError]) -> None:
        if keys := [key for key, idle in idle_values.items() if self._values.get(key) not in (idle, None, [], {})]:
            raise error(_refusal(keys))


def _bias(applied: _Applied) -> dict[int, float]:
    words = {"bad_words_ids": applied.bad_words_ids, "sequence_bias": [word for word, _ in applied.sequence_bias]}
    if keys := [key for key in words if any(len(word) > 1 for word in words[key])]:
        raise UnsupportedModelError(_refusal(keys, "for words of several tokens"))
    # As in transformers, a bad word cannot be the end of the sequence.
    banned = [token for [token] in applied.bad_words_ids if token not in applied.eos_token_id]
    biases = {token: bias for [token], bias in applied.sequence_bias}
    return biases | dict.fromkeys([*banned, *applied.suppress_tokens], -math.inf)


def _refusal(keys: list[str], condition: str = "") -> str:
    without = ", ".join(f"{key}: null" for key in keys)
    return (
        f"The model's generation settings have {', '.join(keys)}, which transformers applies and we cannot"
        f"{condition and ' ' + condition}. To do without, set override_generation_config to {{{without}}}."
    )
