"""JSON Lines files: requests in, results out."""

import json
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from autodeploy.cli.terminal import say
from autodeploy.errors import AutoDeployError, RequestError

Record = dict[str, Any]


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by number. `-` is standard input."""
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        # Stray bytes are kept, so that they spoil their own line alone.
        text = content.decode(json.detect_encoding(content), errors="surrogateescape")
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is damaged {error.encoding} text ({error.reason}). Save it as UTF-8.") from None
    # str.splitlines would also split at U+2028 and others, which a JSON string may hold.
    numbered = enumerate(re.split(r"\r\n?|\n", text), start=1)
    lines = {number: bare for number, line in numbered if (bare := line.lstrip("\ufeff")).strip()}
    if not lines:
        raise RequestError(f"{path} has no requests. Write one on each line.")
    return lines


def as_lines(prompts: list[str]) -> dict[int, str]:
    return {number: json.dumps({"prompt": prompt}) for number, prompt in enumerate(prompts, start=1)}


def parse_line(line: str) -> Record:
    try:
        request = json.loads(line.encode(), object_pairs_hook=_without_duplicates)
    except UnicodeError:
        raise RequestError("This line is not UTF-8 text. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise RequestError(
            f"Invalid JSON at column {error.colno}: {error.msg}. Put one request on each line."
        ) from None
    except (RecursionError, ValueError) as error:
        raise RequestError(f"Unreadable JSON: {error}.") from None
    if not isinstance(request, dict):
        raise RequestError('A request is an object, such as {"prompt": "Hello"}.')
    return request


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Record:
    record: Record = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} appears twice")
        record[key] = value
    return record


@contextmanager
def results(path: Path | None) -> Iterator[Callable[[Record], None]]:
    """Takes records in any order, and leaves them in `path`, or on standard output, in the order of their lines."""
    try:
        if path is None or str(path) == "-":
            yield from _to_stream(sys.stdout)
        elif path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            with path.open("w", encoding="utf-8") as stream:
                yield from _to_stream(stream)
        else:
            yield from _to_file(path.resolve() if path.is_symlink() else path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise AutoDeployError(f"Cannot write {path or 'standard output'}: {error.strerror}.") from None


def _to_stream(stream: TextIO) -> Iterator[Callable[[Record], None]]:
    records: list[Record] = []
    try:
        yield records.append
    finally:
        _write(stream, records)


def _to_file(path: Path) -> Iterator[Callable[[Record], None]]:
    """Records reach a .partial file as they come, to outlive any failure. `path` changes only at the very end."""
    records: list[Record] = []
    partial = _unused(path, "partial")
    ordered = _unused(path, "tmp")

    def add(record: Record) -> None:
        _write(journal, [record])
        records.append(record)

    try:
        with partial.open("x", encoding="utf-8") as journal:
            yield add
        with ordered.open("x", encoding="utf-8") as stream:
            if path.exists():
                shutil.copymode(path, ordered)
            _write(stream, records)
        ordered.replace(path)
        partial.unlink()
    except BaseException:
        if finished := sum("error" not in record for record in records):
            say(f"The {finished} finished results are in {partial}.")
        else:
            partial.unlink(missing_ok=True)
        ordered.unlink(missing_ok=True)
        raise


def _unused(path: Path, suffix: str) -> Path:
    names = (path.with_name(f"{path.name}.{suffix}{number if number > 1 else ''}") for number in count(1))
    return next(name for name in names if not name.exists())


def _write(stream: TextIO, records: list[Record]) -> None:
    for record in sorted(records, key=lambda record: record["line"]):
        # Half a surrogate pair, which JSON can spell but UTF-8 cannot, goes back to its JSON escape.
        stream.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n")
    stream.flush()
