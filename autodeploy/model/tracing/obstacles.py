"""Collect what keeps a model from being deployed, so that one refusal can list all of it."""

import linecache
import re
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.fx.traceback import preserve_node_meta, set_stack_trace
from torch.overrides import TorchFunctionMode

_FRAME = re.compile(r'File "(.+?)", line (\d+), in (\S+)')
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
        frames = [frame for frame in _FRAME.findall(stack or "") if _is_model_code(frame[0])]
        # What `forward` calls in another folder is a library, such as einops.
        if forwards := [file for file, _, function in frames if function == "forward"]:
            frames = [frame for frame in frames if Path(frame[0]).is_relative_to(Path(forwards[-1]).parent)]
        if not frames:
            return None
        file, line, _ = frames[-1]
        source = f"{Path(file).name}:{line}"
        self._code.setdefault(source, linecache.getline(file, int(line)).strip())
        return source

    def current_source(self) -> str | None:
        """The line of the model's code that is running now."""
        return self.source(_current_stack())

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


class WholeStacks(TorchFunctionMode):
    """Gives each traced node its whole stack. torch's own record has only functions that are named `forward`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with preserve_node_meta():
            set_stack_trace([_current_stack()])
            return func(*args, **(kwargs or {}))


def _current_stack() -> str:
    codes = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
    own = [(code, line) for code, line in reversed(codes) if _is_model_code(code.co_filename)]
    return "\n".join(f'File "{code.co_filename}", line {line}, in {code.co_name}' for code, line in own)


def at(source: str | None) -> str:
    return f" (at {source})" if source else ""


def _is_model_code(file: str) -> bool:
    if "/transformers/models/" in file.replace("\\", "/"):
        return True
    return file.endswith(".py") and not file.startswith((*_LIBRARIES, _OURS))
