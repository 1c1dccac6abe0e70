"""A reply is a stream of events. Each API renders them, and a whole answer is their sum."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class CallStart:
    id: str
    name: str


@dataclass(slots=True)
class Arguments:
    """More of the JSON text of the latest call's arguments."""

    text: str


@dataclass(slots=True)
class CallEnd:
    """The latest call is whole. One that the token limit cuts off has no end."""


@dataclass(slots=True)
class CallFailed:
    """The latest call turned out to be malformed. Its arguments are left as invalid JSON, and its text follows."""


Event = Reasoning | Text | CallStart | Arguments | CallEnd | CallFailed


def without_failed_calls(events: Iterable[Event]) -> list[Event]:
    """An answer that is not streamed can take back a call that went wrong."""
    kept: list[Event] = []
    for event in events:
        if isinstance(event, CallFailed):
            while not isinstance(kept.pop(), CallStart):
                pass
        else:
            kept.append(event)
    return kept


def joined(events: Iterable[Event]) -> list[Event]:
    """The events, with each run of pieces of one kind as one."""
    result: list[Event] = []
    kind: type[Reasoning | Text | Arguments] | None = None
    pieces: list[str] = []
    for event in events:
        if kind and type(event) is not kind:
            result.append(kind("".join(pieces)))
            kind = None
            pieces = []
        if isinstance(event, Text | Reasoning | Arguments):
            kind = type(event)
            pieces.append(event.text)
        else:
            result.append(event)
    if kind:
        result.append(kind("".join(pieces)))
    return result


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str = ""


@dataclass
class Reply:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def of(cls, events: Iterable[Event]) -> Self:
        thoughts = []
        texts = []
        calls = []
        for event in joined(without_failed_calls(events)):
            match event:
                case Reasoning(text):
                    thoughts.append(text)
                case Text(text):
                    texts.append(text)
                case CallStart(call_id, name):
                    calls.append(ToolCall(call_id, name))
                case Arguments(text):
                    calls[-1].arguments += text
        return cls("".join(thoughts), "".join(texts), calls)

    def message(self) -> dict[str, Any]:
        """In OpenAI's form, which can be appended to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.calls
        ]
        return {
            "role": "assistant",
            "content": self.text or (None if calls else ""),
            "reasoning_content": self.reasoning or None,
            "tool_calls": calls,
        }
