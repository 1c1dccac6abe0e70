"""Collect what keeps a model from being deployed, so that one refusal can list all of it."""

import linecache
import re
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, transformers.__file__, traceback.__file__))
_OURS = str(Path(__file__).parents[2])
_MOST_LISTED = 12


class Obstacle(Exception):
    """What a model does that we cannot run, and the edit to its code that would do."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.remedy = remedy


class _Entry(NamedTuple):
    source: str | None
    reason: str
    remedy: str


class Obstacles:
    def __init__(self) -> None:
        self._entries: dict[tuple[str | None, str], _Entry] = {}
        self._code: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def source(self, stack: str | None) -> str | None:
        """The innermost line of the model's own code in a printed stack, as `file.py:12`."""
        frames = [(file, line) for file, line in _FRAME.findall(stack or "") if _is_model_code(file)]
        if not frames:
            return None
        file, line = frames[-1]
        source = f"{Path(file).name}:{line}"
        self._code.setdefault(source, linecache.getline(file, int(line)).strip())
        return source

    def current_source(self) -> str | None:
        """The line of the model's code that is running now."""
        frames = [f'File "{frame.f_code.co_filename}", line {line}' for frame, line in traceback.walk_stack(None)]
        return self.source("\n".join(reversed(frames)))

    def add(self, obstacle: Obstacle, source: str | None) -> None:
        """Every layer repeats a fault, and one line often has several ops, so a line is listed once for a remedy."""
        self._entries.setdefault((source, obstacle.remedy), _Entry(source, obstacle.reason, obstacle.remedy))

    def describe(self, editable: bool) -> str:
        """A list of the obstacles. Remedies are only for code that the user can edit."""
        entries = list(self._entries.values())
        lines = []
        for source, reason, remedy in entries[:_MOST_LISTED]:
            lines.append(f"- {reason}{at(source)}.")
            if editable and source and self._code.get(source):
                lines.append(f"      {self._code[source]}")
            if editable:
                lines.append(f"  {remedy}")
        if len(entries) > _MOST_LISTED:
            lines.append(f"- There are {len(entries) - _MOST_LISTED} more.")
        return "\n".join(lines)


def at(source: str | None) -> str:
    return f" (at {source})" if source else ""


def _is_model_code(file: str) -> bool:
    if "/transformers/models/" in file.replace("\\", "/"):
        return True
    return file.endswith(".py") and not file.startswith((*_LIBRARIES, _OURS))
