"""JSON schemas, as llguidance is given them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

Json = dict[str, Any]

# Where whitespace is free, a model can spend all its tokens on it.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_OF_NAMES = ("properties", "patternProperties", "$defs", "definitions")
_OF_SCHEMAS = ("items", "prefixItems", "additionalProperties", "additionalItems", "anyOf", "oneOf", "allOf")
_UNSUPPORTED = {"propertyNames", "uniqueItems", "not", "if", "then", "else", "contains", "minContains", "maxContains"}
_UNSUPPORTED |= {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# Look-around, back-references and word boundaries.
_BEYOND_REGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\(\?P=|\\[1-9kbB])")


def styled(schema: Json, style: Json = JSON_STYLE) -> Json:
    own = schema.get("x-guidance")
    return schema | {"x-guidance": style | (own if isinstance(own, dict) else {})}


def mapped(schema: object, change: Callable[[Json], Json]) -> Any:
    """A copy with `change` applied to each schema in it. A property's name is never taken for a keyword."""
    if isinstance(schema, list):
        return [mapped(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    node = change(dict(schema))
    for keyword, value in node.items():
        if keyword in _OF_SCHEMAS:
            node[keyword] = mapped(value, change)
        elif keyword in _OF_NAMES and isinstance(value, Mapping):
            node[keyword] = {name: mapped(each, change) for name, each in value.items()}
    return node


def without_unknown_formats(schema: Json) -> Json:
    """A format that validators do not know, such as pydantic's `path`, rules nothing out."""

    def change(node: Json) -> Json:
        if not (isinstance(node.get("format"), str) and node["format"] in _FORMATS):
            node.pop("format", None)
        return node

    return mapped(schema, change)


def enforceable(schema: Json) -> tuple[Json, list[str]]:
    """The part of a schema that a grammar can hold, and the keywords that had to go."""
    dropped: set[str] = set()

    def change(node: Json) -> Json:
        unwanted = _UNSUPPORTED & node.keys()
        if "format" in node and not (isinstance(node["format"], str) and node["format"] in _FORMATS):
            unwanted.add("format")
        if _BEYOND_REGULAR.search(str(node.get("pattern", ""))):
            unwanted.add("pattern")
        patterns = node.get("patternProperties")
        if isinstance(patterns, Mapping) and (len(patterns) > 1 or any(map(_BEYOND_REGULAR.search, patterns))):
            unwanted |= {"patternProperties", "additionalProperties"} & node.keys()
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node["oneOf"]
            unwanted.add("oneOf")
        dropped.update(unwanted)
        return {keyword: value for keyword, value in node.items() if keyword not in unwanted}

    # Keywords that we do not know either are ignored, with a warning when the grammar is compiled.
    return mapped(schema, change) | {"x-guidance": {"lenient": True}}, sorted(dropped)
