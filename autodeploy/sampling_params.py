"""How one request is sampled and when it ends."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any, Self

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
            raise _invalid("structured_outputs", f"given exactly one of {', '.join(values)}", given)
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


Check = Callable[[str, Any], Any]  # takes a value's name and the value; returns it as a plain Python value


def _invalid(name: str, wanted: str, value: Any) -> RequestError:
    return RequestError(f"{name} must be {wanted}, not {brief(value)}.")


def _integer(least: int | None = None) -> Check:
    def check(name: str, value: Any) -> int:
        is_integer = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
        if not is_integer or (least is not None and value < least):
            raise _invalid(name, "an integer" if least is None else f"an integer of at least {least}", value)
        return int(value)

    return check


def _number(least: float, most: float, wanted: str = "") -> Check:
    def check(name: str, value: Any) -> float:
        is_number = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
        # As a Python number, since numpy would round the bounds to the value's own precision.
        if not is_number or not least <= (value if isinstance(value, int) else float(value)) <= most:
            raise _invalid(name, wanted or f"a number from {least} to {most}", value)
        return float(value)

    return check


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool) and getattr(value, "dtype", None) != "bool":  # the latter is numpy's
        raise _invalid(name, "True or False", value)
    return bool(value)


def _items(name: str, value: Any, wanted: str) -> tuple[Any, ...]:
    if not isinstance(value, str | bytes | Mapping):
        with suppress(TypeError):
            return tuple(value)
    raise _invalid(name, wanted, value)


def _strings(name: str, value: Any) -> tuple[str, ...]:
    wanted = "a non-empty string or a list of them"
    strings = (value,) if isinstance(value, str) else _items(name, value, wanted)
    if not all(isinstance(string, str) and string for string in strings):
        raise _invalid(name, wanted, value)
    return strings


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(_count(f"Each id in {name}", token) for token in _items(name, value, "a list of token ids"))


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _invalid(name, "a mapping from token id to bias", value)
    # JSON can only spell a key as a string.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in value]
    biases = [_bias(f"Each value in {name}", bias) for bias in value.values()]
    return dict(zip(_token_ids(name, keys), biases, strict=True))


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or any("\ud800" <= character <= "\udfff" for character in value):
        raise _invalid(name, "a string of valid Unicode", value)
    return value


def _schema(name: str, value: Any) -> str:
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(schema := json.loads(value) if isinstance(value, str) else value, Mapping):
            return json.dumps(dict(schema), allow_nan=False)
    raise _invalid(name, "a JSON schema, as a dict or as text", value)


def _choices(name: str, value: Any) -> tuple[str, ...]:
    wanted = "a non-empty list of strings"
    if not (choices := _items(name, value, wanted)):
        raise _invalid(name, wanted, value)
    return tuple(_text(f"Each of {name}", choice) for choice in choices)


def _structure(name: str, value: Any) -> StructuredOutputsParams:
    if isinstance(value, Mapping) and value.keys() <= _STRUCTURE_CHECKS.keys():
        return StructuredOutputsParams(**value)
    if not isinstance(value, StructuredOutputsParams):
        raise _invalid(name, f"StructuredOutputsParams or a dict with one of {', '.join(_STRUCTURE_CHECKS)}", value)
    return value


_STRUCTURE_CHECKS: dict[str, Check] = {
    "json": _schema,
    "json_object": _flag,
    "regex": _text,
    "choice": _choices,
    "grammar": _text,
}
_count = _integer(0)
_bias = _number(-100, 100)
_CHECKS: dict[str, Check] = {
    "max_tokens": _integer(1),
    "min_tokens": _count,
    "temperature": _number(0, sys.float_info.max, "a finite number of at least 0"),
    "top_p": _number(0, 1),
    "top_k": _integer(-1),
    "min_p": _number(0, 1),
    "seed": _integer(),
    "n": _integer(1),
    "stop": _strings,
    "stop_token_ids": _token_ids,
    "ignore_eos": _flag,
    "logprobs": _count,
    "prompt_logprobs": _count,
    "repetition_penalty": _number(sys.float_info.min, sys.float_info.max, "a finite number above 0"),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "logit_bias": _biases,
    "skip_special_tokens": _flag,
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
