"""Turn one sequence's tokens into text as they arrive, and find its stop strings."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenizers.decoders import DecodeStream

from autodeploy.core.sampling_params import SamplingParams
from autodeploy.text.conversation.markers import markers_of
from autodeploy.text.syntax.markup import TOKEN_END, TOKEN_START

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BROKEN = "\ufffd"  # what the bytes of an incomplete or invalid character decode to
_WINDOW = 16  # the most tokens that are decoded together


@dataclass(slots=True)
class _Span:
    """Where a token stands in the text that is held back."""

    start: int
    end: int
    in_text: bool
    marker: str | None


class Detokenizer:
    """The text only ever grows: what may yet become a stop string or a whole character is held back.

    `pieces` has what each token released, and then what `finish` did. There, the tokens of `markers` are marked as in
    markup, even those that the text skips.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        prompt_ids: Sequence[int],
        params: SamplingParams,
        markers: Mapping[int, str] | None = None,
    ) -> None:
        self.pieces: list[str] = []
        self._decoder = _Decoder(tokenizer, prompt_ids, params.skip_special_tokens)
        self._markers = markers or {}
        self._stops = params.stop
        self._named = _special_tokens_in(tokenizer, params.stop) if params.skip_special_tokens else {}
        self._tokens_owed = params.min_tokens or 0
        self._text: list[str] = []
        self._held = ""
        self._held_tokens: list[_Span] = []
        self._ended = False

    @property
    def text(self) -> str:
        self._text = ["".join(self._text)]
        return self._text[0]

    def push(self, token: int) -> str | None:
        """Add a token. If it completes a stop string, return that: the text then ends just before it."""
        if self._ended:
            return None
        piece = self._decoder.step(token)
        if not self._stops and token not in self._markers:
            self._text.append(piece)
            self.pieces.append(piece)
            return None
        # A stop string may name a special token that the text skips.
        text = self._held + piece + self._named.get(token, "")
        if spelled := self._named.get(token) or self._markers.get(token):
            length = min(len(spelled), len(text) - len(self._held))
            in_text = bool(piece)
            self._held_tokens.append(_Span(len(text) - length, len(text), in_text, self._markers.get(token)))
        self._tokens_owed -= 1
        if self._tokens_owed < 0 and (match := self._first_stop(text)):
            start, stop = match
            self._release(text, start)
            self._ended = True
            return stop
        safe = min((_start_of_partial(stop, text) for stop in self._stops), default=len(text))
        self._release(text, min([safe, *(span.start for span in self._held_tokens if span.end > safe)]))
        return None

    def finish(self) -> None:
        """Release what was held back, unless a stop string has ended the text."""
        if not self._ended:
            text = self._held + self._decoder.flush()
            self._release(text, len(text))
            self._ended = True

    def _release(self, text: str, count: int) -> None:
        """Give out the first `count` characters, and hold the rest."""
        marked = ""
        done = 0
        while self._held_tokens and self._held_tokens[0].end <= count:
            span = self._held_tokens.pop(0)
            self._text.append(text[done : span.end if span.in_text else span.start])
            marked += text[done : span.start] + (f"{TOKEN_START}{span.marker}{TOKEN_END}" if span.marker else "")
            done = span.end
        self._text.append(text[done:count])
        self.pieces.append(marked + text[done:count])
        self._held = text[count:]
        for span in self._held_tokens:
            span.start -= count
            span.end -= count

    def _first_stop(self, text: str) -> tuple[int, str] | None:
        """The start of the stop string that ends first after the held text, and that string."""
        starts = ((text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops)
        matches = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        return min(matches)[1:] if matches else None


def _special_tokens_in(tokenizer: "PreTrainedTokenizerBase", stops: Sequence[str]) -> dict[int, str]:
    """The special tokens whose whole text is in a stop string."""
    if not stops:
        return {}
    markers = markers_of(tokenizer)
    return {markers.ids[text]: text for stop in stops for text in markers.found_in(stop) & markers.special}


def _start_of_partial(stop: str, text: str) -> int:
    """Where the longest end of `text` that could still grow into `stop` starts."""
    start = max(len(text) - len(stop), -1)
    while (start := text.find(stop[0], start + 1)) >= 0:
        if stop.startswith(text[start:]):
            return start
    return len(text)


class _Decoder:
    """The text that each token adds. That depends on the tokens before it, as a leading space does.

    DecodeStream takes the usual token, which adds whole characters. It cannot flush, and it slows down with every
    token in a row that adds none. Those, and all tokens of a Python tokenizer, are decoded in a short window.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", prompt_ids: Sequence[int], skip_special_tokens: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._skip = skip_special_tokens
        self._restart(prompt_ids)

    def _restart(self, earlier: Sequence[int]) -> None:
        self._context: list[int] = []  # the earlier tokens, back to the start of their last character
        self._pending: list[int] = []  # the tokens since text was last returned
        self._shown = ""  # the start of the text of both, which is not to be returned again
        for token in filter(self._is_visible, reversed(earlier[-_WINDOW:])):
            self._context.insert(0, token)
            self._shown = self._decode(self._context)
            if self._shown[:1] not in ("", _BROKEN):
                break
        can_stream = self._backend is not None and not self._shown.endswith(_BROKEN)
        self._stream = DecodeStream(self._context, self._skip) if can_stream else None

    def step(self, token: int) -> str:
        if self._stream is not None:
            with suppress(Exception):  # it raises this bare class when a token changes earlier text
                if piece := self._stream.step(self._backend, token):
                    self._context = [token]
                    return piece
            self._stream = None
            self._shown = self._decode(self._context)
        if not self._is_visible(token):
            return ""
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        if not text.startswith(self._shown):  # byte fallback breaks a whole run of bytes while one is incomplete
            self._context = []
            self._shown = ""
            text = self._decode(self._pending)
        piece = text[len(self._shown) :]
        if piece and not piece.endswith(_BROKEN):
            self._restart(self._context + self._pending)
            return piece
        # An incomplete character has at most three bytes, so any U+FFFD before those is there to stay.
        piece = piece[: max(len(piece.rstrip(_BROKEN)), len(piece) - 3)]
        self._shown += piece
        if piece or len(self._pending) >= _WINDOW:
            held = len(text) - len(self._shown)
            self._context = (self._context + self._pending)[-_WINDOW:]
            self._pending = []
            text = self._decode(self._context)
            self._shown = text[: len(text) - held]
        return piece

    def flush(self) -> str:
        return "" if self._stream else self._decode(self._context + self._pending)[len(self._shown) :]

    def _decode(self, tokens: list[int]) -> str:
        if self._backend is not None:
            return self._backend.decode(tokens, self._skip)
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skip, clean_up_tokenization_spaces=False)

    def _is_visible(self, token: int) -> bool:
        """False for a skipped special token, and for an id that only pads the model's vocabulary."""
        if self._backend is not None:
            return bool(self._decode([token, token]))  # twice, since a leading space is dropped
        return token < len(self._tokenizer) and not (self._skip and token in self._tokenizer.all_special_ids)
