"""The checks that every prompt passes, whether it is to be continued or encoded."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from numbers import Integral
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any

import numpy as np

from autodeploy.errors import RequestError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = str | Sequence[int]
PromptOrDict = Prompt | Mapping[str, Any]


def as_list(prompts: PromptOrDict | Sequence[PromptOrDict]) -> list[Any]:
    """One prompt or many, as many."""
    if isinstance(prompts, bytes) or not isinstance(prompts, Iterable):
        raise RequestError(f"prompts must be a string, or a list of strings or of token ids, not {brief(prompts)}.")
    items: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


@contextmanager
def numbered(index: int, count: int) -> Iterator[None]:
    """Makes a refusal say which of several prompts it is about."""
    try:
        yield
    except RequestError as error:
        if count > 1:
            error.args = (f"Prompt {index}: {error}",)
        raise


def token_ids(prompt: Any, vocab_size: int) -> "array[int]":
    """As unsigned integers of 32 bits."""
    try:
        if isinstance(prompt, bytes | bytearray | Mapping):
            raise TypeError
        # An array checks every id at the speed of C, which matters for a long prompt that is nearly all cached.
        ids = _packed(prompt)
    except (TypeError, OverflowError):
        given = f"the {type(prompt).__name__} {brief(prompt)}"
        raise RequestError(f"A prompt must be a string or a list of token ids, not {given}.") from None
    if not ids:
        raise RequestError("The prompt is empty. Give at least one token.")
    view = np.asarray(ids)
    check_ids("The prompt", (int(view.min()), int(view.max())), vocab_size)
    return ids if ids.typecode == "I" else array("I", ids)


def _packed(ids: Any) -> "array[int]":
    if isinstance(ids, list):
        with suppress(OverflowError):
            return array("I", ids)  # This is three times as quick, but cannot hold a bad id for the error to name.
    return array("q", ids)


def check_ids(where: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            cause = f"{where} has the token id {token}, which is out of vocabulary ({vocab_size} tokens)."
            message = f"{cause} Valid ids are 0 to {vocab_size - 1}."
            raise RequestError(message, param=where if where.isidentifier() else None)


def utf8_length(text: str) -> int:
    """A copy of megabytes holds the GIL, and `isascii` only reads a flag."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def check_text(text: str) -> None:
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The prompt is not valid Unicode at character {error.start}. Repair it.") from None


def need_tokenizer(tokenizer: "PreTrainedTokenizerBase | None", what: str) -> "PreTrainedTokenizerBase":
    if tokenizer is None:
        raise RequestError(f"{what} needs the tokenizer. Use token ids, or unset skip_tokenizer_init.")
    return tokenizer
