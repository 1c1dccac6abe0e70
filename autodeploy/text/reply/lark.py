"""Write a grammar in llguidance's dialect of Lark, from markup."""

import json
import re

from autodeploy.errors import RequestError
from autodeploy.text.conversation.markers import Markers
from autodeploy.text.json_schema import JSON_STYLE, Json, styled
from autodeploy.text.syntax import markup
from autodeploy.text.syntax.markup import FILLER, ID, KEY, NAME, NUMBER, SLOTS, TOKEN_START, WORD

ANYTHING = "/(?s:.*)/"
_PIECE = re.compile(f"({markup.TOKEN.pattern}|[{''.join(SLOTS)}])")
_PATTERNS = {ID: "/[a-zA-Z0-9]{9}/", NUMBER: "/[0-9]{1,3}/", WORD: "/[a-z]{1,16}/", KEY: "/[a-zA-Z_][a-zA-Z0-9_]*/"}
_MOST_CHARACTERS = 32 << 20


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def text_before_slots(text: str) -> str:
    """The start of markup, up to its first token or slot."""
    return _PIECE.split(text, maxsplit=1)[0]


class Lark:
    """Each method gives an expression. Equal definitions share a name."""

    def __init__(self, markers: Markers, spare_tokens: list[int]) -> None:
        """`spare_tokens` are marker tokens that mean nothing to the reader."""
        self._markers = markers
        self._spare_tokens = spare_tokens
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._size = 0
        self._count = 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")
        self._size += len(body)
        if self._size > _MOST_CHARACTERS:
            raise RequestError("The tools' schemas are too large for a grammar. Simplify them.", "tools")

    def rule(self, *alternatives: str, options: str = "") -> str:
        body = " | ".join(dict.fromkeys(each.strip() or '""' for each in alternatives))
        if (options, body) not in self._names:
            name = self._names[options, body] = self.new_name()
            self.define(name + options, body)
        return self._names[options, body]

    def terminal(self, body: str) -> str:
        if ("terminal", body) not in self._names:
            name = self._names["terminal", body] = self.new_name().upper()
            self.define(name, body)
        return self._names["terminal", body]

    def json(self, schema: Json, is_compact: bool = False) -> str:
        """Each schema is a grammar of its own, so that its references stay valid."""
        style = JSON_STYLE | {"item_separator": ",", "key_separator": ":"} if is_compact else JSON_STYLE
        return self.rule(f"%json {json.dumps(styled(schema, style))}")

    def markup(self, text: str, name: str = "", key: str = "") -> str:
        filled = text.replace(NAME, name).replace(KEY, key or KEY)
        return " ".join(self._piece(piece) for piece in _PIECE.split(filled) if piece)

    def until(self, text: str) -> tuple[str, str]:
        """Any text, and then enough of the markup to know it by. Also gives the rest of the markup."""
        text = text.lstrip()
        plain = text_before_slots(text)
        rest = text.removeprefix(plain)
        tag = markup.TAG.search(plain)
        if rest.startswith(TOKEN_START) and not tag:
            # Free text holds no marker token, so the token ends it.
            return self.terminal(f"{ANYTHING} {quoted(plain)}" if plain else ANYTHING), rest
        trigger = plain[: tag.end()] if tag else plain
        return self.rule(self.terminal(f"{ANYTHING} {quoted(trigger)}"), options="[lazy]"), text.removeprefix(trigger)

    def _piece(self, piece: str) -> str:
        if piece.startswith(TOKEN_START):
            return f"<[{self._markers.ids[markup.unmarked(piece)]}]>"
        if piece == FILLER:
            words = self.terminal("/ [a-z]{0,12}/")
            token = f"(<[{','.join(map(str, self._spare_tokens))}]> / ?[a-z]{{1,12}}/)?" if self._spare_tokens else ""
            return self.rule(f"{words}? {token}")
        return _PATTERNS.get(piece) or quoted(piece)
