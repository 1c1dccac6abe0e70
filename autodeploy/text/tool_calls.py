"""Tool calls as models write them, in two formats:

Hermes and Qwen    <tool_call>{"name": "f", "arguments": {...}}</tool_call>, after any text
Llama 3            {"name": "f", "parameters": {...}}, as the whole answer
"""

import json
import re
import uuid
from collections.abc import Collection, Mapping
from typing import Any

from autodeploy.text.grammar import JSON_STYLE

_OPEN, _CLOSE, _PYTHON = "<tool_call>", "</tool_call>", "<|python_tag|>"
_BEFORE_CALL = re.compile(rf"[\s;]*(?:{_OPEN}|{re.escape(_PYTHON)})?\s*(?=\{{)")
_AFTER_CALL = re.compile(rf"[\s;]*(?:{_CLOSE})?\s*")


def grammar(schemas: Mapping[str, Any], several: bool, template: str, added_tokens: Mapping[str, int]) -> str:
    """A Lark grammar for a call of one of the tools, or several, in the format that the chat template teaches."""

    def tag(text: str) -> str:
        return f"<[{added_tokens[text]}]>" if text in added_tokens else json.dumps(text)

    hermes = _OPEN in template
    key, separator = ("arguments", "\n") if hermes else ("parameters", "; ")
    heads = [f'{{"name": {json.dumps(name)}, "{key}": ' for name in schemas]
    # Each schema is a grammar of its own, so that its references stay valid.
    arguments = [json.dumps({"type": "object", "x-guidance": JSON_STYLE, **schema}) for schema in schemas.values()]
    return "\n".join([
        f"start: call ({json.dumps(separator)} call)*" if several else "start: call",
        f'call: {tag(_OPEN)} "\\n" tool "}}\\n" {tag(_CLOSE)}' if hermes else 'call: tool "}"',
        "tool: " + " | ".join(f"{json.dumps(head)} arguments_{index}" for index, head in enumerate(heads)),
        *(f"arguments_{index}: %json {schema}" for index, schema in enumerate(arguments)),
    ])  # fmt: skip


def plain_length(text: str) -> int:
    """How much of an unfinished answer is content, whatever follows."""
    start = text.lstrip()
    if start.startswith(("{", _PYTHON)) or _PYTHON.startswith(start):
        return 0
    end = text.find(_OPEN)
    if end < 0:
        last = text.rfind("<")
        end = last if last >= 0 and _OPEN.startswith(text[last:]) else len(text)
    return len(text[:end].rstrip())


def split(text: str, names: Collection[str]) -> tuple[str, list[dict[str, Any]]]:
    """A finished answer's content and calls. From where it stops being well-formed calls, it is content."""
    start = end = plain_length(text)
    calls = []
    while before := _BEFORE_CALL.match(text, end):
        try:
            call, after = json.JSONDecoder().raw_decode(text, before.end())
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            if name not in names or not isinstance(arguments, dict):
                break
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
        except (ValueError, KeyError, TypeError, RecursionError):
            break
        function = {"name": name, "arguments": written}
        calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
        end = _AFTER_CALL.match(text, after).end()  # type: ignore[union-attr]
    return text[:start] + text[end:], calls
