"""Read one call, from the end of its opener."""

import uuid
from collections.abc import Callable

from autodeploy.text.reply.cursor import Cursor, Malformed, Vocabulary, Waits
from autodeploy.text.reply.events import Arguments, CallEnd, CallStart, Event
from autodeploy.text.reply.literals import Literals, whole_literal
from autodeploy.text.reply.rules import CallForm, ObjectKeys, ReplyRules
from autodeploy.text.reply.schemas import Schema
from autodeploy.text.reply.tagged import TaggedReader
from autodeploy.text.syntax import markup


class Draft:
    """A call that is being read.

    A stream cannot take a call back, so a call is announced only once it has `patience` characters of arguments, or
    is whole. The closing brace comes last of all: until then, what a client has is not JSON and cannot be run.
    """

    def __init__(self, name: str, patience: float, emit: Callable[[Event], None]) -> None:
        self.name = name
        self.is_announced = False
        self._patience = patience
        self._emit = emit
        self._pieces = ["{"]
        self._length = 1

    @property
    def arguments(self) -> str:
        return "".join(self._pieces) + "}"

    def write(self, text: str) -> None:
        self._pieces.append(text)
        self._length += len(text)
        if self.is_announced:
            if text:
                self._emit(Arguments(text))
        elif self.name and self._length > self._patience:
            self._announce()

    def finish(self) -> None:
        if not self.is_announced:
            self._announce()
        self._emit(Arguments("}"))
        self._emit(CallEnd())

    def _announce(self) -> None:
        self.is_announced = True
        self._emit(CallStart(f"call_{uuid.uuid4().hex[:24]}", self.name))
        self._emit(Arguments("".join(self._pieces)))


def read_call(cursor: Cursor, rules: ReplyRules, form: CallForm, draft: Draft) -> Waits[None]:
    """Raises Malformed, unless a whole call of one of the tools is here."""
    calls = rules.syntax.calls
    assert calls
    if form.keys:
        yield from _read_object(cursor, rules, form.keys, draft)
        yield from _read_closer(cursor, rules, form.closer, draft)
    elif calls.tagged:
        parameters = rules.tools_by_name[draft.name].parameters
        reader = TaggedReader(cursor, calls, calls.tagged, draft.name, Schema(parameters, parameters))
        yield from reader.read(draft.write, form.is_bare)
    else:
        yield from _read_arguments(cursor, draft)
        yield from _read_closer(cursor, rules, form.closer, draft)
    tool = rules.tools_by_name.get(draft.name)
    if tool is None or (tool.strict and not rules.fits(tool, draft.arguments)):
        raise Malformed


def _read_object(cursor: Cursor, rules: ReplyRules, keys: ObjectKeys, draft: Draft) -> Waits[None]:
    literals = Literals(cursor)
    seen: set[str] = set()
    while (key := (yield from literals.next_key(seen))) is not None:
        if key == keys.name:
            yield from cursor.space()
            name = yield from literals.string()
            if name is None or name not in rules.tools_by_name or draft.name not in ("", name):
                raise Malformed
            draft.name = name
        elif key in keys.arguments and len(seen.intersection(keys.arguments)) == 1:
            yield from _read_arguments(cursor, draft)
        elif key in keys.others:
            yield from cursor.space()
            if (yield from cursor.peek()) in ("{", "["):
                raise Malformed
            yield from literals.value(lambda text: None)
        else:
            raise Malformed  # it may hold the arguments under a name that we do not know


def _read_arguments(cursor: Cursor, draft: Draft) -> Waits[None]:
    literals = Literals(cursor)
    yield from cursor.space()
    if (yield from cursor.take("{")):
        yield from literals.members(draft.write)
        return
    # As in OpenAI's API, the object may be inside a string.
    arguments = whole_literal((yield from literals.string()) or "", "")
    if not arguments or not arguments.startswith("{"):
        raise Malformed
    draft.write(arguments[1:-1])


def _read_closer(cursor: Cursor, rules: ReplyRules, closer: str, draft: Draft) -> Waits[None]:
    """JSON shows where it ends, so the tags that close the call may be missing."""
    tag = markup.TAG.search(closer)
    without_tags = closer[: tag.start()] if tag else closer
    closers = [*markup.through_each_tag(closer), without_tags]
    found = yield from cursor.expect(closers, Vocabulary(rules.tools_by_name, name=draft.name))
    draft.name = found.name
