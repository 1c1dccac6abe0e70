"""How one request is sampled and when it ends."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any, Self

from autodeploy.core import value_checks as checks
from autodeploy.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What the output must be. Exactly one field is set."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema; kept as text
    json_object: bool | None = None  # any JSON object
    regex: str | None = None
    choice: Sequence[str] | None = None  # kept as a tuple
    grammar: str | None = None  # Lark or GBNF

    def __post_init__(self) -> None:
        values = vars(self)
        given = [name for name, value in values.items() if value is not None and value is not False]
        if len(given) != 1:
            raise checks.invalid("structured_outputs", f"given exactly one of {', '.join(values)}", given)
        for name, value in values.items():
            values[name] = _STRUCTURE_CHECKS[name](f"structured_outputs.{name}", value) if name in given else None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """None means unset: the value in the model's generation_config.json, else the neutral one."""

    max_tokens: int | None = None  # unset: up to end-of-sequence or the end of the context
    min_tokens: int | None = None
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 and -1 are off
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: Sequence[str] = ()  # one string or several; kept as a tuple
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the actual one
    prompt_logprobs: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None  # or a dict of its fields

    def __new__(cls, /, *_: Any, **given: Any) -> Self:
        for name in given.keys() - cls.__dataclass_fields__.keys():
            nearest = get_close_matches(name, _CHECKS, n=1)
            remedy = f"Did you mean {nearest[0]}?" if nearest else f"Its fields are {', '.join(_CHECKS)}."
            raise RequestError(f"SamplingParams has no field {name}. {remedy}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        values = vars(self)  # the way past `frozen`
        for name, default in _DEFAULTS.items():
            value = values[name]
            values[name] = default if value is None or value is default else _CHECKS[name](name, value)
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens must be at most max_tokens ({self.max_tokens}), not {self.min_tokens}.")
        if self.min_tokens and self.structured_outputs:
            raise RequestError("min_tokens cannot be set with structured_outputs, which decides where the output ends.")

    def with_defaults(self, generation_config: Mapping[str, Any]) -> Self:
        """A copy with every unset field filled in. Only max_tokens, if the file has none either, stays unset."""
        if generation_config.get("do_sample") is False:
            generation_config = {**generation_config, "temperature": 0.0}
        if self.structured_outputs:
            generation_config = {**generation_config, "min_new_tokens": 0}
        filled = {}
        for name, (key, neutral) in _FROM_GENERATION_CONFIG.items():
            if getattr(self, name) is None:
                value = generation_config.get(key)
                try:
                    filled[name] = neutral if value is None else _CHECKS[name](key, value)
                except RequestError as error:
                    raise RequestError(f"In generation_config.json, {error} Set {name} in the request.") from None
        # A length that the file suggests gives way to one that the request asks for.
        if filled.get("max_tokens") and self.min_tokens:
            filled["max_tokens"] = max(filled["max_tokens"], self.min_tokens)
        if filled.get("min_tokens") and (limit := filled.get("max_tokens", self.max_tokens)):
            filled["min_tokens"] = min(filled["min_tokens"], limit)
        return replace(self, **filled)


def _structure(name: str, value: Any) -> StructuredOutputsParams:
    if isinstance(value, Mapping) and value.keys() <= _STRUCTURE_CHECKS.keys():
        return StructuredOutputsParams(**value)
    if not isinstance(value, StructuredOutputsParams):
        wanted = f"StructuredOutputsParams or a dict with one of {', '.join(_STRUCTURE_CHECKS)}"
        raise checks.invalid(name, wanted, value)
    return value


_STRUCTURE_CHECKS: dict[str, checks.Check] = {
    "json": checks.schema,
    "json_object": checks.flag,
    "regex": checks.text,
    "choice": checks.choices,
    "grammar": checks.text,
}
_CHECKS: dict[str, checks.Check] = {
    "max_tokens": checks.integer(1),
    "min_tokens": checks.count,
    "temperature": checks.number(0, sys.float_info.max, "a finite number of at least 0"),
    "top_p": checks.number(0, 1),
    "top_k": checks.integer(-1),
    "min_p": checks.number(0, 1),
    "seed": checks.integer(),
    "n": checks.integer(1),
    "stop": checks.strings,
    "stop_token_ids": checks.token_ids,
    "ignore_eos": checks.flag,
    "logprobs": checks.count,
    "prompt_logprobs": checks.count,
    "repetition_penalty": checks.number(sys.float_info.min, sys.float_info.max, "a finite number above 0"),
    "presence_penalty": checks.number(-2, 2),
    "frequency_penalty": checks.number(-2, 2),
    "logit_bias": checks.biases,
    "skip_special_tokens": checks.flag,
    "structured_outputs": _structure,
}
_DEFAULTS = {field.name: field.default for field in fields(SamplingParams)}

# field: (its key in generation_config.json, its neutral value)
_FROM_GENERATION_CONFIG: dict[str, tuple[str, Any]] = {
    "max_tokens": ("max_new_tokens", None),
    "min_tokens": ("min_new_tokens", 0),
    "temperature": ("temperature", 1.0),
    "top_p": ("top_p", 1.0),
    "top_k": ("top_k", 0),
    "min_p": ("min_p", 0.0),
    "repetition_penalty": ("repetition_penalty", 1.0),
    "presence_penalty": ("presence_penalty", 0.0),
    "frequency_penalty": ("frequency_penalty", 0.0),
}

# What else in that file changes the tokens of transformers' generate(), with the value that does not.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["top_h", "watermarking_config"]),
}


def not_applied(generation_config: Mapping[str, Any]) -> list[str]:
    """The keys that transformers would act on, and we do not."""
    return [key for key, idle in _NOT_APPLIED.items() if generation_config.get(key) not in (idle, None, [], {})]
