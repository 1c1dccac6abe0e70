"""The command line's log, on standard error, as text or as JSON Lines."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from autodeploy.cli.terminal import say

LEVELS = ("debug", "info", "warning", "error", "critical")
FORMATS = ("text", "json")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return level + super().format(record)


class _Json(logging.Formatter):
    """One object a line. A record's `fields`, such as a request's status, become keys of their own."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": super().format(record),
        }
        return json.dumps(entry | getattr(record, "fields", {}))


class _Handler(logging.Handler):
    # Not a StreamHandler, which would hold on to the sys.stderr that a progress bar replaces.
    def emit(self, record: logging.LogRecord) -> None:
        try:
            say(self.format(record))
        except OSError:
            self.handleError(record)  # a log that nobody reads any more must not fail the work


@contextmanager
def logs(level: str = "info", format: str = "text") -> Iterator[None]:
    if format == "json":
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # A bar, here or in the engine, would tear the lines.
    handler = _Handler()
    handler.setFormatter(_Json() if format == "json" else _Text())
    ours = logging.getLogger("autodeploy")
    earlier_level = ours.level
    ours.setLevel(level.upper())
    loggers = [ours, logging.getLogger("uvicorn")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        ours.setLevel(earlier_level)
