"""Write results so that a run that fails keeps what it finished, and harms no file that was there."""

import json
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, BinaryIO

from autodeploy.cli.input_file import Record
from autodeploy.cli.terminal import json_line, say
from autodeploy.errors import AutoDeployError

# In a .partial file, a result has this key too. It is a digest, by which --resume knows the request to be the same.
REQUEST_KEY = "request_digest"

Write = Callable[[Record], None]


@contextmanager
def results(path: Path | None) -> Iterator[Write]:
    """Takes records in any order, and leaves them in `path`, or on standard output, in the order of their lines."""
    if path is None or str(path) == "-":
        yield from _to_standard_output()
    elif _is_special(path):
        yield from _to_special(path)
    else:
        yield from _to_file(_followed(path))


def is_regular(path: Path) -> bool:
    """Whether results for `path` go by way of a .partial file."""
    return str(path) != "-" and not _is_special(path)


def partial_results(path: Path) -> dict[Path, list[Record]]:
    """What earlier runs for `path` finished, by file. A line that a crash tore is left out."""
    path = _followed(path)
    found: dict[Path, list[Record]] = {}
    for file in sorted(path.parent.iterdir()) if path.parent.is_dir() else []:
        if re.fullmatch(re.escape(path.name) + r"\.partial[0-9]*", file.name):
            found[file] = []
            for line in file.read_bytes().splitlines():
                with suppress(ValueError):
                    record = json.loads(line)
                    if isinstance(record, dict) and "outputs" in record:
                        found[file].append(record)
    return found


def check_writable(path: Path) -> None:
    """Fails now, not after the model has run."""
    with _explained(path):
        if path.is_dir():
            path.open("w")
        if not _is_special(path):
            TemporaryFile(dir=_followed(path).parent).close()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose bytes take the place of `path` only once all of them are on the disk."""
    with _explained(path):
        if _is_special(path):
            with path.open("wb") as stream:
                yield stream
            return
        path = path.resolve()
        draft = _unused(path, "tmp")
        descriptor = _create_like(draft, path)
        try:
            with open(descriptor, "wb") as stream:
                yield stream
                stream.flush()
                os.fsync(descriptor)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class _Journal:
    """A .partial file. It is made for the first record, and only ever holds whole lines."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self.path: Path | None = None
        self._descriptor = -1

    def append(self, record: Record) -> None:
        if self.path is None:
            path = _unused(self._output, "partial")
            self._descriptor = _create_like(path, self._output)
            self.path = path
        size = os.fstat(self._descriptor).st_size
        unwritten = json_line(record).encode()
        try:
            while unwritten:
                unwritten = unwritten[os.write(self._descriptor, unwritten) :]
        except BaseException:
            os.ftruncate(self._descriptor, size)
            raise

    def close(self, keep: bool) -> None:
        if self.path:
            os.close(self._descriptor)
            if not keep:
                self.path.unlink(missing_ok=True)


def _to_file(path: Path) -> Iterator[Write]:
    """Records reach a .partial file as they come, to outlive any failure. `path` changes only at the very end."""
    check_writable(path)
    journal = _Journal(path)
    records: list[Record] = []

    def add(record: Record) -> None:
        with _explained(path):
            journal.append(record)
        records.append(record)

    try:
        yield add
        with replacing(path) as stream:
            _write(stream, records)
    except BaseException:
        finished = sum("error" not in record for record in records)
        journal.close(keep=finished > 0)
        if finished:
            say(f"The {finished} finished results are in {journal.path}. Add --resume to go on from them.")
        raise
    journal.close(keep=False)


def _to_standard_output() -> Iterator[Write]:
    records: list[Record] = []
    try:
        yield records.append
    finally:
        sys.stdout.writelines(_lines(records))
        sys.stdout.flush()


def _to_special(path: Path) -> Iterator[Write]:
    """Only opening and writing are blamed on `path`, not what fails in between."""
    records: list[Record] = []
    with _explained(path):
        stream = path.open("wb")
    try:
        yield records.append
    finally:
        with _explained(path), stream:
            _write(stream, records)


def _create_like(path: Path, model: Path) -> int:
    """A new file, open for appending. If `model` exists, nobody may ever read it who may not read that."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
    if not model.exists():
        return os.open(path, flags, 0o666)
    status = model.stat()
    mode = stat.S_IMODE(status.st_mode)
    descriptor = os.open(path, flags, mode & 0o600)
    try:
        os.fchown(descriptor, -1, status.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG  # The group is another one.
    with suppress(OSError):  # Some file systems have no modes.
        os.fchmod(descriptor, mode)
    return descriptor


def _is_special(path: Path) -> bool:
    """A pipe or a device cannot be replaced."""
    return path.exists() and not path.is_file()


def _followed(path: Path) -> Path:
    return path.resolve() if path.is_symlink() else path


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise AutoDeployError(f"Cannot write {path}: {error.strerror}.") from None


def _unused(path: Path, suffix: str) -> Path:
    names = (path.with_name(f"{path.name}.{suffix}{number if number > 1 else ''}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _lines(records: list[Record]) -> Iterator[str]:
    for record in sorted(records, key=lambda record: record["line"]):
        yield json_line({key: value for key, value in record.items() if key != REQUEST_KEY})


def _write(stream: IO[bytes], records: list[Record]) -> None:
    stream.writelines(line.encode() for line in _lines(records))
    stream.flush()
