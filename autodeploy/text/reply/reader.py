"""Turn a reply's text into events, piece by piece."""

import math
from collections.abc import Callable
from typing import Any

from autodeploy.text.reply.calls import Draft, read_call
from autodeploy.text.reply.cursor import Cursor, Found, Malformed, Vocabulary, Waits, starts_of
from autodeploy.text.reply.events import CallFailed, Event, Reasoning, Reply, Text
from autodeploy.text.reply.rules import CallForm, Meanings, ReplyRules, Role, Start
from autodeploy.text.syntax import markup
from autodeploy.text.syntax.markup import TOKEN_START

# A call that goes wrong within so many characters of arguments is never announced. A longer one is streamed.
PATIENCE = 64


class _Field:
    """The reasoning or the text. Whitespace is held until it is known whether it only pads markup."""

    def __init__(self, write: Callable[[str], None], holds_space: bool) -> None:
        self._write = write
        self._holds_space = holds_space
        self._space: list[str] = []
        self._before_markup = ""
        self._follows_markup = False
        self.is_empty = True

    def add(self, text: str) -> None:
        if not (self._holds_space or self._follows_markup or self._space):
            if text:
                self.is_empty = False
                self._write(text)
            return
        body = text.rstrip()
        if not body:
            self._space.append(text)
            return
        trailing = text[len(body) :]
        if self._space:
            body = "".join(self._space) + body
        self._write(self._after_markup(body) if self._follows_markup else body)
        self._space = [trailing] if trailing else []
        self._follows_markup = False
        self.is_empty = False

    def meet_markup(self) -> None:
        self._before_markup = "".join(self._space) or self._before_markup
        self._space = []
        self._follows_markup = True

    def close(self, padding: str) -> None:
        if not self._follows_markup and (space := "".join(self._space).removesuffix(padding)):
            self._write(space)

    def _after_markup(self, text: str) -> str:
        space = markup.leading_space(text)
        before = self._before_markup
        self._before_markup = ""
        if not self.is_empty:
            return text if space else before + text
        # The first line keeps its indentation.
        return text[1:] if space == " " else text[space.rfind("\n") + 1 :]


class ReplyReader:
    """Appends to `events`. In a piece, each marker token must be marked, and whole."""

    def __init__(self, rules: ReplyRules) -> None:
        self.rules = rules
        self.events: list[Event] = []
        self.reasoning_tokens = 0
        self._landmarks = rules.landmarks
        self._cursor = Cursor()
        self._words = Vocabulary(rules.tools_by_name)
        self._padding = markup.leading_space(rules.syntax.text_end)
        holds_space = bool(rules.tools or rules.syntax.breaks or self._padding)
        self._text = _Field(lambda text: self._emit(Text(text)), holds_space)
        self._reasoning = self._text
        if rules.parse_reasoning:
            self._reasoning = _Field(lambda text: self.events.append(Reasoning(text)), holds_space=True)
        self.is_in_call = False
        self._is_thinking = False
        self._is_cut = False
        self._call_count = 0
        self._no_call_before = 0  # the end of the text of a malformed call
        self._drafts: list[Draft] = []  # calls inside the reasoning, which count only if nothing follows them
        self._drafts_text: list[str] = []
        self._parser = self._read()
        next(self._parser)

    def feed(self, piece: str) -> None:
        """Take the text of one token."""
        was_thinking = self._is_thinking
        self._cursor.feed(piece)
        next(self._parser)
        if (was_thinking or self._is_thinking) and self.rules.parse_reasoning:
            self.reasoning_tokens += 1

    def take_events(self) -> list[Event]:
        events = self.events
        self.events = []
        return events

    def finish(self, is_cut: bool = False) -> None:
        """`is_cut` says that the model did not end the reply itself."""
        self._is_cut = is_cut
        self._cursor.ended = True
        next(self._parser, None)

    def _read(self) -> Waits[None]:
        cursor = self._cursor
        start = self.rules.start
        [opener, *_] = self.rules.syntax.text_openers or [""]
        is_padded = opener.isspace() and not self.rules.syntax.thinking
        if (start is Start.ANSWERING and self.rules.parse_reasoning) or (start is Start.OPEN and is_padded):
            self._text.meet_markup()
        if start is Start.THINKING:
            yield from self._read_thinking()
        meanings = self._landmarks.at_start
        while (yield from cursor.peek()):
            self._text.add((yield from cursor.space()))
            found = yield from self._find(meanings)
            if found is None and (yield from self._skip_hidden_token()):
                continue
            if found and meanings[found.markup] is Role.TEXT_OPENER:
                cursor.advance(found.length)
                self._text.meet_markup()
                found = None
            if found is None:
                meanings = self._landmarks.in_text
                found = yield from self._read_text(self._text, meanings)
            if found is not None:
                meanings = yield from self._follow(found, meanings[found.markup])
        self._end()

    def _follow(self, found: Found, meaning: Role | CallForm) -> Waits[Meanings]:
        """Act on markup outside the reasoning. Gives what may come next."""
        if isinstance(meaning, CallForm):
            if (yield from self._read_call(found, meaning)):
                return self._landmarks.after_call
            self._text.add(self._visible(self._cursor.unit()))
            return self._landmarks.in_text
        text = self._cursor.advance(found.length)
        if meaning in (Role.THINK_OPENER, Role.THINK_CLOSER):
            self._meet_think_markup(text)
        elif meaning is Role.BREAK:
            self._text.meet_markup()
        elif self.rules.keeps_end:
            self._text.add(self._visible(text))
        if meaning is Role.THINK_OPENER:
            yield from self._read_thinking()
        return self._landmarks.at_start

    def _read_thinking(self) -> Waits[None]:
        self._is_thinking = True
        if self.rules.parse_reasoning:
            self._reasoning.meet_markup()
        meanings = self._landmarks.in_thinking
        while found := (yield from self._read_text(self._reasoning, meanings)):
            meaning = meanings[found.markup]
            if isinstance(meaning, CallForm):
                yield from self._read_calls_in_thinking(found, meaning)
                continue
            text = self._cursor.advance(found.length)
            if meaning is Role.THINK_CLOSER:
                self._meet_think_markup(text)
                break
        self._is_thinking = False

    def _meet_think_markup(self, text: str) -> None:
        if self.rules.parse_reasoning:
            self._text.meet_markup()
        else:
            self._text.add(self._visible(text))

    def _read_text(self, field: _Field, meanings: Meanings) -> Waits[Found | None]:
        """Pass text on until there is markup, which is not consumed."""
        cursor = self._cursor
        stops = starts_of(tuple(meanings), TOKEN_START)
        while True:
            text = cursor.until(stops)
            if not text:
                if cursor.at == len(cursor.text):
                    if cursor.ended:
                        return None
                    yield
                    continue
                if found := (yield from self._find(meanings)):
                    return found
                text = self._visible(cursor.unit()) if cursor.at < len(cursor.text) else ""
            if self._drafts and field is self._reasoning:
                self._drafts_text.append(text)
                if text.strip():
                    self._demote_drafts()
            else:
                field.add(text)

    def _find(self, meanings: Meanings) -> Waits[Found | None]:
        cursor = self._cursor
        landmarks = self._landmarks
        # Just after a call, or where every text has an opener, what starts like markup is markup.
        is_expected = meanings is landmarks.after_call or (meanings is landmarks.at_start and landmarks.opens_texts)
        if cursor.position < self._no_call_before:
            meanings = {text: meaning for text, meaning in meanings.items() if isinstance(meaning, Role)}
        cursor.starved = False
        found = yield from cursor.find(meanings, self._words)
        is_cut_short = self._is_cut and cursor.starved and not found
        if is_cut_short and (is_expected or markup.starts_strong(cursor.text[cursor.at :])):
            cursor.at = len(cursor.text)
        return found

    def _read_call(self, found: Found, form: CallForm) -> Waits[bool]:
        """If the call is malformed, the cursor is put back and its text is read again as text."""
        cursor = self._cursor
        is_wanted = self.rules.several_calls or not self._call_count
        patience: float = 0 if self.rules.calls_are_forced else PATIENCE
        draft = Draft(found.name, math.inf if self._is_thinking else patience, self._emit if is_wanted else _ignore)
        start = cursor.position
        self.is_in_call = True
        cursor.keep()
        cursor.advance(found.length)
        cursor.starved = False
        try:
            yield from read_call(cursor, self.rules, form, draft)
        except Malformed:
            is_surely_a_call = draft.name or self._call_count or markup.is_strong(found.markup)
            if self._is_cut and cursor.starved and is_surely_a_call and not self._is_thinking:
                cursor.at = len(cursor.text)  # the limit fell inside the call
                self._text.meet_markup()
                return True
            if draft.is_announced and is_wanted:
                self._emit(CallFailed())
            self._no_call_before = cursor.position
            cursor.rewind(start)
            return False
        else:
            if self._is_thinking:
                self._drafts.append(draft)
                self._drafts_text.append(cursor.since(start))
            else:
                draft.finish()
                self._call_count += 1
                self._text.meet_markup()
            return True
        finally:
            cursor.release()
            self.is_in_call = False

    def _read_calls_in_thinking(self, found: Found, form: CallForm) -> Waits[None]:
        cursor = self._cursor
        landmarks = self._landmarks
        meanings = {text: each for text, each in landmarks.after_call.items() if text not in landmarks.at_start}
        meaning: Role | CallForm = form
        while isinstance(meaning, CallForm):
            if not (yield from self._read_call(found, meaning)):
                self._demote_drafts()
                self._reasoning.add(self._visible(cursor.unit()))
                return
            following = yield from self._find(meanings)
            if following is None:
                return
            found = following
            meaning = meanings[found.markup]
        self._drafts_text.append(cursor.advance(found.length))

    def _demote_drafts(self) -> None:
        """The calls in the reasoning were only thought about."""
        text = "".join(self._drafts_text)
        self._drafts = []
        self._drafts_text = []
        self._reasoning.add(self._visible(text))

    def _emit(self, event: Event) -> None:
        if self._drafts and self.rules.parse_reasoning:
            self._demote_drafts()
        self.events.append(event)

    def _end(self) -> None:
        if self._drafts and (self._is_cut or self._call_count):
            self._demote_drafts()
        drafts = self._drafts if self.rules.several_calls else self._drafts[:1]
        self._drafts = []
        for draft in drafts:
            draft.finish()
        self._text.close(self._padding)

    def _skip_hidden_token(self) -> Waits[bool]:
        cursor = self._cursor
        if (yield from cursor.peek()) != TOKEN_START:
            return False
        token = cursor.unit()
        if self._visible(token):
            cursor.at -= len(token)
            return False
        return True

    def _visible(self, text: str) -> str:
        hidden = self.rules.hidden
        return markup.TOKEN.sub(lambda token: "" if token[0][1:-1] in hidden else token[0][1:-1], text)


def read_message(rules: ReplyRules, reply: str, is_cut: bool = False) -> dict[str, Any]:
    """The assistant message for a whole reply, whose marker tokens are marked."""
    reader = ReplyReader(rules)
    reader.feed(reply)
    reader.finish(is_cut)
    return Reply.of(reader.events).message()


def _ignore(event: Event) -> None:
    """Takes the events of a call beyond the one that the request allows."""
