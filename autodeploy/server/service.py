"""What the routes share: the engine, the queue in front of it, and its metrics."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from reprlib import repr as brief

from fastapi import Request as HttpRequest
from fastapi import Response
from starlette.types import Receive, Scope, Send

from autodeploy.core.outputs import RequestOutput
from autodeploy.engine.engine_client import EngineClient
from autodeploy.engine.request import Request
from autodeploy.server.errors import ApiError
from autodeploy.server.metrics import Metrics, Timeline


class Places:
    """The queue's limit. A place is held until its answer is sent, which also bounds what slow readers leave behind."""

    def __init__(self, limit: int, unit: str) -> None:
        self._limit, self._unit, self._held = limit, unit, 0

    @contextmanager
    def taken(self, count: int) -> Iterator[None]:
        if self._held >= self._limit:
            message = f"The server is full, with {self._held} {self._unit}. Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._held += count
        try:
            yield
        finally:
            self._held -= count


class Service:
    def __init__(self, engine: EngineClient, model: str, name: str, max_queue: int) -> None:
        self.engine, self.intake, self.model, self.name = engine, engine.intake, model, name
        self.started = int(time.time())
        self.metrics = Metrics(name, lambda: engine.stats(timeout=1))
        self.queue = Places(max_queue, "sequences")
        self.intake.grammars.vocabulary()  # now, rather than during a request

    def check_model(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"The model {brief(name)} is not served here. Ask for {self.name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    async def run(self, requests: list[Request], arrived: float) -> AsyncGenerator[dict[int, RequestOutput], None]:
        """The engine's stream, measured."""
        timelines = [Timeline(self.metrics, arrived) for _ in requests]
        try:
            async with aclosing(self.engine.stream(requests)) as updates:
                async for outputs in updates:
                    for index, output in outputs.items():
                        timelines[index].update(output)
                    yield outputs
        finally:
            for request in requests:
                for sequence in request.output.outputs:
                    self.metrics.ends[sequence.finish_reason or "abort"].inc()


def service_of(http: HttpRequest) -> Service:
    return http.app.state.service


class WhileConnected(Response):
    """A response that `answer` works out and sends. It is cancelled if the client hangs up."""

    def __init__(self, answer: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the next thing received is the hang-up.
        work, hang_up = asyncio.ensure_future(self._answer(send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            hang_up.cancel()
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()
