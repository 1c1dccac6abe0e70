"""Start the ranks' processes, send them calls, and end them all if one fails. The other end is worker.py.

No rank runs in the caller's process, so one that waits for a dead peer inside a collective can simply be killed.
"""

import itertools
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from autodeploy.engine import child
from autodeploy.engine.child import Call, Close, Failed, Reply
from autodeploy.engine.distributed.placement import Join, Placement
from autodeploy.errors import AutoDeployError

if TYPE_CHECKING:
    from autodeploy.engine.distributed.shard import Shard

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CLOSING_SECONDS = 5  # for rank 0 to tell those that others have started

_started = weakref.WeakSet["Ranks"]()


class Ranks:
    """A call runs a function of a `Shard`, such as one of its methods, on every rank. Its result is rank 0's."""

    def __init__(self, placements: list[Placement]) -> None:
        self.error: AutoDeployError | None = None  # why they are gone
        self.processes: list[subprocess.Popen[bytes]] = []
        self._by_torchrun = placements[0].by_torchrun
        self._tickets = itertools.count()
        self._outbox = SimpleQueue[bytes | None]()
        self._replies = SimpleQueue[Reply | None]()
        _started.add(self)
        try:
            self._start(placements)
        except BaseException:
            self.close()
            raise

    def call(
        self,
        function: Callable[Concatenate["Shard", Arguments], object],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> int:
        """Gives a ticket for the result, without waiting. A result of None is never sent."""
        ticket = next(self._tickets)
        self._outbox.put(child.pack(Call(ticket, function, arguments, keywords)))
        return ticket

    def run(
        self,
        function: Callable[Concatenate["Shard", Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        return self.result(self.call(function, *arguments, **keywords))

    def result(self, ticket: int | None) -> Any:
        """Wait for a call's result, dropping all earlier ones, or with no ticket for the ranks' end."""
        while not self.error:
            if (reply := self._replies.get()) and reply.ticket == ticket:
                return reply.result
        return self.check()

    def check(self) -> None:
        if self.error:
            self.close()
            raise type(self.error)(*self.error.args)  # a copy, since every raise lengthens an exception's traceback

    def close(self) -> None:
        """Returns once the processes are gone."""
        if self._by_torchrun and self.processes and not self.error:
            self._outbox.put(child.pack(Close()))
            with suppress(subprocess.TimeoutExpired):
                self.processes[0].wait(_CLOSING_SECONDS)
        self._end(AutoDeployError("The ranks have been stopped. Start the model again."))

    def _start(self, placements: list[Placement]) -> None:
        connections = []
        # Left to itself, torch's store would listen on every address.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for placement in placements:
                process, connection = child.start(
                    f"{__package__}.worker", _environment(placements), [listener.fileno()]
                )
                self.processes.append(process)
                connection.send(Join(placement, listener.fileno()))
                connections.append(connection)
        for placement, process, connection in zip(placements, self.processes, connections, strict=True):
            threading.Thread(target=self._read, args=(placement.rank, process, connection), daemon=True).start()
        threading.Thread(target=self._write, args=connections[:1], daemon=True).start()

    def _end(self, error: AutoDeployError) -> None:
        self.error = self.error or error
        for process in self.processes:
            process.kill()  # they hold nothing that needs saving
        self._outbox.put(None)
        self._replies.put(None)
        for process in self.processes:
            process.wait()

    def _read(self, rank: int, process: subprocess.Popen[bytes], connection: Connection) -> None:
        while not isinstance(message := child.receive(process, connection, f"Rank {rank}'s"), Failed):
            if isinstance(message, Reply):
                self._replies.put(message)
        self._end(message.error)

    def _write(self, connection: Connection) -> None:
        """In a thread, where Ctrl-C cannot cut a message short."""
        with suppress(OSError):  # `_read` reports a dead rank
            while message := self._outbox.get():
                connection.send_bytes(message)


def close_all() -> None:
    for ranks in list(_started):
        ranks.close()


def _environment(placements: list[Placement]) -> dict[str, str]:
    if placements[0].by_torchrun:
        return dict(os.environ)
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return {"OMP_NUM_THREADS": str(max(1, cores // len(placements))), **os.environ, **loopback}
