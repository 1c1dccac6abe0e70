"""Start the ranks' processes, send them calls, and end them all if one fails. The other end is worker.py.

No rank runs in the caller's process, so one that waits for a dead peer inside a collective can simply be killed.
"""

import itertools
import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from autodeploy.engine import child
from autodeploy.engine.distributed.seats import Seat
from autodeploy.errors import AutoDeployError

_CLOSING_SECONDS = 5  # for rank 0 to tell those that others have started

_started = weakref.WeakSet["Ranks"]()


class Ranks:
    """A call runs a method of `Shard` on every rank. Its result is rank 0's."""

    def __init__(self, seats: list[Seat]) -> None:
        self.error: AutoDeployError | None = None  # why they are gone
        self.processes: list[subprocess.Popen[bytes]] = []
        self._by_torchrun, self._tickets = seats[0].by_torchrun, itertools.count()
        self._outbox, self._replies = SimpleQueue[bytes | None](), SimpleQueue[tuple[int, Any] | None]()
        _started.add(self)
        try:
            self._start(seats)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> int:
        """Gives a ticket for the result, without waiting."""
        ticket = next(self._tickets)
        self._outbox.put(pickle.dumps(("call", (ticket, method, arguments))))
        return ticket

    def run(self, method: str, *arguments: Any) -> Any:
        return self.result(self.call(method, *arguments))

    def result(self, ticket: int | None) -> Any:
        """Wait for a call's result, dropping all earlier ones, or with no ticket for the ranks' end."""
        while not self.error:
            if (reply := self._replies.get()) and reply[0] == ticket:
                return reply[1]
        return self.check()

    def check(self) -> None:
        if self.error:
            self.close()
            raise type(self.error)(*self.error.args)  # a copy, since every raise lengthens an exception's traceback

    def close(self) -> None:
        """Returns once the processes are gone."""
        if self._by_torchrun and self.processes and not self.error:
            self._outbox.put(pickle.dumps(("close", None)))
            with suppress(subprocess.TimeoutExpired):
                self.processes[0].wait(_CLOSING_SECONDS)
        self._end(AutoDeployError("The ranks have been stopped. Start the model again."))

    def _start(self, seats: list[Seat]) -> None:
        connections = []
        # Left to itself, torch's store would listen on every address.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for seat in seats:
                process, connection = child.start(f"{__package__}.worker", _environment(seats), [listener.fileno()])
                self.processes.append(process)
                connection.send(("join", (seat, listener.fileno())))
                connections.append(connection)
        for seat, *own in zip(seats, self.processes, connections, strict=True):
            threading.Thread(target=self._read, args=(seat.rank, *own), daemon=True).start()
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
        while (message := child.receive(process, connection, f"Rank {rank}'s"))[0] != "failed":
            if message[0] == "reply":
                self._replies.put(message[1])
        self._end(message[1])

    def _write(self, connection: Connection) -> None:
        """In a thread, where Ctrl-C cannot cut a message short."""
        with suppress(OSError):  # `_read` reports a dead rank
            while message := self._outbox.get():
                connection.send_bytes(message)


def close_all() -> None:
    for ranks in list(_started):
        ranks.close()


def _environment(seats: list[Seat]) -> dict[str, str]:
    if seats[0].by_torchrun:
        return dict(os.environ)
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return {"OMP_NUM_THREADS": str(max(1, cores // len(seats))), **os.environ, **loopback}
