"""What a tool's JSON schema says of a value's type, through references and unions."""

from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

from autodeploy.text.conversation.messages import Json
from autodeploy.text.syntax.spec import JSON_TYPES

_PYTHON_NAMES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array"}
_PYTHON_NAMES |= {"dict": "object", "NoneType": "null"}
_UNIONS = ("anyOf", "oneOf", "allOf")


def type_of(value: object) -> str:
    return _PYTHON_NAMES.get(type(value).__name__, "object")


@dataclass(frozen=True)
class Schema:
    """A client's schema may be anything, so nothing here raises."""

    node: object
    root: Json

    @cached_property
    def branches(self) -> list[Json]:
        """The schema, and all that it refers to or is a union of."""
        found: dict[int, Json] = {}
        pending = [self.node]
        while pending:
            node = pending.pop()
            if not isinstance(node, dict) or id(node) in found:
                continue
            found[id(node)] = node
            pending.append(self.target(node))
            for keyword in _UNIONS:
                if isinstance(node.get(keyword), list):
                    pending += reversed(node[keyword])
        return list(found.values())

    @cached_property
    def types(self) -> set[str]:
        """Empty if the schema does not say."""
        types: set[str] = set()
        for branch in self.branches:
            named = branch.get("type")
            names = [name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)]
            types.update(_PYTHON_NAMES.get(name, name.lower()) for name in names)
            if not names and isinstance(branch.get("enum"), list):
                types.update(map(type_of, branch["enum"]))
            if not names and "const" in branch:
                types.add(type_of(branch["const"]))
            if branch.get("nullable") is True and names:
                types.add("null")
        if "number" in types:
            types.add("integer")
        return types & set(JSON_TYPES)

    @cached_property
    def properties(self) -> dict[str, "Schema"]:
        alternatives: dict[str, list[object]] = {}
        for branch in self.branches:
            if isinstance(branch.get("properties"), dict):
                for key, node in branch["properties"].items():
                    alternatives.setdefault(key, []).append(node)
        return {key: self._any_of(nodes) for key, nodes in alternatives.items()}

    @cached_property
    def items(self) -> "Schema":
        return self._under("items")

    @cached_property
    def others(self) -> "Schema":
        """Of the properties that are not named."""
        return self._under("additionalProperties")

    @property
    def is_closed(self) -> bool:
        return any(branch.get("additionalProperties") is False for branch in self.branches)

    def member(self, key: str) -> "Schema":
        return self.properties.get(key, self.others)

    def target(self, node: Json) -> object:
        """What a node's $ref points to, if that is within the schema."""
        reference = node.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target: object = self.root
        for step in unquote(reference).split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target

    def _under(self, keyword: str) -> "Schema":
        return self._any_of([branch[keyword] for branch in self.branches if keyword in branch])

    def _any_of(self, nodes: list[object]) -> "Schema":
        if not nodes:
            return Schema({}, self.root)
        return Schema(nodes[0] if len(nodes) == 1 else {"anyOf": nodes}, self.root)
