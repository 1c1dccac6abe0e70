"""Rewrites the reference tables of docs/settings.md, and docs/settings.schema.json, from the schema."""

import json
from pathlib import Path
from typing import Any

from autodeploy.configs.json_schema import settings_schema
from autodeploy.configs.schema import Config, Section

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGE = DOCS / "settings.md"
SCHEMA = DOCS / "settings.schema.json"
MARK = "<!-- scripts/settings_doc.py writes the rest of this page from configs/schema.py. -->\n"
TYPES = {"integer": "integer", "number": "number", "boolean": "true or false", "string": "text", "object": "mapping"}


def updated(page: str) -> str:
    return page.partition(MARK)[0] + MARK + tables("Top level", Config)


def tables(title: str, section: type[Section]) -> str:
    rows = ["| Setting | Takes | Default | Meaning |", "|---|---|---|---|"]
    for name, field in section.model_json_schema()["properties"].items():
        default = "`" + json.dumps(field["default"]).strip('"') + "`"
        if name in section.sections():
            default = f"[below](#{name})"
        elif name == "transforms":
            default = "[default.yaml](../configs/default.yaml)"
        rows.append(f"| `{name}` | {takes(field)} | {default} | {field['description']} |")
    nested = "".join(tables(f"`{name}`", inner) for name, inner in section.sections().items())
    return f"\n## {title}\n\n" + "\n".join(rows) + "\n" + nested


def takes(field: dict[str, Any]) -> str:
    if "anyOf" in field:
        return " or ".join(map(takes, field["anyOf"]))
    if "enum" in field or "const" in field:
        return ", ".join(f"`{choice}`" for choice in field.get("enum") or [field["const"]])
    kind = field.get("type", "object")
    return f"list of {takes(field['items'])}" if kind == "array" else TYPES.get(kind, kind)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    SCHEMA.write_text(json.dumps(settings_schema(), indent=2) + "\n", encoding="utf-8")
