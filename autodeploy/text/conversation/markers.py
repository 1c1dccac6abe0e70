"""A tokenizer's marker tokens: the special ones, and added ones that are markup, such as <think>."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from autodeploy.text.syntax.markup import TOKEN_END, TOKEN_START

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BRACKET = re.compile(r"[<>\[\]|\uff5c]")


def is_marker(content: str, special: bool) -> bool:
    """Tokenizers also add words and runs of spaces, which are plain text."""
    if content.isspace():
        return False
    return special or (len(content) > 2 and bool(_BRACKET.search(content)))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of the texts, as a tokenizer does."""
    return re.compile(_tree(sorted(texts)) or "(?!)")


def _tree(texts: list[str]) -> str:
    """Texts that start alike share a branch, so a thousand of them cost a search no more than a few."""
    branches = [
        re.escape(first) + _tree([text[1:] for text in group])
        for first, group in groupby(filter(None, texts), key=lambda text: text[0])
    ]
    if len(branches) < 2 and "" not in texts:
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' if '' in texts else ''}" if branches else ""


class Markers:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        special_ids = set(tokenizer.all_special_ids)
        self.ids: dict[str, int] = {}
        self.special: set[str] = set()
        for token, added in tokenizer.added_tokens_decoder.items():
            special = added.special or token in special_ids
            if is_marker(added.content, special):
                self.ids[added.content] = token
                if special:
                    self.special.add(added.content)
        self.texts = {token: content for content, token in self.ids.items()}
        self._pattern = any_of(self.ids)

    def mark(self, text: str) -> str:
        """The text as markup, taking all that spells a marker token for that token."""
        return self._pattern.sub(rf"{TOKEN_START}\g<0>{TOKEN_END}", text)

    def found_in(self, text: str) -> set[str]:
        return set(self._pattern.findall(text))


_KNOWN: "WeakKeyDictionary[PreTrainedTokenizerBase, Markers]" = WeakKeyDictionary()


def markers_of(tokenizer: "PreTrainedTokenizerBase") -> Markers:
    if tokenizer not in _KNOWN:
        _KNOWN[tokenizer] = Markers(tokenizer)
    return _KNOWN[tokenizer]
