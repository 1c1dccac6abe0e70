"""Keep text from spelling control tokens, with which a user could forge a system turn.

Before a template sees untrusted text, a secret word is put inside all that could be a control token. So each whole one
in the prompt is the template's own. The prompt is then encoded with a tokenizer that knows the control tokens only
under secret names. A prompt with nothing to guard takes the model's own tokenizer, and has transformers' ids.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from tokenizers import AddedToken, Tokenizer

from autodeploy.text.conversation.markers import Markers, any_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")

# Only letters and digits, which no template escapes. Neither reaches a model or a client.
_SECRET = f"q{secrets.token_hex(12)}q"
_ALIAS = f"q{secrets.token_hex(12)}q"  # the start of each secret name


def unguarded(text: str) -> str:
    return text.replace(_SECRET, "")


class ControlTokens:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", markers: Markers, controls: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._ids = {text: markers.ids[text] for text in controls}
        self._whole = any_of(controls)
        self._starts = {text[:length] for text in controls for length in range(1, len(text))}
        self._longest = max(map(len, controls), default=0)
        # The unknown token is also what a tokenizer gives for a character that it lacks.
        self._forbidden = set(self._ids.values()) - {tokenizer.unk_token_id}
        self._normalizer: Any = getattr(self._backend, "normalizer", None)
        added = tokenizer.added_tokens_decoder
        normalized = [text for text, token in self._ids.items() if added[token].normalized and self._normalizer]
        self._normalized = [self._normalize(text).strip("\u2581 ") for text in normalized]

    def guard(self, value: T) -> T:
        """A copy of any JSON value, with each string and key guarded."""
        guarded: Any = value
        if isinstance(value, str):
            guarded = self._guard_text(value)
        elif isinstance(value, Mapping):
            guarded = {self.guard(key): self.guard(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            guarded = type(value)(map(self.guard, value))
        return guarded

    def encode(self, prompt: str, add_special_tokens: bool) -> list[int]:
        """`prompt` was rendered from guarded text."""
        if _SECRET not in prompt:
            return self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False)
        ids = self._encode_whole(prompt) if self._backend else self._encode_between(prompt)
        if add_special_tokens:
            plain, wrapped = (self._tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
            start = wrapped.index(plain[0])
            ids = wrapped[:start] + ids + wrapped[start + len(plain) :]
        return ids

    def _guard_text(self, text: str) -> str:
        pieces = []
        done = 0
        while found := self._whole.search(text, done):  # two tokens may overlap
            pieces += [text[done : found.start() + 1], _SECRET]
            done = found.start() + 1
        # What a template puts after the text could finish a token that starts here.
        end = len(text.rstrip())
        for start in range(max(end - self._longest, done), end):
            if text[start:end] in self._starts:
                pieces += [text[done : start + 1], _SECRET]
                done = start + 1
        guarded = "".join(pieces) + text[done:]
        if self._normalized and text.strip() and any(map(self._normalize(text).__contains__, self._normalized)):
            # Other characters may normalize to a token. Any secret takes the prompt past the model's own tokenizer.
            first = len(text) - len(text.lstrip())
            return guarded[: first + 1] + _SECRET + guarded[first + 1 :]
        return guarded

    def _normalize(self, text: str) -> str:
        return self._normalizer.normalize_str(text.encode(errors="replace").decode())

    def _encode_whole(self, prompt: str) -> list[int]:
        renamed, real_ids = self._renamed
        text = unguarded(self._whole.sub(rf"{_ALIAS}\g<0>", prompt))
        ids = []
        for token in renamed.encode(text, add_special_tokens=False).ids:
            ids += [real_ids[token]] if token in real_ids else self._as_text(token)
        return ids

    def _encode_between(self, prompt: str) -> list[int]:
        """For a tokenizer that is written in Python."""
        ids = []
        for index, part in enumerate(re.split(f"({self._whole.pattern})", prompt)):
            if index % 2:
                ids.append(self._ids[part])
            elif part:
                for token in self._tokenizer.encode(unguarded(part), add_special_tokens=False, verbose=False):
                    ids += self._as_text(token)
        return ids

    def _as_text(self, token: int) -> list[int]:
        """A vocabulary may hold a control token as an ordinary piece too. It is then spelled letter by letter."""
        if token not in self._forbidden:
            return [token]
        text = self._tokenizer.convert_ids_to_tokens(token)
        if self._backend:
            spelled = [piece.id for letter in text for piece in self._backend.model.tokenize(letter)]
        else:
            spelled = [each for letter in text for each in self._tokenizer.encode(letter, add_special_tokens=False)]
        return [each for each in spelled if each not in self._forbidden]

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int, int]]:
        """It shares the vocabulary. Also gives the real id of each of its added tokens."""
        backend = self._backend
        renamed = Tokenizer(backend.model)
        renamed.normalizer = backend.normalizer
        renamed.pre_tokenizer = backend.pre_tokenizer
        real_ids = {}
        added_tokens = []
        for token, added in backend.get_added_tokens_decoder().items():
            name = _ALIAS + added.content if added.content in self._ids else added.content
            flags = {flag: getattr(added, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
            added_tokens.append(AddedToken(name, **flags))
            real_ids[name] = token
        renamed.add_tokens(added_tokens)
        own_ids = {added.content: token for token, added in renamed.get_added_tokens_decoder().items()}
        return renamed, {own_ids[name]: token for name, token in real_ids.items()}
