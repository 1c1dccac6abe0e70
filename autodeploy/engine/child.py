"""A process of ours, and its connection to the one that started it. It never outlives that one.

A message is a pickled dataclass. Those here serve every child, and each kind of child has more of its own.
"""

import gc
import io
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from logging.handlers import QueueHandler
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from types import ModuleType
from typing import Any

from autodeploy.errors import AutoDeployError, RequestError

log = logging.getLogger("autodeploy")

# Not multiprocessing's spawn, which runs the user's script again, nor fork, which CUDA does not survive.
_LAUNCH = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[3]); "
    "from autodeploy.engine.child import run; run(sys.argv[1], int(sys.argv[2]))"
)


@dataclass
class Call:
    """Asks a child to run `function(what it holds, *arguments)`. The function travels by its name."""

    ticket: int
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def run(self, held: object) -> Any:
        return self.function(held, *self.arguments, **self.keywords)


@dataclass
class Reply:
    ticket: int
    result: Any  # This is what the call's function gave, or the AutoDeployError that it raised.


@dataclass
class Failed:
    """The child cannot go on."""

    error: AutoDeployError


@dataclass
class Close:
    """Asks a child to end."""


def start(
    module: str, environment: Mapping[str, str] | None = None, descriptors: Sequence[int] = ()
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Run `main(parent)` of a module in a new process, which inherits the `descriptors`."""
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-P", "-c", _LAUNCH, module, str(theirs.fileno()), json.dumps([*map(str, sys.path)])]
        kept = [theirs.fileno(), *descriptors]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=kept, env=environment), ours


class _Pickler(pickle.Pickler):
    """A child does not import the user's script, and would end at a message that names one of its classes."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, str):  # a subclass, such as an enum's member
            return str, (str.__str__(value),)
        if isinstance(value, type) and value.__module__ == "__main__":
            raise RequestError(f"The engine's process does not know your class {value.__name__}. Give plain values.")
        return NotImplemented


def pack(message: object) -> bytes:
    """A message for a child, for `Connection.send_bytes`."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(message)
    return buffer.getvalue()


def receive(process: subprocess.Popen[bytes], connection: Connection, whose: str) -> object:
    """A child's next message. Its log joins this process's, and its end reads as a failure."""
    try:
        message = connection.recv()
    except (EOFError, OSError):
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=5)
        error = AutoDeployError(
            f"{whose} process ended with status {process.returncode}. Its standard error may say why; "
            "-9 often means that the machine ran out of memory."
        )
        return Failed(error)
    if isinstance(message, logging.LogRecord) and log.isEnabledFor(message.levelno):
        log.handle(message)
    return message


class Parent(QueueHandler):
    """The child's end of the connection, which also carries its log."""

    def __init__(self, connection: Connection) -> None:
        self.inbox = SimpleQueue[object]()
        super().__init__(self.inbox)
        self.before_exit: Callable[[], object] = bool
        self._connection = connection
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending, suppress(ConnectionError):  # `_listen` is about to end the process
            self._connection.send(message)

    def enqueue(self, record: logging.LogRecord) -> None:
        self.send(record)

    def _listen(self) -> None:
        try:
            with suppress(EOFError, OSError):  # the parent is gone, however it ended
                while not isinstance(message := self._connection.recv(), Close):
                    self.inbox.put(message)
            self.before_exit()
        finally:
            os._exit(1)


def run(module: str, descriptor: int) -> None:
    # These often go to the whole process group. The parent decides what they mean.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.set_inheritable(descriptor, False)
    parent = Parent(Connection(descriptor))
    log.addHandler(parent)
    log.setLevel(logging.DEBUG)  # the parent filters
    log.propagate = False
    try:
        _import_for_good(module).main(parent)
    except AutoDeployError as error:
        parent.send(Failed(error))


def _import_for_good(module: str) -> ModuleType:
    """What torch and transformers make as they load is never garbage. Walking it would cost an eighth of the import."""
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()
