"""Compiled kernels and traced graphs on disk. An entry is plain bytes behind their checksum."""

import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

log = logging.getLogger("autodeploy")
_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("AUTODEPLOY_CACHE") or Path(base, "autodeploy"))


def cached(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, which must spell out all that affects it. A missing or damaged one is built."""
    path = folder() / kind / hashlib.sha256(key.encode()).hexdigest()
    data = _read(path)
    if data is None:
        data = build()
        _write(path, data)
    return data


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Waits until no other process holds the directory's lock."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    data = entry[_DIGEST_SIZE:]
    return data if hashlib.sha256(data).digest() == entry[:_DIGEST_SIZE] else None


def _write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that another process sees all of an entry or none.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch, path.name)
            partial.write_bytes(hashlib.sha256(data).digest() + data)
            partial.replace(path)
    except OSError as error:
        _warn_unwritable(folder(), error.strerror)


@cache
def _warn_unwritable(where: Path, cause: str | None) -> None:
    log.warning("Cannot write to %s (%s), so every start compiles anew. Set AUTODEPLOY_CACHE to move it.", where, cause)
