"""Render turns with known values. What stands between the values is the model's markup."""

import re
from collections.abc import Mapping, Sequence

from autodeploy.text.conversation.markers import Markers
from autodeploy.text.conversation.messages import Call, Json, Message
from autodeploy.text.conversation.template import ASKED, IDS, PROBE_TOOLS, QUESTION, TOOLS, Template
from autodeploy.text.syntax.markup import ID, NAME, NUMBER, TOKEN, without_prefix
from autodeploy.text.syntax.spec import Thinking


class NotLearned(Exception):
    """The template's calls have a shape that we cannot read. The message completes "since ..."."""


class Probe:
    """Learning fills in `header` and `thinking`, which later probes then leave out."""

    def __init__(self, template: Template, markers: Markers, variables: Mapping[str, object]) -> None:
        self.template = template
        self.markers = markers
        self.header = ""
        self.thinking: Thinking | None = None
        self._variables = variables
        # A few templates take no tools at all.
        self._has_tools = bool(template.attempt([ASKED], PROBE_TOOLS, variables, add_generation_prompt=True))

    def prompt(self, variables: Mapping[str, object] | None = None) -> str:
        """What follows the question when the model is to answer."""
        return self._render([], PROBE_TOOLS, self._variables if variables is None else variables, True)

    def turn(
        self, text: str = "", reasoning: str = "", calls: Sequence[Call] = (), tools: Sequence[Json] = PROBE_TOOLS
    ) -> str:
        """What the model would write for this message. It is empty if the template rejects it."""
        message = Message("assistant", text, reasoning, tuple(calls))
        return self._render([message], tools, self._variables, False)

    def past_turn(self, text: str) -> str:
        return self._render([Message("assistant", text), Message("user", "?")], PROBE_TOOLS, self._variables, False)

    def calls(self, *arguments: Json, text: str = "", reasoning: str = "") -> str:
        """A turn with one call or two, with slots for their names, ids and numbers."""
        calls = [Call(*each) for each in zip(IDS, TOOLS, arguments, strict=False)]
        turn = self.turn(text, reasoning, calls)
        for call in calls:
            turn = turn.replace(call.name, NAME).replace(call.id, ID)
        return turn if reasoning else self.without_empty_thinking(turn)

    def without_empty_thinking(self, turn: str) -> str:
        if self.thinking is None:
            return turn
        return without_prefix(without_prefix(turn, self.thinking.opener), self.thinking.closer)

    def _render(
        self, messages: list[Message], tools: Sequence[Json], variables: Mapping[str, object], generating: bool
    ) -> str:
        prompt = self.template.attempt([ASKED, *messages], tools if self._has_tools else (), variables, generating)
        return self.markers.mark(prompt.rpartition(QUESTION)[2]).removeprefix(self.header)


def gaps(turn: str, *values: str) -> list[str]:
    """What stands before, between and after the values, which must come in this order."""
    found = []
    for value in values:
        gap, seen, turn = turn.partition(value)
        if not seen:
            raise NotLearned("its template does not print a call's arguments as they are given")
        found.append(gap)
    return [*found, turn]


def with_number_slots(markup: str) -> str:
    """A number that stands alone in a call's markup counts the calls."""
    return re.sub(rf"({TOKEN.pattern})|\b\d+\b", lambda match: match[1] or NUMBER, markup)
