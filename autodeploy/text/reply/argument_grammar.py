"""The grammar of tagged arguments: each key at most once and in any order, with a value that fits its schema."""

import json
import re
from collections.abc import Callable

from autodeploy.text.json_schema import Json, mapped
from autodeploy.text.reply.lark import ANYTHING, Lark, quoted, text_before_slots
from autodeploy.text.reply.schemas import Schema
from autodeploy.text.syntax import markup
from autodeploy.text.syntax.markup import KEY, TOKEN_START
from autodeploy.text.syntax.spec import JSON_TYPES, TaggedArguments, Typing, ValueForm

_TRACKED_KEYS = 64  # the bits of a rule's parameter
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*",
    "ipv4": r"(25[0-5]|2[0-4][0-9]|1?[1-9]?[0-9])(\.(25[0-5]|2[0-4][0-9]|1?[1-9]?[0-9])){3}",
}
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)

Member = Callable[[str, Schema], str]  # the expression for a key, or for any key if that is empty


class ArgumentGrammar:
    """For one tool."""

    def __init__(self, lark: Lark, tagged: TaggedArguments, closer: str, name: str, parameters: Json) -> None:
        self._lark = lark
        self._tagged = tagged
        self._closer = closer
        self._name = name
        self._root = Schema(parameters, parameters)
        self._nested: dict[int, str] = {}
        self._comma = '", "' if tagged.has_single_quotes else '","'

    def rule(self) -> str:
        """From the end of the tool's name to the end of the call."""
        tagged = self._tagged
        pieces = (tagged.first, tagged.separator, self._closer, tagged.empty)
        first, separator, closer, empty = (self._lark.markup(piece, self._name) for piece in pieces)
        return self._members(self._root, self._argument, first, separator, closer, empty)

    def _members(self, schema: Schema, member: Member, first: str, separator: str, closer: str, empty: str) -> str:
        lark = self._lark
        # What one branch of a union requires, another may not.
        branches = [branch for branch in schema.branches if isinstance(branch.get("required"), list)]
        required = [key for key in branches[0]["required"] if isinstance(key, str) and key] if branches else []
        keys = list(dict.fromkeys([*required, *filter(None, schema.properties)]))
        if not keys and (schema.is_closed or self._tagged.item_key):
            return lark.rule(empty)
        if not keys:
            one = lark.rule(member("", schema.others))
            return lark.rule(empty, f"{first} {one} ({separator} {one})* {closer}")

        next_member = lark.new_name()
        rest = lark.new_name()
        alternatives = []
        for bit, key in enumerate(keys):
            one = lark.rule(member(key, schema.member(key)))
            is_tracked = bit < _TRACKED_KEYS
            alternatives.append(
                f"{one} {rest}::set_bit({bit}) %if bit_clear({bit})" if is_tracked else f"{one} {rest}::_"
            )
        lark.define(f"{next_member}::_", " | ".join(alternatives))
        more = f" %if not(is_ones([0:{len(keys)}]))" if len(keys) <= _TRACKED_KEYS else ""
        needed = min(len(set(required)), _TRACKED_KEYS)
        done = f" %if is_ones([0:{needed}])" if needed else ""
        lark.define(f"{rest}::_", f"{lark.rule(separator)} {next_member}::_{more} | {lark.rule(closer)}{done}")
        return lark.rule(f"{first} {next_member}::0x0", *([] if required else [empty]))

    def _argument(self, key: str, schema: Schema) -> str:
        """A key and its value, in the form of each type that the value may have."""
        lark = self._lark
        tagged = self._tagged
        types = schema.types or set(JSON_TYPES)
        alternatives = []
        string = tagged.forms["string"]
        if "string" in types and string.typing is not Typing.LITERAL and string.after:
            alternatives.append(f"{lark.markup(KEY + string.before, key=key)} {self._raw(schema, string, key)}")
            types = types - {"string"}
        by_form: dict[ValueForm, set[str]] = {}
        for kind in sorted(types):
            by_form.setdefault(tagged.forms[kind], set()).add(kind)
        for form, kinds in by_form.items():
            value = self._literal(schema, kinds)
            alternatives.append(f"{lark.markup(KEY + form.before, key=key)} {value} {lark.markup(form.after, key=key)}")
        return lark.rule(*alternatives)

    def _literal(self, schema: Schema, types: set[str]) -> str:
        """JSON is read wherever a literal is, so only what a model would not write as JSON needs rules of its own."""
        tagged = self._tagged
        is_plain = not any("enum" in branch or "const" in branch for branch in schema.branches)
        alternatives: list[str] = []
        left = set(types)
        if is_plain and "boolean" in left:
            alternatives += map(quoted, tagged.constants[:2])
            left.remove("boolean")
        if is_plain and "null" in left:
            alternatives.append(quoted(tagged.constants[2]))
            left.remove("null")
        if tagged.quote and "string" in left:
            form = ValueForm(tagged.quote, tagged.quote, Typing.STRING)
            alternatives.append(f"{self._lark.markup(tagged.quote)} {self._raw(schema, form, '')}")
            left.remove("string")
        if tagged.has_single_quotes and "string" in left:
            body = _strings(schema)
            characters = r"/([^'\\\n]|\\[nrt\\'])*/" if body == ANYTHING else rf"(({body}) & /[^'\\\n]*/)"
            alternatives.append(self._lark.terminal(f""" "'" {characters} "'" """))
        if is_plain and (tagged.quote or tagged.item_key or tagged.has_single_quotes) and left & {"array", "object"}:
            alternatives.append(self._container(schema, left))
            if not tagged.has_single_quotes:
                left -= {"array", "object"}
        if left:
            alternatives.append(self._json(schema, left))
        return self._lark.rule(*alternatives)

    def _container(self, schema: Schema, types: set[str]) -> str:
        """A list or an object in the model's own notation. A schema may refer to itself."""
        lark = self._lark
        identity = hash(tuple(id(branch) for branch in schema.branches if branch.keys() - {"anyOf"}))
        if identity in self._nested:
            return self._nested[identity]
        name = self._nested[identity] = lark.new_name()
        alternatives = []
        if "array" in types:
            alternatives.append(self._list(schema))
        if "object" in types and self._tagged.item_key:
            separator = lark.markup(self._tagged.separator)
            alternatives.append(self._members(schema, self._argument, separator, separator, "", ""))
        elif "object" in types:
            alternatives.append(self._members(schema, self._bare_member, '"{"', self._comma, '"}"', '"{" "}"'))
        lark.define(name, " | ".join(alternatives))
        return name

    def _list(self, schema: Schema) -> str:
        lark = self._lark
        least = max(self._bounds(schema, "minItems"), default=0)
        most = min(self._bounds(schema, "maxItems"), default=None)
        if self._tagged.item_key:
            item = f"{lark.markup(self._tagged.separator)} {self._argument(self._tagged.item_key, schema.items)}"
            return lark.rule(f"({item}){{{least},{'' if most is None else most}}}" if most != 0 else "")
        item = self._literal(schema.items, schema.items.types or set(JSON_TYPES))
        others = (
            f"({self._comma} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}" if most != 1 else ""
        )
        return lark.rule(*([] if most == 0 else [f'"[" {item} {others} "]"']), *([] if least else ['"[" "]"']))

    def _bare_member(self, key: str, schema: Schema) -> str:
        written = key if re.fullmatch(r"[\w.$@\-]*", key) else json.dumps(key)
        form = f"'{KEY}': " if self._tagged.has_single_quotes and written == key else f"{KEY}:"
        return f"{self._lark.markup(form, key=written)} {self._literal(schema, schema.types or set(JSON_TYPES))}"

    @staticmethod
    def _bounds(schema: Schema, keyword: str) -> list[int]:
        return [branch[keyword] for branch in schema.branches if isinstance(branch.get(keyword), int)]

    def _json(self, schema: Schema, types: set[str]) -> str:
        node = schema.node if isinstance(schema.node, dict) else {}
        if types != (schema.types or set(JSON_TYPES)):
            node = {"allOf": [node, {"type": sorted(types)}]}
        if '"$ref"' in json.dumps(node):
            node = mapped(node, _into_root) | {"$defs": {"root": mapped(schema.root, _into_root)}}
        options = {key: value for key, value in schema.root.items() if key == "x-guidance"}
        return self._lark.json(node | options)

    def _raw(self, schema: Schema, form: ValueForm, key: str) -> str:
        """A string in which nothing is escaped, and what ends it."""
        lark = self._lark
        after = form.after.replace(KEY, key)
        plain = text_before_slots(after)
        if markup.is_strong(after):
            tag = markup.TAG.search(plain)
            plain = plain[: tag.end()] if tag else plain
            ends = [plain.strip()] if tag or not after.removeprefix(plain).startswith(TOKEN_START) else []
        else:
            ends = [after + following.strip()[:1] for following in (self._tagged.separator, self._closer)]
        conditions = [f"~({ANYTHING} {quoted(end)} {ANYTHING})" for end in ends]
        body = _strings(schema)
        # The reader does not need the padding, and a model that leaves it out should not be stopped.
        ending = plain.lstrip() if body == ANYTHING else plain
        text = lark.terminal(f"({' & '.join([f'({body})', *conditions])}) {quoted(ending) if ending else ''}")
        return f"{text} {lark.markup(after.removeprefix(plain))}"


def _strings(schema: Schema) -> str:
    """A terminal's expression for the strings that a schema allows."""
    branches = [branch for branch in schema.branches if "string" in Schema(_own(branch), {}).types]
    return " | ".join(map(_strings_of, branches)) or ANYTHING


def _own(branch: Json) -> Json:
    return {keyword: branch[keyword] for keyword in ("type", "enum", "const") if keyword in branch}


def _into_root(node: Json) -> Json:
    node.pop("$id", None)
    if isinstance(node.get("$ref"), str) and node["$ref"].startswith("#"):
        node["$ref"] = "#/$defs/root" + node["$ref"][1:]
    return node


def _strings_of(branch: Json) -> str:
    from llguidance import regex_to_lark

    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    if isinstance(listed, list) and (strings := [each for each in listed if isinstance(each, str)]):
        return f"({' | '.join(map(quoted, strings))})"
    conditions = []
    if isinstance(pattern := branch.get("pattern"), str):
        pieces = _REGEX_PIECE.findall(pattern)
        unanchored = "".join(piece for piece in pieces if piece not in "^$")
        # A pattern may match anywhere, and what it matches whole is always allowed.
        before = "" if "^" in pieces else ANYTHING
        after = "" if "$" in pieces else ANYTHING
        conditions.append(f"({before} /({regex_to_lark(unanchored, 'dw')})/ {after})")
    if isinstance(branch.get("format"), str) and branch["format"] in _FORMATS:
        conditions.append(f"/{_FORMATS[branch['format']]}/")
    if "minLength" in branch or "maxLength" in branch:
        least, most = (branch.get(keyword) for keyword in ("minLength", "maxLength"))
        conditions.append(
            f"/(?s:.{{{least if isinstance(least, int) else 0},{most if isinstance(most, int) else ''}}})/"
        )
    return " & ".join(conditions) or ANYTHING
