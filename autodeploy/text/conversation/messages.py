"""Read messages and tools in OpenAI's chat form. Every API and the offline interface come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from reprlib import repr as brief
from typing import Any

from pydantic_core import from_json

from autodeploy.errors import RequestError
from autodeploy.text.conversation.images import image_of, new_label

Json = dict[str, Any]
Part = Json  # {"type": "text", "text": ...}

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_READ_KEYS = {"role", "content", "tool_calls", "tool_call_id", *_REASONING_KEYS}
_TEXT_TYPES = ("text", "input_text", "output_text")
_NAME_CHARACTERS = 256  # of a tool. OpenAI allows 64, and Anthropic 128.


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Json


@dataclass(frozen=True)
class Message:
    role: str
    content: str | tuple[Part, ...] = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # of the call that a tool message answers
    extra: Json = field(default_factory=dict)  # keys that only a template may know, such as `name`
    images: Mapping[str, object] = field(default_factory=dict)  # as they were given, by their labels in the content

    @property
    def parts(self) -> tuple[Part, ...]:
        if isinstance(self.content, str):
            return (text_part(self.content),)
        return self.content

    @property
    def text(self) -> str:
        return "\n".join(part["text"] for part in self.parts)


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def read_messages(messages: object) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError(f"A conversation must be a non-empty list of messages, not {brief(messages)}.", "messages")
    return [_read_message(message) for message in messages]


def _read_message(given: Any) -> Message:
    if hasattr(given, "model_dump"):  # a reply of OpenAI's client, sent back as it is
        given = given.model_dump()
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise RequestError(f"A message must have a role and content, not {brief(given)}.", "messages")
    content = given.get("content")
    if content is None and given["role"] in ("assistant", "tool"):
        content = ""
    content, thoughts, images = _read_content(content)
    reasoning = next((given[key] for key in _REASONING_KEYS if given.get(key)), thoughts)
    if not isinstance(reasoning, str):
        raise RequestError(f"A message's reasoning must be a string, not {brief(reasoning)}.", "messages")
    calls = given.get("tool_calls") or ()
    if not isinstance(calls, list | tuple):
        raise RequestError(f"A message's tool_calls must be a list, not {brief(calls)}.", "messages")
    # Templates test for a key, so one that is null must go.
    extra = {key: value for key, value in given.items() if key not in _READ_KEYS and value is not None}
    call_id = str(given.get("tool_call_id") or "")
    return Message(given["role"], content, reasoning, tuple(map(_read_call, calls)), call_id, extra, images)


def _read_content(content: object) -> tuple[str | tuple[Part, ...], str, dict[str, object]]:
    """The content, and the reasoning and images that were parts of it. No other code looks at a client's parts."""
    if isinstance(content, str):
        return content, "", {}
    wanted = "A message's content must be a string or a list of text and image parts"
    if not isinstance(content, list | tuple):
        raise RequestError(f"{wanted}, not {brief(content)}.", "messages")
    parts = []
    thoughts = []
    images: dict[str, object] = {}
    for part in content:
        match part:
            case {"type": kind, "text": str()} if kind in _TEXT_TYPES:
                parts.append({**part, "type": "text"})
            case {"type": "refusal", "refusal": str(text)}:
                parts.append(text_part(text))
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case _ if (image := image_of(part)) is not None:
                label = new_label()
                images[label] = image
                parts.append(text_part(label))
            case _:
                raise RequestError(f"{wanted}, not {brief(part)}.", "messages")
    return tuple(parts) or "", "\n".join(thoughts), images


def _read_call(given: object) -> Call:
    match given:
        case {"function": {"name": str(name), **function}, **call}:
            return Call(str(call.get("id") or ""), checked_name(name), _read_arguments(function.get("arguments")))
        case {"name": str(name), **call}:
            return Call(str(call.get("id") or ""), checked_name(name), _read_arguments(call.get("arguments")))
    wanted = '{"id": ID, "function": {"name": NAME, "arguments": JSON}}'
    raise RequestError(f"A tool call must be {wanted}, not {brief(given)}.", "messages")


def checked_name(name: str) -> str:
    """A template may print a tool's name again with each of thousands of results."""
    if len(name) > _NAME_CHARACTERS:
        raise RequestError(f"The tool name {brief(name)} is over {_NAME_CHARACTERS} characters. Shorten it.", "tools")
    return name


def _read_arguments(given: object) -> Json:
    """Clients send JSON text. It is empty for a tool without parameters, and broken for a call that was cut off."""
    arguments = given
    if isinstance(given, str):
        try:
            arguments = from_json(given.strip() or "{}")  # It limits the depth.
        except (ValueError, TypeError):
            arguments = given
    if arguments is None:
        return {}
    return dict(arguments) if isinstance(arguments, Mapping) else {"arguments": arguments}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Json
    strict: bool
    definition: Json  # as it was given, since a template prints it with the client's own keys


def read_tools(tools: object) -> list[Tool]:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise RequestError(f"tools must be a list, not {brief(tools)}.", "tools")
    return [_read_tool(index, tool) for index, tool in enumerate(tools)]


def _read_tool(index: int, given: Any) -> Tool:
    if callable(given):
        from transformers.utils import get_json_schema

        try:
            given = get_json_schema(given)
        except Exception as error:  # transformers has no common class for these
            raise RequestError(f"tools.{index} cannot be described: {error}", "tools") from error
    match given:
        case {"function": {"name": str(name), **function}} | {"name": str(name), **function} if name:
            parameters = function.get("parameters") or {}
            if isinstance(parameters, Mapping):
                return Tool(checked_name(name), dict(parameters), function.get("strict") is True, dict(given))
    wanted = '{"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}'
    raise RequestError(f"tools.{index} must be {wanted}, not {brief(given)}.", "tools")
