"""Reshape a conversation that a template would reject, or of which it would drop a part.

A skeleton of the conversation, with a label in place of each text, shows what the template does with it. Only the
repairs that it takes to bring every label into the prompt are made.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise, takewhile
from reprlib import repr as brief
from typing import NamedTuple

from autodeploy.core.abandon import stop_if_abandoned
from autodeploy.errors import RequestError
from autodeploy.text.conversation.messages import Call, Message
from autodeploy.text.conversation.template import PROBE_TOOLS, TOOLS, Template

Messages = list[Message]
Repair = Callable[[Messages], Messages]

_SYSTEM = ("system", "developer")
_LABEL = re.compile(r"Zat(\d+)(?:call\d+)?z")
_CACHED_MESSAGES = 256


def with_results_in_order(messages: Messages) -> Messages:
    """Give every call an id, and follow it with its result. Many templates match them by place alone."""
    ordered: Messages = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        calls = [replace(call, id=call.id or f"call{index:03}{place:02}") for place, call in enumerate(message.calls)]
        ordered.append(replace(message, calls=tuple(calls)))
        end = index
        while calls and end < len(messages) and messages[end].role in ("tool", *_SYSTEM):
            end += 1
        results = [each for each in messages[index:end] if each.role == "tool"]
        if len(results) == len(calls) and not any(result.call_id for result in results):
            results = [replace(result, call_id=call.id) for result, call in zip(results, calls, strict=True)]
        places = {call.id: place for place, call in enumerate(calls)}
        ordered += sorted(results, key=lambda result: places.get(result.call_id, len(calls)))
        ordered += [each for each in messages[index:end] if each.role != "tool"]
        index = end
    return ordered


def _joined(run: Sequence[Message]) -> Message:
    text = "\n\n".join(message.text for message in run if message.text)
    reasoning = "\n\n".join(message.reasoning for message in run if message.reasoning)
    return replace(run[0], content=text, reasoning=reasoning, calls=run[-1].calls)


def _join_runs(messages: Messages, belongs: Callable[[Message, Message], bool]) -> Messages:
    runs: list[Messages] = []
    for message in messages:
        if runs and belongs(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] if len(run) == 1 else _joined(run) for run in runs]


def _leading_system_count(messages: Messages) -> int:
    return len(list(takewhile(lambda message: message.role in _SYSTEM, messages)))


def _one_system_message(messages: Messages) -> Messages:
    count = _leading_system_count(messages)
    return [replace(_joined(messages[:count]), role="system"), *messages[count:]] if count else messages


def _late_system_as_user(messages: Messages) -> Messages:
    """In place. Moved to the top, it would change the start of the prompt, and the prefix cache would miss."""
    count = _leading_system_count(messages)
    return messages[:count] + _system_as_user(messages[count:])


def _system_as_user(messages: Messages) -> Messages:
    return [replace(message, role="user") if message.role in _SYSTEM else message for message in messages]


def _system_first(messages: Messages) -> Messages:
    """Some templates show tools only inside a system message."""
    return messages if _leading_system_count(messages) else [Message("system"), *messages]


def _user_first(messages: Messages) -> Messages:
    count = _leading_system_count(messages)
    if count < len(messages) and messages[count].role == "user":
        return messages
    return [*messages[:count], Message("user"), *messages[count:]]


def _name_results(messages: Messages) -> Messages:
    names = {call.id: call.name for message in messages for call in message.calls}
    return [
        replace(each, extra={"name": names[each.call_id], **each.extra}) if each.call_id in names else each
        for each in messages
    ]


def _fill_empty_turns(messages: Messages) -> Messages:
    def is_empty(message: Message) -> bool:
        return message.role == "assistant" and not message.text and not message.calls

    return [replace(each, content=each.reasoning or " ", reasoning="") if is_empty(each) else each for each in messages]


def _join_neighbours(messages: Messages) -> Messages:
    return _join_runs(messages, lambda last, this: last.role == this.role != "tool" and not last.calls)


def _user_into_result(messages: Messages) -> Messages:
    return _join_runs(messages, lambda last, this: last.role == "tool" and this.role == "user")


def _one_call_a_turn(messages: Messages) -> Messages:
    split: Messages = []
    waiting: dict[str, Call] = {}
    for message in messages:
        if message.call_id in waiting:
            split.append(Message("assistant", calls=(waiting.pop(message.call_id),)))
        elif message.role != "tool":
            split += [Message("assistant", calls=(call,)) for call in waiting.values()]
            waiting = {call.id: call for call in message.calls[1:]}
        split.append(replace(message, calls=message.calls[:1]))
    return split + [Message("assistant", calls=(call,)) for call in waiting.values()]


def _text_before_calls(messages: Messages) -> Messages:
    split: Messages = []
    for message in messages:
        if message.calls and message.text:
            split += [Message("assistant", message.content), replace(message, content="")]
        else:
            split.append(message)
    return split


def _text_into_result(messages: Messages) -> Messages:
    moved = list(messages)
    for index, message in enumerate(messages[:-1]):
        result = messages[index + 1]
        if message.calls and message.text and result.role == "tool":
            moved[index] = replace(message, content="")
            moved[index + 1] = replace(result, content=f"(Said with the call: {message.text})\n\n{result.text}")
    return moved


def _calls_as_text(messages: Messages) -> Messages:
    def written(message: Message) -> Message:
        calls = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
        lines = [message.text, *(json.dumps(call, ensure_ascii=False, default=str) for call in calls)]
        return replace(message, content="\n".join(filter(None, lines)), calls=())

    return [written(message) if message.calls else message for message in messages]


def _results_as_user(messages: Messages) -> Messages:
    return [Message("user", f"Tool result: {each.text}") if each.role == "tool" else each for each in messages]


_FIRST = [_one_system_message, _late_system_as_user, _name_results, _fill_empty_turns, _user_first, _join_neighbours]
_CALLS = [_user_into_result, _one_call_a_turn]
_LAST = [_system_as_user, _join_neighbours]
# The repairs of a plan are made one after another, until the conversation comes through. The mildest come first.
_PLANS: list[list[Repair]] = [
    [*_FIRST, *_CALLS, _text_before_calls, _system_first],
    [*_FIRST, *_CALLS, _text_into_result, *_LAST],
    [*_FIRST, *_CALLS, _text_before_calls, *_LAST],
    [*_FIRST, _calls_as_text, _results_as_user, _join_neighbours, *_LAST],
]


class _Shape(NamedTuple):
    """All that can decide what a template does with a message."""

    role: str
    has_text: bool
    has_reasoning: bool
    has_name: bool
    calls: tuple[int, ...]  # ids, numbered in the order in which they come
    call_id: int | None


class _Dropped(Exception):
    def __init__(self, index: int) -> None:
        self.index = index


class Repairs:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._knows_developer = bool(re.search("""['"]developer['"]""", template.source))
        self._cached = lru_cache(256)(self._needed)

    def apply(self, messages: Messages, with_tools: bool, variables: Mapping[str, object]) -> Messages:
        if not self._knows_developer:
            # OpenAI's newer name for system.
            messages = [replace(each, role="system") if each.role == "developer" else each for each in messages]
        messages = with_results_in_order(messages)
        flags = tuple((name, value) for name, value in variables.items() if isinstance(value, bool))
        places = _telling_places(messages)
        needed = self._cached if len(places) <= _CACHED_MESSAGES else self._needed
        try:
            repairs = needed(_shapes([messages[place] for place in places]), with_tools, flags)
        except _Dropped as dropped:
            place = places[dropped.index]
            cause = (
                f"The model's chat template would drop message {place}, whose role is {brief(messages[place].role)}."
            )
            raise RequestError(
                f"{cause} Leave it out, or give it a role that the template knows.", "messages"
            ) from None
        for repair in repairs:
            messages = repair(messages)
        return messages

    def _needed(
        self, shapes: tuple[_Shape, ...], with_tools: bool, flags: tuple[tuple[str, bool], ...]
    ) -> list[Repair]:
        skeleton = [_skeleton(index, shape) for index, shape in enumerate(shapes)]

        def lost(messages: Messages) -> list[int] | None:
            stop_if_abandoned()
            prompt = self._template.attempt(messages, PROBE_TOOLS if with_tools else (), dict(flags), True)
            return _lost(skeleton, prompt) if prompt and (TOOLS[0] in prompt or not with_tools) else None

        def after(repairs: list[Repair]) -> Messages:
            messages = skeleton
            for repair in repairs:
                messages = repair(messages)
            return messages

        missing = lost(skeleton)
        if missing == []:
            return []
        tried: set[tuple[Repair, ...]] = set()
        for plan in _PLANS:
            made: list[Repair] = []
            messages = skeleton
            for repair in plan:
                if (repaired := repair(messages)) == messages:
                    continue
                messages = repaired
                made.append(repair)
                if tuple(made) not in tried and lost(messages) == []:
                    for index in reversed(range(len(made) - 1)):
                        fewer = made[:index] + made[index + 1 :]
                        made = fewer if lost(after(fewer)) == [] else made
                    return made
                tried.add(tuple(made))
        if missing:
            raise _Dropped(missing[0])
        return []  # The template's own complaint says more than we can.


def _telling_places(messages: Messages) -> list[int]:
    """An agent's turns repeat a few shapes, and one of each shows all that a template does with them.

    A turn runs from one assistant message to the next. The last is kept too, since templates treat it apart.
    """
    starts = [place for place, message in enumerate(messages) if not place or message.role == "assistant"]
    turns = [range(start, end) for start, end in pairwise([*starts, len(messages)])]
    firsts: dict[tuple[_Shape, ...], range] = {}
    for turn in turns[:-1]:
        firsts.setdefault(_shapes(messages[turn.start : turn.stop]), turn)
    return [place for turn in (*firsts.values(), turns[-1]) for place in turn]


def _shapes(messages: Messages) -> tuple[_Shape, ...]:
    numbers: dict[str, int] = {}

    def number(call_id: str) -> int:
        return numbers.setdefault(call_id, len(numbers))

    return tuple(
        _Shape(
            message.role,
            has_text=bool(message.text.strip()),
            has_reasoning=bool(message.reasoning),
            has_name="name" in message.extra,
            calls=tuple(number(call.id) for call in message.calls),
            call_id=number(message.call_id) if message.call_id else None,
        )
        for message in messages
    )


def _skeleton(index: int, shape: _Shape) -> Message:
    calls = [
        Call(f"id{each:07}", "tool", {"city": f"Zat{index}call{place}z"}) for place, each in enumerate(shape.calls)
    ]
    return Message(
        shape.role,
        f"Zat{index}z" if shape.has_text else "",
        reasoning="thought" if shape.has_reasoning else "",
        calls=tuple(calls),
        call_id="" if shape.call_id is None else f"id{shape.call_id:07}",
        extra={"name": "tool"} if shape.has_name else {},
    )


def _lost(skeleton: Messages, prompt: str) -> list[int]:
    """The messages of which a label is missing. A late system message that has moved up counts too."""
    places = {label[0]: label.start() for label in _LABEL.finditer(prompt)}
    lost = []
    latest = -1  # the place of the latest message that is not a system message
    for index, message in enumerate(skeleton):
        labels = [message.text, *(call.arguments["city"] for call in message.calls)]
        found = [places.get(label) for label in labels if label]
        seen = [place for place in found if place is not None]
        if len(seen) < len(found) or (message.role in _SYSTEM and any(place < latest for place in seen)):
            lost.append(index)
        if message.role not in _SYSTEM:
            latest = max([latest, *seen])
    return lost
