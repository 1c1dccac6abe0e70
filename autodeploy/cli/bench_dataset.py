"""Read the prompts of `bench --dataset`: JSON Lines as `generate` takes them, or a JSON list such as ShareGPT's."""

import json
import logging
from pathlib import Path
from typing import Any

from autodeploy.cli.input_file import parse_line, read_lines
from autodeploy.errors import RequestError
from autodeploy.tools.benchmark.workload import Turn

log = logging.getLogger("autodeploy")

_PROMPTS = ("prompt", "text")
_LENGTHS = ("max_tokens", "output_tokens")
_READ = {*_PROMPTS, *_LENGTHS, "messages", "conversations", "id"}


def read_dataset(path: Path) -> list[Turn]:
    lines = read_lines(path, "prompts")
    is_list = next(iter(lines.values())).lstrip().startswith("[")
    items = _items(path, lines) if is_list else {f"{path}:{number}": line for number, line in lines.items()}
    turns = []
    unread: set[str] = set()
    for where, item in items.items():
        try:
            record = {key: value for key, value in parse_line(item).items() if value is not None}
            turn = _turn(record)
        except RequestError as error:
            raise RequestError(f"{where}: {error}") from None
        unread |= record.keys() - _READ
        turns += [turn] if turn else []
    if unread:
        log.warning("bench reads only the prompts and lengths in %s, and not %s.", path, ", ".join(sorted(unread)))
    if len(turns) < len(items):
        log.warning(
            "%d conversations in %s have no message from a user, and are left out.", len(items) - len(turns), path
        )
    if not turns:
        raise RequestError(f"{path} has no prompts.")
    return turns


def _items(path: Path, lines: dict[int, str]) -> dict[str, str]:
    """Each item as a line of its own, to be checked as one."""
    try:
        items = json.loads("\n".join(lines.get(number, "") for number in range(1, max(lines) + 1)))
    except json.JSONDecodeError as error:
        raise RequestError(f"{path}:{error.lineno}: Invalid JSON at column {error.colno}: {error.msg}.") from None
    return {f"{path}, item {number}": json.dumps(item, ensure_ascii=False) for number, item in enumerate(items, 1)}


def _turn(record: dict[str, Any]) -> Turn | None:
    length = next((record[key] for key in _LENGTHS if key in record), None)
    if length is not None:
        if type(length) not in (int, float) or length < 1 or length % 1 != 0:
            raise RequestError(f"{' or '.join(_LENGTHS)} must be an integer of at least 1, not {length!r}.")
        length = int(length)
    match record:
        case {"messages": [_, *_] as messages}:
            return Turn(None, length, list(messages))
        case {"conversations": list(conversation)}:
            text = next(filter(None, map(_users_text, conversation)), None)
            return Turn(text, length) if text else None
    prompt = next((record[key] for key in _PROMPTS if key in record), None)
    if not (prompt and isinstance(prompt, str | list)):
        keys = ", ".join(map(repr, record)) or "none"
        raise RequestError(f'A request needs a "prompt" or "messages" that is not empty. Its keys are {keys}.')
    return Turn(prompt, length)


def _users_text(message: Any) -> str | None:
    match message:
        case {"from": "human" | "user", "value": str(text)}:
            return text
    return None
