"""Read arguments that are written one by one, in tags or as in a Python call."""

import html
import json
import re
from collections.abc import Sequence
from dataclasses import replace

from autodeploy.text.reply.cursor import Cursor, Found, Malformed, Vocabulary, Waits, starts_of
from autodeploy.text.reply.literals import DEPTH, Literals, Write, escaped, whole_literal
from autodeploy.text.reply.schemas import Schema, type_of
from autodeploy.text.syntax import markup
from autodeploy.text.syntax.markup import KEY, NAME, TOKEN_START
from autodeploy.text.syntax.spec import JSON_TYPES, CallSyntax, TaggedArguments, Typing, ValueForm

_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d{1,7}|#x[0-9a-fA-F]{1,6});")
_LONGEST_ENTITY = 10
_LONGEST_SCALAR = 32  # a longer text that starts with no bracket is a string


class TaggedReader:
    """Reads from the end of a tool's name to the end of its call, and writes the members of a JSON object."""

    def __init__(self, cursor: Cursor, calls: CallSyntax, tagged: TaggedArguments, name: str, schema: Schema) -> None:
        self._cursor = cursor
        self._calls = calls
        self._tagged = tagged
        self._schema = schema
        self._literals = Literals(cursor, tagged.quote)
        self._words = Vocabulary(keys=schema.properties, name=name)
        self._forms = {form.before: form for form in (*tagged.forms.values(), *tagged.other_forms)}

    def read(self, write: Write, is_bare: bool) -> Waits[None]:
        """A bare call lacks its outer tag, so it may lack the last tag of its closer too."""
        tagged = self._tagged
        closers = _closers(self._calls.closer, is_bare)
        keys = self._keys(tagged.first)
        found = yield from self._cursor.expect([*keys, *_closers(tagged.empty, is_bare)], self._words)
        seen: set[str] = set()
        while found.markup in keys:
            if found.key in seen:
                raise Malformed
            write(f'{", " if seen else ""}"{escaped(found.key)}": ')
            seen.add(found.key)
            form = keys[found.markup]
            after = form.after.replace(KEY, found.key)
            keys = self._keys(after + tagged.separator)
            ends = [after + closer for closer in closers]
            found = yield from self._value(write, form, self._schema.member(found.key), list(keys), ends)

    def _keys(self, lead: str) -> dict[str, ValueForm]:
        return {lead + KEY + before: form for before, form in self._forms.items()}

    def _value(self, write: Write, form: ValueForm, schema: Schema, keys: list[str], ends: list[str]) -> Waits[Found]:
        """Read a value, and the one of `keys` or `ends` that follows it."""
        cursor = self._cursor
        yield from cursor.take(markup.trailing_space(form.before))
        tagged = self._tagged
        types = {Typing.STRING: {"string"}, Typing.LITERAL: set(JSON_TYPES) - {"string"}}.get(form.typing, schema.types)
        is_literal = bool(types) and "string" not in types
        if form.after:
            # An escaped literal is read once it is whole, and so is an empty list of tags.
            is_literal &= not (tagged.has_entities or tagged.item_key)
        else:
            # Where a template prints strings bare, models still quote them.
            is_literal |= (yield from cursor.peek()) in ("'", '"')
        if tagged.item_key and types != {"string"} and (yield from self._child()):
            yield from self._tree(write, schema, 0)
        elif is_literal:
            yield from self._literals.value(write)
        else:
            value = _Value(write, types, form.after, tagged.quote)
            found = yield from self._raw(value, keys, ends, markup.is_strong(form.after + tagged.separator))
            value.close()
            return found
        return (yield from cursor.expect([*keys, *ends], self._words))

    def _raw(self, value: "_Value", keys: list[str], ends: list[str], is_strong: bool) -> Waits[Found]:
        """Text in which nothing is escaped, so that it may hold the markup that would end it.

        It ends only at a whole separator and key, or at the call's whole closer. Even that is part of the value if
        another end comes before the next call does.
        """
        cursor = self._cursor
        next_calls = _next_calls(self._calls)
        stops = starts_of((*keys, *ends, *next_calls), TOKEN_START + "&" * self._tagged.has_entities)
        end: Found | None = None
        after_end = 0
        doubted: list[str] = []  # from that end on
        while following := (yield from cursor.peek()):
            text = cursor.until(stops)
            if not text and end and (yield from cursor.find(next_calls)):
                break
            found = None if text else (yield from cursor.find([*keys, *ends], self._words))
            if found:
                value.add("".join(doubted))
                doubted = []
                end = None
            if found and found.markup in ends:
                end = found
                doubted.append(cursor.advance(found.length))
                after_end = cursor.position
                between = self._calls.between
                if between and not value.is_in_brackets and (yield from cursor.find([between])):
                    break
                continue
            if found and (is_strong or not value.is_in_brackets):
                written = cursor.advance(found.length)
                if self._is_doubtful(found, written):
                    raise Malformed
                return found
            if found and found.key in self._words.keys:
                raise Malformed  # as in f(code='g('a', key='b')'), which can be read in two ways
            if not text:
                text = (yield from self._entity()) if following == "&" else cursor.unit()
            if end:
                doubted.append(text)
            else:
                value.add(text)
        if end is None:
            raise Malformed
        cursor.rewind(after_end)
        return end

    def _is_doubtful(self, found: Found, written: str) -> bool:
        """A key that the tool lacks may be part of the value, if the schema forbids it or its markup is irregular."""
        if not self._words.keys or found.key in self._words.keys:
            return False
        return self._schema.is_closed or written != found.markup.replace(KEY, found.key).strip()

    def _entity(self) -> Waits[str]:
        cursor = self._cursor
        entity = self._tagged.has_entities and _ENTITY.match((yield from cursor.peek(_LONGEST_ENTITY)))
        return html.unescape(cursor.advance(len(entity[0]))) if entity else cursor.advance(1)

    def _child(self) -> Waits[Found | None]:
        return self._cursor.find(self._keys(self._tagged.separator))

    def _tree(self, write: Write, schema: Schema, depth: int) -> Waits[None]:
        """A list or an object whose members are tagged as arguments are."""
        if depth > DEPTH:
            raise Malformed
        cursor = self._cursor
        form = self._tagged.forms["string"]
        seen: set[str] = set()
        is_list = False
        while child := (yield from self._child()):
            cursor.advance(child.length)
            if not seen:
                is_list = child.key == self._tagged.item_key and schema.types - {"null"} != {"object"}
            is_misplaced = child.key != self._tagged.item_key if is_list else child.key in seen
            if is_misplaced:
                raise Malformed
            opening = "[" if is_list else "{"
            write(", " if seen else opening)
            seen.add(child.key)
            if not is_list:
                write(f'"{escaped(child.key)}": ')
            member = schema.items if is_list else schema.member(child.key)
            words = replace(self._words, key=child.key)
            if member.types != {"string"} and (yield from self._child()):
                yield from self._tree(write, member, depth + 1)
            else:
                yield from self._leaf(_Value(write, member.types, "", ""), form.after, words)
            yield from cursor.expect([form.after], words)
        write("]" if is_list else "}")

    def _leaf(self, value: "_Value", after: str, words: Vocabulary) -> Waits[None]:
        cursor = self._cursor
        stops = starts_of((after,), TOKEN_START)
        while (yield from cursor.peek()):
            text = cursor.until(stops)
            if not text and (yield from cursor.find([after], words)):
                value.close()
                return
            value.add(text or cursor.unit())
        raise Malformed


class _Value:
    """Raw text, written as a JSON string unless the schema lets it be something else and it is that."""

    def __init__(self, write: Write, types: set[str], after: str, quote: str) -> None:
        self._write = write
        self._types = types
        self._padding = markup.leading_space(after)  # the template's own, which is removed once from the end
        self._own_quote = after if after in ("'", '"') else ""
        self._own_quotes = 0
        self._quote = quote
        self._held: list[str] = []
        self._length = 0
        self._first = ""
        self._last = ""
        self._is_string = False
        self._open_brackets = 0

    @property
    def is_in_brackets(self) -> bool:
        """As in f(code='g('a', where the last quote closes a string of the code."""
        return self._open_brackets > 0 and (not self._own_quote or self._own_quotes % 2 == 1)

    def add(self, text: str) -> None:
        self._open_brackets += text.count("(") - text.count(")")
        self._own_quotes += text.count(self._own_quote) - (self._last + text).count("\\" + self._own_quote)
        self._last = text[-1:] or self._last
        self._held.append(text)
        if not self._is_string:
            self._first = self._first or text.lstrip()[:1]
            self._length += len(text)
            if not self._must_be_string():
                return
            self._is_string = True
            self._write('"')
        text = "".join(self._held)
        safe = max(len(text) - len(self._padding), 0)
        self._write(escaped(text[:safe]))
        self._held = [text[safe:]]

    def close(self) -> None:
        text = "".join(self._held).removesuffix(self._padding)
        if self._is_string:
            self._write(escaped(text) + '"')
            return
        literal = whole_literal(text, self._quote)
        kind = literal and type_of(json.loads(literal))
        if literal and kind != "string" and (not self._types or kind in self._types):
            self._write(literal)
        elif not self._types or "string" in self._types:
            self._write(f'"{escaped(text)}"')
        elif not text.strip() and self._types & {"array", "object"}:
            self._write("[]" if "array" in self._types else "{}")
        else:
            raise Malformed

    def _must_be_string(self) -> bool:
        if self._types and "string" not in self._types:
            return False
        return self._types == {"string"} or (self._length > _LONGEST_SCALAR and self._first not in "[{-0123456789")


def _closers(closer: str, is_bare: bool) -> list[str]:
    shorter = closer.removesuffix(markup.from_last_tag(closer))
    return [closer, shorter] if is_bare and shorter.strip() else [closer]


def _next_calls(calls: CallSyntax) -> Sequence[str]:
    """The tags with which a further call starts, however it goes on."""
    leads = [lead.partition(NAME)[0] for lead in (calls.opener, calls.between or "") if markup.starts_strong(lead)]
    return [markup.through_each_tag(lead)[0] for lead in leads]
