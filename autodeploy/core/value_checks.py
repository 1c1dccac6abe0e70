"""Checks of the values in a request's fields. Each raises a RequestError that starts with the field's name."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any

from autodeploy.errors import RequestError

Check = Callable[[str, Any], Any]  # takes a value's name and the value; returns it as a plain Python value


def invalid(name: str, wanted: str, value: Any) -> RequestError:
    return RequestError(f"{name} must be {wanted}, not {brief(value)}.")


def integer(least: int | None = None) -> Check:
    def check(name: str, value: Any) -> int:
        is_integer = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
        if not is_integer or (least is not None and value < least):
            raise invalid(name, "an integer" if least is None else f"an integer of at least {least}", value)
        return int(value)

    return check


def number(least: float, most: float, wanted: str = "") -> Check:
    def check(name: str, value: Any) -> float:
        is_number = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
        # As a Python number, since numpy would round the bounds to the value's own precision.
        if not is_number or not least <= (value if isinstance(value, int) else float(value)) <= most:
            raise invalid(name, wanted or f"a number from {least} to {most}", value)
        return float(value)

    return check


count = integer(0)
_bias = number(-100, 100)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool) and getattr(value, "dtype", None) != "bool":  # the latter is numpy's
        raise invalid(name, "True or False", value)
    return bool(value)


def strings(name: str, value: Any) -> tuple[str, ...]:
    wanted = "a non-empty string or a list of them"
    given = (value,) if isinstance(value, str) else _items(name, value, wanted)
    if not all(isinstance(string, str) and string for string in given):
        raise invalid(name, wanted, value)
    return tuple(map(_plain, given))


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(count(f"Each id in {name}", token) for token in _items(name, value, "a list of token ids"))


def biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise invalid(name, "a mapping from token id to bias", value)
    # JSON can only spell a key as a string.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in value]
    amounts = [_bias(f"Each value in {name}", bias) for bias in value.values()]
    return dict(zip(token_ids(name, keys), amounts, strict=True))


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or any("\ud800" <= character <= "\udfff" for character in value):
        raise invalid(name, "a string of valid Unicode", value)
    return _plain(value)


def schema(name: str, value: Any) -> str:
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(rules := json.loads(value) if isinstance(value, str) else value, Mapping):
            return json.dumps(dict(rules), allow_nan=False)
    raise invalid(name, "a JSON schema, as a dict or as text", value)


def choices(name: str, value: Any) -> tuple[str, ...]:
    wanted = "a non-empty list of strings"
    if not (given := _items(name, value, wanted)):
        raise invalid(name, wanted, value)
    return tuple(text(f"Each of {name}", choice) for choice in given)


def _items(name: str, value: Any, wanted: str) -> tuple[Any, ...]:
    if not isinstance(value, str | bytes | Mapping):
        with suppress(TypeError):
            return tuple(value)
    raise invalid(name, wanted, value)


def _plain(string: str) -> str:
    """Not a subclass, such as an enum's member, which another process may be unable to import."""
    return str.__str__(string)
