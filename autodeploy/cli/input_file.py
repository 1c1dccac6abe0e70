"""Read files of lines, text or JSON, however they were saved."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from autodeploy.errors import RequestError

Record = dict[str, Any]


def read_lines(path: Path, holding: str = "requests") -> dict[int, str]:
    """The lines that are not blank, by number. `-` is standard input."""
    return split_lines(read_content(path), path, holding)


def read_content(path: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None


def split_lines(content: bytes, path: Path, holding: str = "requests") -> dict[int, str]:
    try:
        # Stray bytes are kept, so that they spoil their own line alone.
        text = content.decode(json.detect_encoding(content), errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is damaged {error.encoding} text ({error.reason}). Save it as UTF-8.") from None
    # str.splitlines would also split at U+2028 and others, which a JSON string may hold.
    numbered = enumerate(re.split(r"\r\n?|\n", text), start=1)
    lines = {number: bare for number, line in numbered if (bare := line.lstrip("\ufeff")).strip()}
    if not lines:
        raise RequestError(f"{path} has no {holding}. Write one on each line.")
    return lines


def check_encoding(line: str) -> None:
    if re.search("[\udc80-\udcff]", line):
        raise RequestError("This line is not UTF-8 text. Save the file as UTF-8.")


def parse_line(line: str) -> Record:
    check_encoding(line)
    try:
        request = json.loads(line, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise RequestError(f"Invalid JSON at column {error.colno}: {error.msg}. Put one object on each line.") from None
    except (RecursionError, ValueError) as error:
        raise RequestError(f"Unreadable JSON: {error}.") from None
    if not isinstance(request, dict):
        raise RequestError('A line is an object, such as {"prompt": "Hello"}.')
    return request


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Record:
    record: Record = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} appears twice")
        record[key] = value
    return record
