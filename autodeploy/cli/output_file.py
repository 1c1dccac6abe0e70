"""Write results so that a run that fails keeps what it finished, and harms no file that was there."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import TextIO

from autodeploy.cli.input_file import Record
from autodeploy.cli.terminal import say
from autodeploy.errors import AutoDeployError


@contextmanager
def results(path: Path | None) -> Iterator[Callable[[Record], None]]:
    """Takes records in any order, and leaves them in `path`, or on standard output, in the order of their lines."""
    if path is None or str(path) == "-":
        yield from _to_stream(sys.stdout)
    elif _is_special(path):
        yield from _to_special(path)
    else:
        yield from _to_file(path.resolve() if path.is_symlink() else path)


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A stream whose text takes the place of `path` only once all of it is written."""
    with _explained(path):
        if _is_special(path):
            with path.open("w", encoding="utf-8", errors="replace") as stream:
                yield stream
            return
        draft = _unused(path := path.resolve(), "tmp")
        try:
            with draft.open("x", encoding="utf-8", errors="replace") as stream:
                if path.exists():
                    shutil.copymode(path, draft)
                yield stream
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _is_special(path: Path) -> bool:
    """A pipe or a device cannot be replaced."""
    return path.exists() and not path.is_file()


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise AutoDeployError(f"Cannot write {path}: {error.strerror}.") from None


def _to_stream(stream: TextIO) -> Iterator[Callable[[Record], None]]:
    records: list[Record] = []
    try:
        yield records.append
    finally:
        _write(stream, records)


def _to_special(path: Path) -> Iterator[Callable[[Record], None]]:
    """Only opening and writing are blamed on `path`, not what fails in between."""
    records: list[Record] = []
    with _explained(path):
        stream = path.open("w", encoding="utf-8")
    try:
        yield records.append
    finally:
        with _explained(path), stream:
            _write(stream, records)


def _to_file(path: Path) -> Iterator[Callable[[Record], None]]:
    """Records reach a .partial file as they come, to outlive any failure. `path` changes only at the very end."""
    records: list[Record] = []
    with _explained(path):
        TemporaryFile(dir=path.parent).close()  # fail now, not after the model has started
        partial = _unused(path, "partial")

    def add(record: Record) -> None:
        with _explained(path), partial.open("a" if records else "x", encoding="utf-8") as journal:
            _write(journal, [record])
        records.append(record)

    try:
        yield add
        with replacing(path) as stream:
            _write(stream, records)
    except BaseException:
        if finished := sum("error" not in record for record in records):
            say(f"The {finished} finished results are in {partial}.")
        elif records or (partial.is_file() and not partial.stat().st_size):
            partial.unlink(missing_ok=True)
        raise
    partial.unlink(missing_ok=True)


def _unused(path: Path, suffix: str) -> Path:
    names = (path.with_name(f"{path.name}.{suffix}{number if number > 1 else ''}") for number in count(1))
    return next(name for name in names if not name.exists())


def _write(stream: TextIO, records: list[Record]) -> None:
    for record in sorted(records, key=lambda record: record["line"]):
        # Half a surrogate pair, which JSON can spell but UTF-8 cannot, goes back to its JSON escape.
        stream.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n")
    stream.flush()
