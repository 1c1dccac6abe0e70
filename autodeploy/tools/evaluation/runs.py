"""Which tasks a model is scored on, and with what data: those of its references, unless the options say otherwise."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autodeploy.configs.paths import file_in
from autodeploy.configs.registry import Entry, Reference

DEFAULT_TASK = "lambada_openai"


@dataclass(frozen=True)
class Run:
    """One call of lm-eval."""

    task: str  # This is the name of a task or a group, or the path of a task's YAML file.
    data: Path | None = None
    limit: int | None = None
    num_fewshot: int | None = None

    @property
    def has_task_file(self) -> bool:
        return Path(self.task).suffix in (".yaml", ".yml")


@dataclass(frozen=True)
class Options:
    """What the command line asks for. Each one that is given wins over the references."""

    tasks: list[str]
    data: Path | None
    first_document: str | None  # This is the digest of the first document in `data`.
    limit: int | None
    num_fewshot: int | None


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:12]


def references_of(entries: list[Entry]) -> list[Reference]:
    """Those of the last entry that has any, with whole paths. A variant with none is held to its model's."""
    entry = next((entry for entry in reversed(entries) if entry.references), None)
    if entry is None:
        return []
    references = []
    for reference in entry.references:
        paths = reference.model_dump(include={"data", "task_file"}, exclude_none=True)
        references.append(reference.model_copy(update={key: file_in(entry.folder, paths[key]) for key in paths}))
    return references


def plan_runs(references: list[Reference], options: Options) -> dict[Run, list[Reference]]:
    """Each run, and the references that may judge it."""
    runs: dict[Run, list[Reference]] = {}
    for task in options.tasks or _default_tasks(references, options):
        own = [reference for reference in references if _is_of(reference, task)]
        if options.data:
            # Another file of the same task has nothing to say about this one.
            own = [reference for reference in own if _is_on(reference, options)] or own
        if not own:
            runs[Run(task, options.data, options.limit, options.num_fewshot)] = []
        for reference in own:
            known = runs.setdefault(_run_of(reference, task, options), [])
            if reference not in known:
                known.append(reference)
    return runs


def is_same_file(first: str | Path | None, second: str | Path | None) -> bool:
    if first is None or second is None:
        return first is second
    return Path(first).resolve() == Path(second).resolve()


def _default_tasks(references: list[Reference], options: Options) -> list[str]:
    if options.data:
        references = [reference for reference in references if _is_on(reference, options)]
    return list(dict.fromkeys(reference.group or reference.task for reference in references)) or [DEFAULT_TASK]


def _is_of(reference: Reference, task: str) -> bool:
    if Run(task).has_task_file:
        return reference.task_file is not None and is_same_file(reference.task_file, task)
    return task in (reference.task, reference.group)


def _is_on(reference: Reference, options: Options) -> bool:
    return reference.first_document == options.first_document or is_same_file(reference.data, options.data)


def _run_of(reference: Reference, task: str, options: Options) -> Run:
    return Run(
        task=reference.task_file or task,
        data=options.data or (Path(reference.data) if reference.data else None),
        limit=options.limit or reference.limit,
        num_fewshot=reference.num_fewshot if options.num_fewshot is None else options.num_fewshot,
    )
