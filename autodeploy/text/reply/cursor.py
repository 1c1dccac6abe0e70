"""A place in text that is still arriving.

The parser is written as if it had the whole reply. Each of its functions is a generator that yields when it must wait
for more. No decision is taken before the text that settles it has come, so the cuts of a stream cannot matter.
"""

import re
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from autodeploy.text.syntax import markup
from autodeploy.text.syntax.markup import FILLER, FINISH, ID, KEY, NAME, NUMBER, SLOTS, TOKEN_START, WORD

T = TypeVar("T")
Waits = Generator[None, None, T]

# All that is looked at without being consumed has a bounded length, which keeps the time linear.
_SPACE = re.compile(r"\s{0,64}")
_RUNS = {
    NAME: re.compile(r"[\w.\-]{0,128}"),
    KEY: re.compile(r"[\w.$@\-]{0,128}"),
    ID: re.compile(r"[\w.:\-]{0,128}"),
    NUMBER: re.compile(r"\d{0,9}"),
    WORD: re.compile(r"\w{0,32}"),
}
_FILLER_LENGTH = 64
_WHITESPACE = re.compile(r"\s*")


class Malformed(Exception):
    """What began as a call is not one."""


class _Undecided(Exception):
    """The text so far is the start of a match."""


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """What the slots may hold."""

    names: Collection[str] | None = None  # None takes any word
    keys: Collection[str] = ()  # beside any word
    name: str = ""  # once known, a repeated name must be the same
    key: str = ""


ANY = Vocabulary()


@dataclass(frozen=True, slots=True)
class Found:
    markup: str
    length: int
    name: str
    key: str


@lru_cache(4096)
def _atoms(text: str) -> tuple[str, ...]:
    return tuple(atom for atom in markup.atoms(text) if not atom.isspace())


@lru_cache(1024)
def starts_of(markups: tuple[str, ...], also: str = "") -> re.Pattern[str]:
    """Finds the characters at which one of the markups may start, and those of `also`."""
    characters = {text.lstrip()[0] for text in markups if text.strip()} | set(also)
    return re.compile(f"[{re.escape(''.join(sorted(characters)))}]" if characters else "(?!)")


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.starved = False  # whether more was wanted after the end
        self._offset = 0  # of `text` in the reply
        self._kept: list[str] | None = None  # what has left `text` since `keep`

    @property
    def position(self) -> int:
        return self._offset + self.at

    def feed(self, piece: str) -> None:
        if self._kept is not None:
            self._kept.append(self.text[: self.at])
        self._offset += self.at
        self.text = self.text[self.at :] + piece
        self.at = 0

    def keep(self) -> None:
        """From here on, `rewind` and `since` work, until `release`."""
        self._kept = []

    def release(self) -> None:
        self._kept = None

    def rewind(self, position: int) -> None:
        earlier = []
        while position < self._offset:
            assert self._kept
            earlier.append(self._kept.pop())
            self._offset -= len(earlier[-1])
        if earlier:
            self.text = "".join(reversed(earlier)) + self.text
        self.at = position - self._offset

    def since(self, position: int) -> str:
        now = self.position
        self.rewind(position)
        return self.advance(now - position)

    def advance(self, count: int) -> str:
        taken = self.text[self.at : self.at + count]
        self.at += len(taken)
        return taken

    def peek(self, count: int = 1) -> Waits[str]:
        """The next characters, which are fewer only at the end of the reply."""
        while len(self.text) - self.at < count:
            if self.ended:
                self.starved = True
                break
            yield
        return self.text[self.at : self.at + count]

    def take(self, expected: str) -> Waits[bool]:
        for length in range(1, len(expected) + 1):
            if (yield from self.peek(length)) != expected[:length]:
                return False
        self.at += len(expected)
        return True

    def run(self, characters: re.Pattern[str]) -> Waits[str]:
        """Consume all that a pattern of the form [...]* matches."""
        pieces = []
        while True:
            match = characters.match(self.text, self.at)
            assert match
            pieces.append(match[0])
            self.at = match.end()
            if self.at < len(self.text) or not (yield from self.peek()):
                return "".join(pieces)

    def space(self) -> Waits[str]:
        return self.run(_WHITESPACE)

    def until(self, stops: re.Pattern[str]) -> str:
        """Consume what has come before the next stop."""
        stop = stops.search(self.text, self.at)
        start = self.at
        self.at = stop.start() if stop else len(self.text)
        return self.text[start : self.at]

    def unit(self) -> str:
        """Consume a character, or a whole marker token."""
        token = markup.TOKEN.match(self.text, self.at) if self.text[self.at] == TOKEN_START else None
        return self.advance(len(token[0]) if token else 1)

    def find(self, markups: Iterable[str], vocabulary: Vocabulary = ANY) -> Waits[Found | None]:
        """The longest of the markups that starts here, with any whitespace between its atoms. Nothing is consumed."""
        longest = None
        for text in markups:
            while True:
                try:
                    found = self._match(text, vocabulary)
                    break
                except _Undecided:
                    if self.ended:
                        self.starved = True
                        found = None
                        break
                yield
            if found and (longest is None or found.length > longest.length):
                longest = found
        return longest

    def expect(self, markups: Iterable[str], vocabulary: Vocabulary = ANY) -> Waits[Found]:
        found = yield from self.find(markups, vocabulary)
        if found is None:
            raise Malformed
        self.at += found.length
        return found

    def _match(self, wanted: str, vocabulary: Vocabulary) -> Found | None:
        text = self.text
        at = self.at
        bound = {NAME: vocabulary.name, KEY: vocabulary.key}
        atoms = _atoms(wanted)
        for index, atom in enumerate(atoms):
            at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
            if at == len(text):
                if atom == FINISH and self.ended:
                    break
                raise _Undecided
            if atom not in SLOTS:
                filled = atom if self._has(atom, at) else None
            elif atom == FILLER:
                filled = self._filler(at, atoms[index + 1])
            elif atom == FINISH:
                filled = None
            elif bound.get(atom):
                filled = self._word(at, [bound[atom]], None)
            elif atom == NAME and vocabulary.names is not None:
                filled = bound[atom] = self._word(at, vocabulary.names, None)
            else:
                filled = bound[atom] = self._word(at, vocabulary.keys if atom == KEY else (), _RUNS[atom])
            if filled is None or (not filled and atom != FILLER):
                return None
            at += len(filled)
        return Found(wanted, at - self.at, bound[NAME], bound[KEY])

    def _has(self, literal: str, at: int) -> bool:
        if self.text.startswith(literal, at):
            return True
        if len(self.text) - at < len(literal) and literal.startswith(self.text[at:]):
            raise _Undecided
        return False

    def _word(self, at: int, known: Collection[str], others: re.Pattern[str] | None) -> str:
        """The longest known word that is here whole, or else what `others` matches."""
        text = self.text
        longest = ""
        for word in known:
            if word[:1] == text[at] and self._has(word, at) and len(word) > len(longest):
                following = text[at + len(word) : at + len(word) + 1]
                if not following:
                    raise _Undecided
                if not (following.isalnum() or following in "_-"):
                    longest = word
        if others is not None:
            match = others.match(text, at)
            assert match
            if match.end() == len(text):
                raise _Undecided
            return max(longest, match[0], key=len)
        return longest

    def _filler(self, at: int, following: str) -> str | None:
        end = self.text.find(following, at, at + _FILLER_LENGTH)
        if end < 0 and len(self.text) < at + _FILLER_LENGTH:
            raise _Undecided
        return None if end < 0 else self.text[at:end]
