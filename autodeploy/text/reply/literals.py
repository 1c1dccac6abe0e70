"""Read a value that is written as in JSON or Python, or with bare keys, and write it as JSON while it arrives."""

import codecs
import json
import math
import re
from collections.abc import Callable, Generator

from autodeploy.text.reply.cursor import Cursor, Malformed, Waits, starts_of
from autodeploy.text.syntax.markup import unmarked

Write = Callable[[str], None]

DEPTH = 64
CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_WORD = re.compile(r"[\w.+$@\-]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,300})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\\": "\\", '"': '"', "'": "'"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_SURROGATES = range(0xD800, 0xE000)


def escaped(text: str) -> str:
    """As it stands between the quotes of a JSON string."""
    return json.dumps(unmarked(text), ensure_ascii=False)[1:-1].replace("\x7f", "\\u007f")


def whole_literal(text: str, quote: str) -> str | None:
    """The JSON for a text that is exactly one value."""
    cursor = Cursor()
    cursor.feed(text.strip())
    cursor.ended = True
    pieces: list[str] = []
    try:
        next(Literals(cursor, quote).value(pieces.append), None)
    except Malformed:
        return None
    return "".join(pieces) if cursor.at == len(cursor.text) else None


class Literals:
    """`quote` is a marker that stands on both sides of a string in which nothing is escaped."""

    def __init__(self, cursor: Cursor, quote: str = "") -> None:
        self._cursor = cursor
        self._quote = quote

    def value(self, write: Write, depth: int = 0) -> Waits[None]:
        cursor = self._cursor
        if depth > DEPTH:
            raise Malformed
        yield from cursor.space()
        if (yield from cursor.take("{")):
            write("{")
            yield from self.members(write, depth)
            write("}")
        elif (yield from cursor.take("[")):
            write("[")
            yield from self._items(write, depth)
            write("]")
        elif quote := (yield from self._opening_quote()):
            write('"')
            yield from self._string(quote, lambda text: write(escaped(text)))
            write('"')
        else:
            word = yield from cursor.run(_WORD)
            if word not in CONSTANTS and not (_NUMBER.fullmatch(word) and math.isfinite(float(word))):
                raise Malformed
            write(CONSTANTS.get(word, word))

    def members(self, write: Write, depth: int = 0) -> Waits[None]:
        """An object's members and its closing brace, which is not written."""
        seen: set[str] = set()
        while (key := (yield from self.next_key(seen))) is not None:
            write(f'{", " if len(seen) > 1 else ""}"{escaped(key)}": ')
            yield from self.value(write, depth + 1)

    def next_key(self, seen: set[str]) -> Generator[None, None, str | None]:
        """Consume an object's next key and its colon, and add it to `seen`. None stands for the closing brace."""
        if (yield from self._punctuation("}")):
            return None
        if seen and not (yield from self._punctuation(",")):
            raise Malformed
        yield from self._cursor.space()
        key = yield from self.string()
        if key is None:
            key = (yield from self._cursor.run(_WORD)) or None
        if key is None or key in seen or not (yield from self._punctuation(":")):
            raise Malformed
        seen.add(key)
        return key

    def string(self) -> Waits[str | None]:
        """The string that starts here, if one does."""
        if not (quote := (yield from self._opening_quote())):
            return None
        pieces: list[str] = []
        yield from self._string(quote, pieces.append)
        return unmarked("".join(pieces))

    def _items(self, write: Write, depth: int) -> Waits[None]:
        if (yield from self._punctuation("]")):
            return
        while True:
            yield from self.value(write, depth + 1)
            if (yield from self._punctuation("]")):
                return
            if not (yield from self._punctuation(",")):
                raise Malformed
            write(", ")

    def _punctuation(self, character: str) -> Waits[bool]:
        yield from self._cursor.space()
        return (yield from self._cursor.take(character))

    def _opening_quote(self) -> Waits[str]:
        for quote in (self._quote, '"', "'"):
            if quote and (yield from self._cursor.take(quote)):
                return quote
        return ""

    def _string(self, quote: str, write: Write) -> Waits[None]:
        cursor = self._cursor
        has_escapes = quote != self._quote
        stops = starts_of((quote,), "\\" if has_escapes else "")
        while following := (yield from cursor.peek()):
            if text := cursor.until(stops):
                write(text)
            elif (yield from cursor.take(quote)):
                return
            elif following == "\\":
                write((yield from self._escape()))
            else:
                write(cursor.unit())
        raise Malformed

    def _escape(self) -> Waits[str]:
        cursor = self._cursor
        letter = (yield from cursor.peek(2))[1:]
        if letter in _ESCAPES:
            cursor.advance(2)
            return _ESCAPES[letter]
        code = yield from self._code_point()
        if code not in _SURROGATES:
            return chr(code)
        pair = chr(code) + chr((yield from self._code_point()))
        try:
            return codecs.decode(pair.encode("utf-16-le", "surrogatepass"), "utf-16-le")
        except UnicodeError:
            raise Malformed from None

    def _code_point(self) -> Waits[int]:
        start = yield from self._cursor.peek(2)
        count = _HEX_DIGITS.get(start[1:], 0) if start.startswith("\\") else 0
        digits = (yield from self._cursor.peek(2 + count))[2:]
        if not count or not re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits) or int(digits, 16) > 0x10FFFF:
            raise Malformed
        self._cursor.advance(2 + count)
        return int(digits, 16)
