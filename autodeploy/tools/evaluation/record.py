"""Write measured references into the text of a user's registry."""

import math
import os
from pathlib import Path
from typing import Any

import yaml

from autodeploy.configs import registry
from autodeploy.configs.paths import file_in, is_path
from autodeploy.configs.registry import Entry, Reference
from autodeploy.configs.yaml_edit import Key, put
from autodeploy.configs.yaml_file import parse_yaml
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.tools.evaluation.runs import Run, is_same_file
from autodeploy.tools.evaluation.scores import Score


def as_references(run: Run, scores: list[Score], first_document: str | None, source: str) -> list[Reference]:
    """One for each task of a run, with all that it takes to run it again."""
    references = []
    for task in dict.fromkeys(score.task for score in scores):
        own = [score for score in scores if score.task == task]
        if broken := [score for score in own if not math.isfinite(score.value)]:
            raise AutoDeployError(f"transformers gives {broken[0].value} for {broken[0].metric}. Check the model.")
        references.append(
            Reference(
                task=task,
                task_file=run.task if run.has_task_file else None,
                group=None if run.has_task_file or run.task == task else run.task,
                data=str(run.data) if run.data else None,
                limit=run.limit,
                num_fewshot=run.num_fewshot,
                scores={score.metric: float(f"{score.value:.6g}") for score in own},
                samples=own[0].samples,
                source=source,
                first_document=first_document,
                all_documents=own[0].all_documents,
            )
        )
    return references


def with_references(content: bytes, file: Path, name: str, references: list[Reference]) -> bytes:
    """The registry's content, in its own encoding, with these in the entry of `name`."""
    encoding = yaml.reader.Reader(content).encoding or "utf-8"
    text = content.decode(encoding)
    for reference in references:
        fields = reference.model_dump(exclude={"tolerance"})
        fields |= {key: _relative(fields[key], file) for key in ("data", "task_file") if fields[key]}
        for path, value in _edits(text, file, name, fields):
            text = _checked_put(text, file, path, value)
    return text.encode(encoding)


def _edits(text: str, file: Path, name: str, fields: dict[str, Any]) -> list[tuple[list[Key], Any]]:
    document = parse_yaml(text, str(file))
    entries = registry.parse(document, file)
    root: list[Key] = [] if isinstance(document.data, list) else ["models"]
    given = {key: value for key, value in fields.items() if value is not None}
    entry = registry.find(name, entries)
    if entry is None:
        name = _relative(name, file) if is_path(name) or os.path.isdir(name) else name
        return [([*root, len(entries)], {"name": name, "references": [given]})]
    listed = [*root, entries.index(entry), "references"]
    index = _index_of(fields, entry)
    if index is None:
        return [([*listed, len(entry.references)], given)]
    # Key by key, since any line of the reference may have a comment.
    old = entry.references[index].model_dump()
    changed = {key: value for key, value in fields.items() if value != old[key]}
    edits: list[tuple[list[Key], Any]] = []
    if old["scores"] and old["scores"].keys() <= fields["scores"].keys():
        edits = [([*listed, index, "scores", metric], value) for metric, value in changed.pop("scores", {}).items()]
    return edits + [([*listed, index, key], value) for key, value in changed.items()]


def _index_of(fields: dict[str, Any], entry: Entry) -> int | None:
    """The reference that a new one replaces is the one of the same task on the same data."""
    data = fields["data"] and file_in(entry.folder, fields["data"])
    for index, old in enumerate(entry.references):
        if old.task == fields["task"] and is_same_file(old.data and file_in(entry.folder, old.data), data):
            return index
    return None


def _checked_put(text: str, file: Path, path: list[Key], value: Any) -> str:
    """An anchor or an alias on the way would make the edit change other entries too, so the result is read again."""
    expected = _with(parse_yaml(text, str(file)).data, path, value)
    try:
        edited = put(text, path, value)
        if parse_yaml(edited, str(file)).data == expected:
            return edited
    except ConfigError:
        pass
    raise ConfigError(
        f"{file} is unchanged, since {'.'.join(map(str, path))} cannot be set without changing something else. "
        f"Write out the YAML aliases in that entry, or set it to {value} yourself."
    )


def _with(data: Any, path: list[Key], value: Any) -> Any:
    if not path:
        return value
    key, *rest = path
    if isinstance(key, int):
        items = list(data or [])
        return [*items[:key], _with(items[key] if key < len(items) else None, rest, value), *items[key + 1 :]]
    return {**(data or {}), key: _with((data or {}).get(key), rest, value)}


def _relative(path: str, file: Path) -> str:
    """A path as the registry names it. One that was given whole, and lies outside the registry's folder, stays so."""
    given = Path(path).expanduser()
    relative = os.path.relpath(given.parent.resolve() / given.name, file.parent.resolve())
    if relative.startswith(".."):
        return str(given) if given.is_absolute() else relative
    return f"./{relative}"
