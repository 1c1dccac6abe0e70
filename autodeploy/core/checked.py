"""The types of a request's fields. pydantic checks them, and a refusal becomes one sentence that names the field."""

import json
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from reprlib import repr as brief
from typing import Annotated, Any

from pydantic import Field, ValidationError, ValidationInfo, ValidatorFunctionWrapHandler, WrapValidator

from autodeploy.errors import RequestError


class _Refusal(Exception):
    """Not a ValueError, which pydantic would collect for every bad item of a long list before it gave up."""


class Checked(type):
    """The metaclass of a pydantic dataclass whose None means "the default" and whose errors are RequestErrors."""

    def __call__(cls, /, *arguments: Any, **given: Any) -> Any:
        known = cls.__dataclass_fields__  # type: ignore[attr-defined]
        if arguments:
            raise TypeError(f"{cls.__name__} takes its fields as keywords.")
        for name in given:
            if name not in known:
                shown = name if name.isidentifier() else brief(name)  # A key from a file may hold anything.
                raise RequestError(f"{cls.__name__} has no field {shown}. {cls._remedy(name, list(known))}", name)
        try:
            return super().__call__(**{name: value for name, value in given.items() if value is not None})
        except _Refusal as refusal:
            raise RequestError(*refusal.args) from None
        except ValidationError as invalid:
            # Every field has a `must_be`, so this is the RequestError of a check across fields.
            raise _cause(invalid) from None

    def _remedy(cls, name: str, known: list[str]) -> str:
        if hasattr(cls, "remedy_for") and (remedy := cls.remedy_for(name)):
            return remedy
        nearest = get_close_matches(name, known, n=1)
        return f"Did you mean {nearest[0]}?" if nearest else f"Its fields are {', '.join(known)}."


def must_be(wanted: str, subject: str = "{}", inside: str = "") -> WrapValidator:
    """Words the refusal of the type that it annotates. `subject` speaks of the field, which is `inside` another."""

    def check(value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        try:
            # A number or an array from numpy or torch counts as its Python value.
            return validate(value.tolist() if hasattr(value, "tolist") else value)
        except ValidationError as invalid:
            if isinstance(cause := _cause(invalid), RequestError):
                raise _Refusal(str(cause), cause.param) from None
            name = f"{inside}{info.field_name}"
            raise _Refusal(f"{subject.format(name)} must be {wanted}, not {brief(value)}.", name) from None

    return WrapValidator(check)


def _cause(invalid: ValidationError) -> Exception:
    """What one of our own checks raised, which pydantic has wrapped."""
    return invalid.errors(include_url=False)[0].get("ctx", {}).get("error", invalid)


def as_tuple(items: Any) -> Any:
    """Any collection will do for a list. A string or a mapping is left for its type to refuse."""
    if isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping):
        return tuple(items)
    return items


def one_or_more(strings: str | Sequence[str]) -> Any:
    return (strings,) if isinstance(strings, str) else as_tuple(strings)


def id_from_key(key: Any) -> Any:
    """JSON can only spell a key as a string."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def schema_as_text(schema: Any) -> str:
    try:
        rules = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(rules, Mapping):
            return json.dumps(dict(rules), allow_nan=False)
    except (TypeError, RecursionError):
        pass
    raise ValueError("not a schema")


# Strict, so that True is no number and "3" is no integer.
Integer = Annotated[int, Field(strict=True)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Boolean = Annotated[bool, Field(strict=True)]
# A bound on the length makes pydantic read the string, and so refuse half a surrogate pair.
Text = Annotated[str, Field(strict=True, min_length=0)]
