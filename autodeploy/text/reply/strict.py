"""The last check of a strict tool's arguments. A model can spell a call in ways that its grammar does not foresee."""

import json
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from autodeploy.errors import RequestError
from autodeploy.text.conversation.messages import Tool
from autodeploy.text.grammar import try_compiling
from autodeploy.text.json_schema import JSON_STYLE, Json, without_unknown_formats
from autodeploy.text.reply.schemas import Schema

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


def strict_schema(tool: Tool) -> Json:
    return {"type": "object", **without_unknown_formats(tool.parameters or {"additionalProperties": False})}


def check_schemas(tools: Sequence[Tool]) -> None:
    """For strict tools whose schemas are in no grammar, where a fault would otherwise show."""
    if not tools:
        return
    from llguidance import LLMatcher

    grammar = "start: " + " | ".join(f"%json {json.dumps(strict_schema(tool))}" for tool in tools)
    try_compiling(grammar)
    if fault := LLMatcher.validate_grammar(grammar):
        raise RequestError(f"A strict tool's schema cannot be enforced ({fault[:200]}). Change it.", "tools")


def fits(tool: Tool, arguments: str) -> bool:
    """By the same library as the grammar, so that the two agree, and no pattern can take exponential time.

    The schema must have passed `check_schemas`, or have been compiled as part of a grammar.
    """
    schema = strict_schema(tool)
    reordered = json.dumps(_in_order(json.loads(arguments), Schema(schema, schema)), ensure_ascii=False)
    for text in dict.fromkeys([arguments, reordered.replace("\x7f", "\\u007f")]):
        matcher = _compiled(json.dumps(schema)).deep_copy()
        if matcher.consume_tokens(list(text.encode())) and matcher.is_accepting():
            return True
    return False


def _in_order(value: object, schema: Schema) -> object:
    """llguidance takes properties only in the schema's order."""
    if isinstance(value, list):
        return [_in_order(item, schema.items) for item in value]
    if isinstance(value, dict):
        keys = dict.fromkeys([*(key for key in schema.properties if key in value), *value])
        return {key: _in_order(value[key], schema.member(key)) for key in keys}
    return value


@lru_cache(32)
def _compiled(schema: str) -> "LLMatcher":
    from llguidance import LLMatcher

    return LLMatcher(_bytes(), LLMatcher.grammar_from_json_schema(schema, defaults=JSON_STYLE), log_level=0)


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
