"""Start the engine's process, send it requests, and turn the tokens that come back into their outputs."""

import asyncio
import copy
import itertools
import subprocess
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from autodeploy.configs.schema import Config
from autodeploy.core.outputs import RequestOutput
from autodeploy.engine import calls, child
from autodeploy.engine.adapters.catalog import Catalog
from autodeploy.engine.child import Call, Close, Failed, Reply
from autodeploy.engine.distributed import torchrun
from autodeploy.engine.intake import Intake
from autodeploy.engine.messages import Abort, Add, Cancel, Ready, Release, Stage, Start, Stepped
from autodeploy.engine.request import OpenRequests, Request
from autodeploy.errors import AutoDeployError
from autodeploy.model.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from autodeploy.engine.deployment import Deployment

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CLOSING_SECONDS = 10  # for the engine's process to end those of its ranks
_INLINE_TOKENS = 100_000  # These are pickled in about 2 ms.


class _Reader:
    """A task that reads some requests. Only which of them changed is noted, so falling behind costs no memory."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.changed: set[int] = set()
        self.error: AutoDeployError | None = None
        self.waiting: asyncio.Future[None] | None = None


class EngineClient:
    """Any thread and any event loop may use it. Two threads of its own do the blocking reads and writes."""

    def __init__(self, model: str, config: Config, enter_stage: Callable[[str], None] = lambda _: None) -> None:
        self.error: AutoDeployError | None = None  # why the engine is gone
        self._stats: dict[str, Any] = {}
        self._lock = threading.Lock()  # It guards the readers, their requests' outputs, and the replies.
        self._open = OpenRequests(abort=lambda sequence_ids: self._send(Abort(sequence_ids)))
        self._readers: dict[Request, tuple[_Reader, int]] = {}  # The number is the request's index for its reader.
        self._replies: dict[int, Future[Any]] = {}
        self._tickets = itertools.count()
        self._outbox = SimpleQueue[bytes | None]()
        self._has_ranks = config.world_size > 1
        torchrun.claim(config)
        self._process, self._connection = child.start("autodeploy.engine.engine_process")
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        try:
            self._send(Start(model, config))
            self.intake = self._await_start(config, enter_stage)
        except BaseException:
            self.close()
            self._hang_up()
            raise
        threading.Thread(target=self._read, daemon=True).start()
        self.adapters = Catalog(config, self.intake, self._load_adapter, partial(_release, self._outbox))
        try:
            self.adapters.load_modules()
        except BaseException:
            self.close()
            raise

    @property
    def silent_seconds(self) -> float:
        """A working engine is heard from after every step, and an idle one every second."""
        return time.monotonic() - self._last_heard

    async def stream(self, requests: list[Request]) -> AsyncGenerator[dict[int, RequestOutput], None]:
        """Run the requests. Yields the output of each, by its index, that has changed since the last time.

        A request's output is one object throughout, which changes only while the caller waits for the next yield.
        """
        reader = _Reader()
        outputs: dict[int, RequestOutput] = {}
        unfinished = len(requests)
        try:
            self._start(requests, reader, await _packed(requests))
            while unfinished:
                with self._lock:
                    reader.waiting = waiting = None if reader.changed or reader.error else reader.loop.create_future()
                await (waiting or asyncio.sleep(0))  # A reader that is always behind must let others run too.
                with self._lock:
                    self._raise(reader.error)
                    changed = sorted(reader.changed)
                    reader.changed.clear()
                    for index in changed:
                        outputs[index] = requests[index].copy_output(outputs.get(index))
                    scored = [requests[index] for index in changed if requests[index].has_unread_scores]
                for request in scored:
                    await asyncio.to_thread(request.read_scores)  # The copies share the list that this fills.
                unfinished -= sum(outputs[index].finished for index in changed)
                yield {index: outputs[index] for index in changed}
        finally:
            # This goes without the lock, since the garbage collector may get here in a thread that holds it.
            for request in requests:
                self._readers.pop(request, None)
                self._open.drop(request)

    @overload
    def call(
        self,
        function: Callable[Concatenate["Deployment", Arguments], Future[Result]],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Future[Result]: ...

    @overload
    def call(
        self,
        function: Callable[Concatenate["Deployment", Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Future[Result]: ...

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Future[Any]:
        """Have the engine's process run one of the functions in calls.py, between two steps."""
        return self._ask(Call(next(self._tickets), function, arguments, keywords))

    async def check_grammar(self, request: Request) -> None:
        """Raise if the request's grammar does not compile. That can take a minute, so no thread waits for it."""
        wanted = request.completions[0].sequence.params.structured_outputs
        if wanted is None:
            return
        call = Call(next(self._tickets), calls.check_grammar, (wanted,), {})
        try:
            await asyncio.wrap_future(self._ask(call))
        except asyncio.CancelledError:
            self._send(Cancel(call.ticket))
            raise

    def stats(self, timeout: float | None = None) -> dict[str, Any]:
        """As of the end of the current step, or the last known if that takes over `timeout` seconds."""
        with suppress(TimeoutError):
            self._stats = self.call(calls.stats).result(timeout)
        return self._stats

    def close(self) -> None:
        self.error = self.error or AutoDeployError("This AsyncLLM is closed. Create a new one.")
        if self._has_ranks:
            self._send(Close())
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_SECONDS)
        self._process.kill()  # it holds nothing that needs saving
        self._process.wait()

    def _await_start(self, config: Config, enter_stage: Callable[[str], None]) -> Intake:
        if not config.skip_tokenizer_init:  # The import is slow, so it runs while the engine loads.
            from transformers import AutoTokenizer  # noqa: F401
        while not isinstance(message := self._receive(), Ready):
            if isinstance(message, Failed):
                raise message.error
            if isinstance(message, Stage):
                enter_stage(message.name)
        self._stats = message.stats
        tokenizer = load_tokenizer(message.tokenizer) if message.tokenizer else None
        return Intake(tokenizer, message.facts, compiles_grammars=False)

    def _ask(self, call: Call) -> Future[Any]:
        reply = Future[Any]()
        reply.set_running_or_notify_cancel()  # Every call gets its reply, even one that is cancelled.
        message = child.pack(call)
        with self._lock:
            self._raise(self.error)
            self._replies[call.ticket] = reply
        self._outbox.put(message)
        return reply

    def _load_adapter(self, location: str) -> str:
        return self.call(calls.load_adapter, location).result()

    def _start(self, requests: list[Request], reader: _Reader, message: bytes) -> None:
        with self._lock:
            self._raise(self.error)
            for index, request in enumerate(requests):
                self._readers[request] = reader, index
                self._open.add(request)
            self._outbox.put(message)

    def _send(self, message: object) -> None:
        self._outbox.put(child.pack(message))

    def _write(self) -> None:
        with suppress(OSError):  # `_read` reports a dead engine
            while message := self._outbox.get():
                self._connection.send_bytes(message)

    def _receive(self) -> object:
        message = child.receive(self._process, self._connection, "The engine's")
        self._last_heard = time.monotonic()
        return message

    def _read(self) -> None:
        try:
            while not isinstance(message := self._receive(), Failed):
                with self._lock:
                    self._take(message)
            self.error = self.error or message.error
        finally:
            with self._lock:
                self.error = self.error or AutoDeployError("Reading the engine's results failed. Start it again.")
                running = [pair for request, pair in list(self._readers.items()) if not request.output.finished]
                for reader, _ in running:
                    reader.error = self.error
                _wake(reader for reader, _ in running)
                for reply in self._replies.values():
                    reply.set_exception(self.error)
            self.close()
            self._hang_up()

    def _take(self, message: object) -> None:
        match message:
            case Stepped(events):
                changed = self._open.apply(events)
                _wake(reader for request in changed if (reader := self._note_change(request)))
            case Reply(ticket, AutoDeployError() as error):
                self._replies.pop(ticket).set_exception(error)
            case Reply(ticket, result):
                self._replies.pop(ticket).set_result(result)

    def _note_change(self, request: Request) -> _Reader | None:
        found = self._readers.get(request)
        if found is None:
            return None  # Its reader has just left.
        reader, index = found
        reader.changed.add(index)
        reader.error = reader.error or request.error
        return reader

    def _hang_up(self) -> None:
        self._outbox.put(None)
        self._writer.join()
        self._connection.close()

    @staticmethod
    def _raise(error: AutoDeployError | None) -> None:
        if error:
            raise copy.copy(error)  # Every raise of the original would lengthen its traceback.


async def _packed(requests: list[Request]) -> bytes:
    """The message that starts the requests. One with pictures or very many tokens would hold up the event loop."""
    sequences = [completion.sequence for request in requests for completion in request.completions]
    tokens = sum(sequence.prompt_len for sequence in sequences)
    if tokens > _INLINE_TOKENS or any(sequence.pieces for sequence in sequences):
        return await asyncio.to_thread(child.pack, Add(sequences))
    return child.pack(Add(sequences))


def _release(outbox: SimpleQueue[bytes | None], digest: str) -> None:
    outbox.put(child.pack(Release(digest)))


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
