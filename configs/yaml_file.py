"""Reading YAML safely, with the line that each key is on."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from autodeploy.errors import ConfigError

MAX_BYTES = 256 * 1024  # both of the file, and of its keys and values with every alias expanded
MAX_DEPTH = 32


class Document(NamedTuple):
    data: Any
    origins: dict[str, str]  # dotted key to "file:line"


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does. PyYAML follows 1.1, where 9e-1 is text, 010 is eight and 1:30 is ninety."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0] or tag.endswith((":bool", ":null", ":merge")):
            return tag
        if re.fullmatch(r"[-+]?[0-9]+(_[0-9]+)*", value):
            return "tag:yaml.org,2002:int"
        if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", value):
            return "tag:yaml.org,2002:float"
        return self.DEFAULT_SCALAR_TAG


_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def read_yaml(path: Path, name: str | None = None, kind: str = "settings") -> Document:
    """The file's content. Origins and errors call the file `name`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the {kind} file {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a {kind} file.")
    return parse_yaml(content, name or str(path))


def parse_yaml(content: bytes | str, name: str) -> Document:
    """Bytes may be UTF-8, or UTF-16 with a byte-order mark."""
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        if root is None:
            return Document(None, {})
        origins = _survey(root, name)
        return Document(loader.construct_document(root), origins)
    except yaml.MarkedYAMLError as error:
        raise _no_break_space(content, name) or _syntax_error(error, name) from None
    except yaml.reader.ReaderError as error:
        line = len(content[: error.position + 1].splitlines())
        raise ConfigError(f"{name}:{line}: this is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{name}: values are nested more than {MAX_DEPTH} deep.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:  # what PyYAML's constructors raise
        raise ConfigError(f"{name}: a value does not fit its !!tag ({error}). Remove the tag.") from None


def _survey(root: yaml.Node, name: str) -> dict[str, str]:
    """Finds each key's and item's line. Refuses a duplicate key, which PyYAML would let win, and runaway aliases."""
    origins: dict[str, str] = {}
    size = 0

    def place(node: yaml.Node) -> str:
        return f"{name}:{node.start_mark.line + 1}"

    def visit(node: yaml.Node, path: tuple[str, ...]) -> None:
        nonlocal size
        size += max(1, len(node.value)) if isinstance(node, yaml.ScalarNode) else 1
        if size > MAX_BYTES:
            raise ConfigError(f"{place(node)}: aliases expand to more than {MAX_BYTES // 1024} KiB. Use fewer.")
        if len(path) > MAX_DEPTH:
            raise ConfigError(f"{place(node)}: values are nested more than {MAX_DEPTH} deep, or contain themselves.")
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                origins[".".join((*path, str(index)))] = place(item)
                visit(item, (*path, str(index)))
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise ConfigError(f"{place(key)}: a key must be a name, not a list or a mapping.")
                dotted = ".".join((*path, key.value))
                if key.value in seen:
                    raise ConfigError(f"{place(key)}: {dotted} is already set at {origins[dotted]}. Remove one.")
                seen.add(key.value)
                origins[dotted] = place(key)
                visit(key, path)
                visit(value, (*path, key.value))

    visit(root, ())
    return origins


def _no_break_space(content: bytes | str, name: str) -> ConfigError | None:
    """Text copied from a web page often has one, which no one can see."""
    text = content if isinstance(content, str) else content.decode(errors="replace")
    for number, line in enumerate(text.splitlines(), start=1):
        if re.match(r"( *|[^#]*?[:-])\xa0", line):
            return ConfigError(f"{name}:{number}: invalid YAML: this line has a no-break space. Type a plain one.")
    return None


def _syntax_error(error: yaml.MarkedYAMLError, name: str) -> ConfigError:
    where = f"{name}:{error.problem_mark.line + 1}" if error.problem_mark else name
    if r"'\t'" in (error.problem or ""):
        return ConfigError(f"{where}: YAML allows no tab here. Use spaces.")
    since = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
    context = f" ({error.context}{since})" if error.context else ""
    return ConfigError(f"{where}: invalid YAML: {error.problem}{context}.")
