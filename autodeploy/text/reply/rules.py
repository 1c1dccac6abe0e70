"""What one request's reply may hold, and the markup to look for in each part of it."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from autodeploy.text.conversation.markers import Markers
from autodeploy.text.conversation.messages import Tool
from autodeploy.text.syntax import markup
from autodeploy.text.syntax.markup import FINISH, NAME, NUMBER, TAG
from autodeploy.text.syntax.spec import CallSyntax, Syntax


class Start(Enum):
    """Where the prompt leaves the model."""

    OPEN = auto()  # at the start of its turn
    THINKING = auto()
    ANSWERING = auto()  # just after the reasoning
    CONTINUING = auto()  # in the middle of a text


def start_after(prompt: str, syntax: Syntax, is_continued: bool = False) -> Start:
    """`is_continued` says that the prompt ends inside a message of the model."""
    turn_start = markup.unmarked(syntax.turn_start).strip()
    _, found, turn = prompt.rpartition(turn_start) if turn_start else ("", "", prompt)
    if syntax.thinking:
        opener = markup.unmarked(syntax.thinking.opener).strip()
        closer = markup.unmarked(syntax.thinking.closer).strip()
        if prompt.rstrip().endswith(opener) or (found and turn.rfind(opener) > turn.rfind(closer)):
            return Start.THINKING
        if turn.rstrip().endswith(closer) or (turn.strip() and closer.endswith(turn.strip())):
            return Start.ANSWERING
    text_opener = markup.unmarked("".join(syntax.text_openers[:1])).strip()
    is_in_text = is_continued or (text_opener and prompt.rstrip().endswith(text_opener))
    return Start.CONTINUING if is_in_text else Start.OPEN


class Role(Enum):
    THINK_OPENER = auto()
    THINK_CLOSER = auto()
    TEXT_OPENER = auto()
    BREAK = auto()  # it is dropped, and anything may follow
    END = auto()


@dataclass(frozen=True)
class ObjectKeys:
    """For a call that is one JSON object, whose members may come in any order."""

    name: str = "name"
    arguments: tuple[str, ...] = ("arguments", "parameters")
    others: tuple[str, ...] = ("id", "type")


@dataclass(frozen=True)
class CallForm:
    """How a call goes on after one of its openers."""

    closer: str
    keys: ObjectKeys | None = None  # then the opener ends with the object's brace
    is_bare: bool = False  # the outer tag is missing


Meanings = dict[str, Role | CallForm]


@dataclass(frozen=True)
class ReplyRules:
    syntax: Syntax
    landmarks: "Landmarks"
    start: Start = Start.OPEN
    tools: Sequence[Tool] = ()  # those that may be called
    hidden: Collection[str] = ()  # tokens that are left out of text
    parse_reasoning: bool = True
    keeps_end: bool = False  # whether the markup that ends the turn is part of the text
    several_calls: bool = True
    calls_are_forced: bool = False  # then a grammar sees to it that they are well formed
    fits: Callable[[Tool, str], bool] = field(default=lambda tool, arguments: True)

    @cached_property
    def tools_by_name(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.tools}


class Landmarks:
    """The markup that means something in each state of the reader. It is the same for all requests."""

    def __init__(self, syntax: Syntax, with_calls: bool, markers: Markers) -> None:
        calls = syntax.calls if with_calls else None
        endings = [syntax.text_end, calls.tail.removeprefix(calls.section_closer) if calls else ""]
        ends: Meanings = {part + FINISH: Role.END for each in endings for part in markup.through_each_tag(each)}
        breaks: Meanings = {text: Role.BREAK for text in syntax.breaks if markup.starts_strong(text)}
        first_calls, later_calls, anywhere = _call_openers(calls, markers) if calls else ({}, {}, {})

        self.opens_texts = bool(syntax.text_openers and syntax.text_openers[0].strip())
        self.in_text: Meanings = ends | breaks | anywhere
        self.in_thinking: Meanings = ends | anywhere
        self.at_start: Meanings = {}
        if syntax.thinking:
            closer = syntax.thinking.closer.strip()
            # What leads from a text to a call may start as the end of the reasoning does.
            self.in_thinking = {text: each for text, each in self.in_thinking.items() if closer not in text}
            self.in_thinking[syntax.thinking.closer] = Role.THINK_CLOSER
            # Of two matches of one length the first counts, and a text opener may take any word.
            self.at_start[syntax.thinking.opener] = Role.THINK_OPENER
            self.at_start[syntax.thinking.closer] = Role.THINK_CLOSER
        self.at_start |= {text: Role.TEXT_OPENER for text in syntax.text_openers if text.strip()}
        self.at_start = self.in_text | self.at_start | first_calls
        tails: Meanings = dict.fromkeys(markup.through_each_tag(calls.tail), Role.BREAK) if calls else {}
        if calls and calls.section_closer:
            tails[calls.section_closer] = Role.BREAK
        self.after_call: Meanings = self.at_start | tails | later_calls


def _call_openers(calls: CallSyntax, markers: Markers) -> tuple[Meanings, Meanings, Meanings]:
    """The openers that count where a reply's part starts, those that count only after a call, and anywhere."""
    first: Meanings = {}
    anywhere: Meanings = {}
    for opener in (calls.opener, *calls.other_openers, *filter(None, [calls.after_text])):
        lead, form = _form(opener, calls.closer)
        first[lead] = form
        if markup.starts_strong(lead) or (opener == calls.after_text and lead.strip()[0] not in "{" + NAME):
            anywhere[lead] = form

    # Models stray from their templates in these ways.
    opener = calls.opener.lstrip()
    if (outer := TAG.match(opener)) and calls.tagged and markup.starts_strong(opener[outer.end() :]):
        first[opener[outer.end() :]] = anywhere[opener[outer.end() :]] = CallForm(calls.closer, is_bare=True)
    mark = markers.mark
    keys = _form(calls.opener, calls.closer)[1].keys or ObjectKeys()
    tagged_object = CallForm(mark("</tool_call>"), keys)
    for meanings in (first, anywhere):
        meanings.setdefault(mark("<tool_call>") + "{", tagged_object)
    for lead in ("{", mark("<|python_tag|>") + "{"):
        first.setdefault(lead, tagged_object)

    later: Meanings = {";{": tagged_object}
    if calls.between is not None:
        lead, form = _form(calls.between, calls.closer)
        later[lead] = form
    return first, later, anywhere


def _form(opener: str, closer: str) -> tuple[str, CallForm]:
    """If the name and the arguments are members of one JSON object, the opener is cut where that starts."""
    head = re.search(r"\{[^{}]*$", opener)
    rest = re.match(r"[^{}]*\}", closer)
    if head and rest:
        try:
            members = json.loads((head[0] + "null" + rest[0]).replace(NUMBER, "0"))
        except ValueError:
            members = {}
        names = [key for key, value in members.items() if value == NAME]
        arguments = [key for key, value in members.items() if value is None]
        if names and arguments:
            others = tuple(members.keys() - {names[0], arguments[0]})
            keys = ObjectKeys(names[0], (arguments[0], *ObjectKeys.arguments), (*others, *ObjectKeys.others))
            return opener[: head.start() + 1], CallForm(closer[rest.end() :], keys)
    return opener, CallForm(closer)
