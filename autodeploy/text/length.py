"""Find out cheaply that a text is too long, and say so in words that clients know."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from autodeploy.core.abandon import stop_if_abandoned
from autodeploy.errors import ContextLengthError, RequestError
from autodeploy.text.prompts import utf8_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Side = Literal["left", "right"]  # the one that truncation takes tokens from


class Cut(NamedTuple):
    """A prompt is cut to so many tokens. -1 is all that the context has room for."""

    tokens: int
    side: Side


_PIECE_CHARACTERS = 16 << 10
_SEAM_TOKENS = 128  # more than a cut between two pieces adds to their count
_USUAL_BYTES = 6  # for each token: prose has about four
_MOST_CHARACTERS = 32  # for each token
_ALWAYS_CHARACTERS = 1 << 20


def leading_part(tokenizer: "PreTrainedTokenizerBase", text: str, limit: int, side: Side = "right") -> str:
    """The text, or if it is far over `limit` tokens, only enough of it to hold more than that.

    A tokenizer cannot be interrupted, and takes 150 bytes and a microsecond for each byte of text. So a text that
    looks too long is first counted in pieces, from its start, or from its end if `side` is left.
    """
    if len(text) <= _PIECE_CHARACTERS or utf8_length(text) <= _USUAL_BYTES * limit:
        return text
    count = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        stop_if_abandoned()
        if start > max(_ALWAYS_CHARACTERS, _MOST_CHARACTERS * limit):
            raise RequestError(f"A text of {len(text)} characters is too long to tokenize. Shorten it.")
        end = min(start + _PIECE_CHARACTERS, len(text))
        piece = text[start:end] if side == "right" else text[len(text) - end : len(text) - start]
        count += max(len(tokenizer.encode(piece, add_special_tokens=False, verbose=False)) - _SEAM_TOKENS, 0)
        if count > limit:
            return text[:end] if side == "right" else text[len(text) - end :]
    return text


def too_long(limit: int, tokens: int, rest: str, exactly: bool = True) -> ContextLengthError:
    """LiteLLM and LangChain fall back to another model when they see OpenAI's code, or its opening words."""
    requested = f"However, you requested {'' if exactly else 'at least '}{tokens} tokens."
    return ContextLengthError(
        f"This model's maximum context length is {limit} tokens. {requested} {rest}", tokens, limit
    )
