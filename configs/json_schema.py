"""JSON Schemas for editors. They accept what a file may hold: aliases and short forms as well as our own names."""

from typing import Any

from autodeploy.configs.aliases import ALIASES, ALREADY_SO, NOT_NEEDED, VALUE_ALIASES
from autodeploy.configs.registry import Registry
from autodeploy.configs.schema import Config, Section

Schema = dict[str, Any]

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def settings_schema() -> Schema:
    schema = Config.model_json_schema()
    _add_short_forms(schema, schema, Config)
    for key, values in VALUE_ALIASES.items():
        _find(schema, key)["enum"] += list(values)
    for name, alias in ALIASES.items():
        own = {key: rule for key, rule in _find(schema, alias.setting).items() if key not in ("default", "title")}
        if alias.convert:
            own = {"type": "boolean"} if alias.is_switch else {"type": ["integer", "string", "object"]}
        _add(schema, name, own | {"description": f"Another name for {alias.setting}."})
    for name, accepted in ALREADY_SO.items():
        _add(schema, name, {"enum": list(accepted), "description": "It is so anyway."})
    top = schema["properties"]
    top |= {name: {"description": f"Not needed: {reason}."} for name, reason in NOT_NEEDED.items()}
    # vLLM's files spell a key as its flag.
    top |= {name.replace("_", "-"): {"$ref": f"#/properties/{name}"} for name in top if "_" in name}
    return _DIALECT | schema | {"title": "AutoDeploy settings", "type": ["object", "null"]}


def registry_schema() -> Schema:
    schema = Registry.model_json_schema()
    # A file may also be the bare list.
    listed = {"type": ["object", "array", "null"], "items": schema["properties"]["models"]["items"]}
    return _DIALECT | schema | listed | {"title": "AutoDeploy registry"}


def _add_short_forms(schema: Schema, own: Schema, section: type[Section]) -> None:
    for inner in section.sections().values():
        _add_short_forms(schema, schema["$defs"][inner.__name__], inner)
    for name, rules in own["properties"].items():
        others: list[Schema] = [{"type": "null"}] if name in section.groups() else []
        if rules.get("type") == "array" and rules["items"].get("type") == "string":
            others.append({"type": ["string", "null"] if name == "plugins" else "string"})
        if name == "cuda_graph_config":
            others.append({"type": "boolean"})
        if name == "transforms":
            rules["additionalProperties"] = {"type": ["object", "boolean", "null"]}
        if others:
            shown = {key: rules.pop(key) for key in ("description", "default") if key in rules}
            own["properties"][name] = {"anyOf": [rules, *others], **shown}


def _add(schema: Schema, key: str, rules: Schema) -> None:
    """A dotted key may be in one of our sections, or in a mapping that only they have."""
    section, _, name = key.rpartition(".")
    if section and section not in Config.sections():
        schema["properties"].setdefault(section, {"type": "object"}).setdefault("properties", {})[name] = rules
    else:
        _properties(schema, section)[name] = rules


def _properties(schema: Schema, dotted_section: str) -> Schema:
    section: type[Section] = Config
    for name in filter(None, dotted_section.split(".")):
        section = section.sections()[name]
    return (schema if section is Config else schema["$defs"][section.__name__])["properties"]


def _find(schema: Schema, key: str) -> Schema:
    section, _, name = key.rpartition(".")
    return _properties(schema, section)[name]
