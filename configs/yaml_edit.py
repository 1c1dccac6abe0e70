"""Change values in a user's YAML text. Every other character stays, so its comments, order and style do too."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import yaml

Key = str | int

_NEWLINE = re.compile(r"\r\n?|\n")


def put(text: str, path: Sequence[Key], value: Any) -> str:
    """The text with `value` at `path`. Keys that it lacks are added, and so is the item just past a list's end."""
    newline = first[0] if (first := _NEWLINE.search(text)) else "\n"
    node = yaml.compose(text, _Loader)
    if node is None or _is_null(node):
        start, end = (len(text), len(text)) if node is None else _span(node)
        return _add_lines(
            text[:start] + text[end:], len(text) - (end - start), _block(_nested(path, value), 0), newline
        )
    for depth, key in enumerate(path):
        rest = path[depth + 1 :]
        child = _child(node, key)
        if child is None:
            return _append(text, node, _nested([key, *rest], value), newline)
        if rest and _is_empty(child) and _is_block(node) and isinstance(node, yaml.MappingNode):
            start, end = _span(child)
            before = text[:start].rstrip(" ")
            lines = _block(_nested(rest, value), _column(text, node) + 2)
            return _add_lines(before + text[end:], len(before), lines, newline)
        if not rest or isinstance(child, yaml.ScalarNode):
            start, end = _span(child)
            space = " " if start == end else ""
            return text[:start] + space + _flow(_nested(rest, value)) + text[end:]
        node = child
    raise ValueError("the path is empty")


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """An alias is a leaf in its own place. PyYAML would give the node of its anchor."""
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        alias = self.get_event()
        return yaml.ScalarNode("alias", alias.anchor, alias.start_mark, alias.end_mark)


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)  # A list is indented under its key.

    def choose_scalar_style(self) -> str:
        """A text that our reader would take for a number, such as the digest 12e456, gets quotes."""
        event = self.event
        is_text = isinstance(event, yaml.ScalarEvent) and event.tag == self.DEFAULT_SCALAR_TAG
        if is_text and re.fullmatch(r"[-+0-9._eE]+", event.value):  # type: ignore[union-attr]
            return '"'
        return super().choose_scalar_style()


def _block(value: Any, column: int) -> list[str]:
    text = yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=sys.maxsize, allow_unicode=True)
    return [" " * column + line for line in text.splitlines()]


def _flow(value: Any) -> str:
    options: dict[str, Any] = {"sort_keys": False, "width": sys.maxsize, "allow_unicode": True}
    return yaml.dump([value], Dumper=_Dumper, default_flow_style=True, **options).strip()[1:-1]


def _nested(path: Sequence[Key], value: Any) -> Any:
    for key in reversed(path):
        value = [value] if isinstance(key, int) else {key: value}
    return value


def _append(text: str, node: yaml.Node, more: Any, newline: str) -> str:
    """Adds the keys of a mapping, or the items of a list, at the end of one."""
    if _is_block(node):
        return _add_lines(text, _span(node)[1], _block(more, _column(text, node)), newline)
    items = _flow(more)[1:-1]
    if not node.value:
        position = node.start_mark.index + 1
        return text[:position] + items + text[position:]
    position = _span(_last(node))[1]
    return f"{text[:position]}, {items}{text[position:]}"


def _add_lines(text: str, position: int, lines: list[str], newline: str) -> str:
    """They go after the line that ends at, or holds, `position`. So a comment on that line stays where it is."""
    added = "".join(line + newline for line in lines)
    if text[:position].lstrip("\ufeff")[-1:] not in ("", "\n", "\r"):
        line_end = _NEWLINE.search(text, position)
        if line_end is None:
            return text + newline + added
        position = line_end.end()
    return text[:position] + added + text[position:]


def _child(node: yaml.Node, key: Key) -> yaml.Node | None:
    if isinstance(key, int):
        return node.value[key] if key < len(node.value) else None
    return next((child for name, child in node.value if name.value == key), None)


def _last(node: yaml.Node) -> yaml.Node:
    return node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]


def _span(node: yaml.Node) -> tuple[int, int]:
    """The parser ends a block at the next key, after any comments, which belong to that key."""
    last = node
    while _is_block(last):
        last = _last(last)
    return node.start_mark.index, last.end_mark.index


def _column(text: str, node: yaml.Node) -> int:
    """Where the keys or dashes of a block stand. The node itself starts earlier if it has an anchor."""
    if isinstance(node, yaml.MappingNode):
        return node.value[0][0].start_mark.column
    dash = text.rindex("-", 0, node.value[0].start_mark.index)
    return len(_NEWLINE.split(text[:dash])[-1].lstrip("\ufeff"))


def _is_block(node: yaml.Node) -> bool:
    return isinstance(node, yaml.CollectionNode) and not node.flow_style


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _is_empty(node: yaml.Node) -> bool:
    return _is_null(node) or node.value == []
