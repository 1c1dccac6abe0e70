"""The command line. A command imports torch only once it runs, so that --help is quick."""

import os
import signal
import sys
from contextlib import suppress
from traceback import walk_stack
from types import FrameType
from typing import NoReturn

_INTERRUPTED = 130


def main(arguments: list[str] | None = None) -> None:
    """Runs a command and exits. Without `arguments` they are the process's own, and so is Ctrl-C."""
    owns_process = arguments is None
    if owns_process and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        try:
            from autodeploy.cli.app import run  # here, since Ctrl-C can come during the import too

            run(arguments)
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
    except SystemExit as stop:
        if owns_process and stop.code == _INTERRUPTED:
            _leave_now()  # Python would first wait for every download and compilation in other threads
        raise


def _interrupt(_: int, frame: FrameType | None) -> None:
    # torch swallows an interrupt that comes while it imports numpy, and later fails on the half-made module.
    if frame and any(each.f_globals.get("__name__") == "importlib._bootstrap" for each, _ in walk_stack(frame)):
        _leave_now()
    raise KeyboardInterrupt


def _leave_now() -> NoReturn:
    with suppress(OSError, RuntimeError, ValueError):
        sys.stdout.flush()
    os._exit(_INTERRUPTED)
