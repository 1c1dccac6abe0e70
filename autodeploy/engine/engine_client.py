"""Start the engine's process, send it requests, and turn the tokens that come back into their outputs."""

import asyncio
import subprocess
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from autodeploy.configs.schema import Config
from autodeploy.core.outputs import RequestOutput
from autodeploy.engine import child
from autodeploy.engine.distributed import torchrun
from autodeploy.engine.intake import Intake
from autodeploy.engine.request import Completion, Request
from autodeploy.errors import AutoDeployError

_CLOSING_SECONDS = 10  # for the engine's process to end those of its ranks


class _Reader:
    """A task that reads some requests. Only which of them changed is noted, so falling behind costs no memory."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests, self.loop = requests, asyncio.get_running_loop()
        self.changed: set[int] = set()
        self.error: AutoDeployError | None = None
        self.waiting: asyncio.Future[None] | None = None


class EngineClient:
    """Any thread and any event loop may use it. Two threads of its own do the blocking reads and writes."""

    def __init__(self, model: str, config: Config) -> None:
        self.error: AutoDeployError | None = None  # why the engine is gone
        self._stats: dict[str, Any] = {}
        self._lock = threading.Lock()  # over the readers, their requests, and the next two
        self._live: dict[int, tuple[_Reader, int, Completion]] = {}
        self._calls = deque[Future[Any]]()
        self._outbox = SimpleQueue[bytes | None]()
        self._has_ranks = config.world_size > 1
        torchrun.claim(config)
        self._process, self._connection = child.start("autodeploy.engine.engine_process")
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        try:
            self._send("start", (model, config))
            self.intake = self._await_start(config)
        except BaseException:
            self.close()
            self._hang_up()
            raise
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def silent_seconds(self) -> float:
        """A working engine is heard from after every step, and an idle one every second."""
        return time.monotonic() - self._last_heard

    async def stream(self, requests: list[Request]) -> AsyncGenerator[dict[int, RequestOutput], None]:
        """Run the requests. Yields a snapshot of each, by its index, that has changed since the last time."""
        reader, unfinished = _Reader(requests), len(requests)
        live = {
            each.sequence.id: (reader, index, each)
            for index, request in enumerate(requests)
            for each in request.completions
        }
        try:
            with self._lock:
                self._raise(self.error)
                self._live |= live
                self._send("add", [completion.sequence for *_, completion in live.values()])
            while unfinished:
                with self._lock:
                    reader.waiting = waiting = None if reader.changed or reader.error else reader.loop.create_future()
                await (waiting or asyncio.sleep(0))  # a reader that is always behind must let others run too
                with self._lock:
                    self._raise(reader.error)
                    outputs = {index: requests[index].snapshot() for index in sorted(reader.changed)}
                    reader.changed.clear()
                unfinished -= sum(output.finished for output in outputs.values())
                yield outputs
        finally:
            # Without the lock: the garbage collector may get here in a thread that holds it.
            self._abort(live)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Have the engine's process run stats, encode or score, between two steps."""
        reply = Future[Any]()
        reply.set_running_or_notify_cancel()  # it cannot be called back
        with self._lock:
            self._raise(self.error)
            self._send("call", (method, arguments))
            self._calls.append(reply)
        return reply

    def stats(self, timeout: float | None = None) -> dict[str, Any]:
        """As of the end of the current step, or the last known if that takes over `timeout` seconds."""
        with suppress(TimeoutError):
            self._stats = self.call("stats").result(timeout)
        return self._stats

    def close(self) -> None:
        self.error = self.error or AutoDeployError("This AsyncLLM is closed. Create a new one.")
        if self._has_ranks:
            self._send("close", None)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_SECONDS)
        self._process.kill()  # it holds nothing that needs saving
        self._process.wait()

    def _await_start(self, config: Config) -> Intake:
        if not config.skip_tokenizer_init:
            from transformers import AutoTokenizer  # slow, so done while the engine loads
        while (message := self._receive())[0] != "ready":
            if message[0] == "failed":
                raise message[1]
        folder, limits, self._stats, self.embeds = message[1]
        if config.skip_tokenizer_init:
            return Intake(None, *limits)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
        tokenizer.encode("")  # the first call may change its settings, which threads must not race to do
        return Intake(tokenizer, *limits)

    def _send(self, name: str, value: Any) -> None:
        self._outbox.put(child.pack(name, value))

    def _write(self) -> None:
        with suppress(OSError):  # `_read` reports a dead engine
            while message := self._outbox.get():
                self._connection.send_bytes(message)

    def _receive(self) -> tuple[str, Any]:
        message = child.receive(self._process, self._connection, "The engine's")
        self._last_heard = time.monotonic()
        return message

    def _read(self) -> None:
        try:
            while (message := self._receive())[0] != "failed":
                with self._lock:
                    _wake(self._take(*message))
            self.error = self.error or message[1]
        finally:
            with self._lock:
                self.error = self.error or AutoDeployError("Reading the engine's results failed. Start it again.")
                readers = {reader for reader, *_ in list(self._live.values())}
                for reader in readers:
                    reader.error = self.error
                _wake(readers)
                for reply in self._calls:
                    reply.set_exception(self.error)
            self.close()
            self._hang_up()

    def _take(self, name: str, value: Any) -> list[_Reader]:
        """Act on a message. Gives the readers that it concerns."""
        if name == "tokens":
            return [reader for token in value if (reader := self._append(*token))]
        if name == "error" and (live := self._live.get(value[0])):
            live[0].error = value[1]
            return [live[0]]
        if name == "reply":
            reply = self._calls.popleft()
            (reply.set_exception if isinstance(value, AutoDeployError) else reply.set_result)(value)
        return []

    def _append(self, number: int, token: int, logprobs: Any, reason: str | None, first: Any) -> _Reader | None:
        if not (live := self._live.get(number)):
            return None  # it ended here while the engine ran on
        reader, index, completion = live
        request = reader.requests[index]
        if first and completion is request.completions[0]:
            request.output.num_cached_tokens, request.output.prompt_logprobs = first
        completion.append(token, logprobs, reason)
        if completion.output.finish_reason:
            request.output.finished = all(each.output.finish_reason for each in request.completions)
            if reason:
                self._live.pop(number, None)
            else:
                self._abort([number])  # at a stop string
        reader.changed.add(index)
        return reader

    def _abort(self, ids: Iterable[int]) -> None:
        if running := [number for number in ids if self._live.pop(number, None)]:
            self._send("abort", running)

    def _hang_up(self) -> None:
        self._outbox.put(None)
        self._writer.join()
        self._connection.close()

    @staticmethod
    def _raise(error: AutoDeployError | None) -> None:
        if error:
            raise type(error)(*error.args)  # a copy, since every raise lengthens an exception's traceback


def _wake(readers: Iterable[_Reader]) -> None:
    """One call into each event loop, however many readers it has."""
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for reader in readers:
        if reader.waiting:
            by_loop.setdefault(reader.loop, []).append(reader.waiting)
            reader.waiting = None
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)
