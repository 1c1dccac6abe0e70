"""What the routes share: the engine, the queue in front of it, and its metrics."""

import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from reprlib import repr as brief

from fastapi import Request as HttpRequest
from fastapi import Response
from starlette.types import Receive, Scope, Send

from autodeploy.configs.schema import ServerConfig
from autodeploy.core.outputs import RequestOutput
from autodeploy.engine.encoding.client import EncoderClient
from autodeploy.engine.engine_client import EngineClient
from autodeploy.engine.request import Request
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.server import limits
from autodeploy.server.errors import ApiError
from autodeploy.server.exchange import Exchange, current_exchange
from autodeploy.server.metrics import Metrics, Timeline

log = logging.getLogger("autodeploy")


class Places:
    """The queue's limit. A place is held until its answer is sent, which also bounds what slow readers leave behind."""

    def __init__(self, limit: int, unit: str, on_refusal: Callable[[], None] = lambda: None) -> None:
        self._limit = limit
        self._unit = unit
        self._on_refusal = on_refusal
        self._held = 0
        self.requests = 0  # that hold places now

    @contextmanager
    def taken(self, count: int) -> Iterator[None]:
        if self._held >= self._limit:
            self._on_refusal()
            message = f"The server is full, with {self._held} {self._unit}. Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._held += count
        self.requests += 1
        try:
            yield
        finally:
            self._held -= count
            self.requests -= 1


class Service:
    def __init__(self, engine: EngineClient, model: str, settings: ServerConfig) -> None:
        self.engine = engine
        self.settings = settings
        self.intake = engine.intake
        self.names = settings.names(model)
        self.name = self.names[0]  # the one that metrics and the base model's answers carry
        self.adapters = engine.adapters.named
        if taken := self.adapters.keys() & set(self.names):
            raise ConfigError(f"{min(taken)} names both the model and one of lora_modules. Rename one of them.")
        self.started = int(time.time())
        self.metrics = Metrics(self.name, lambda: engine.stats(timeout=1) | self.intake.picture_counts())
        self.queue = Places(settings.max_queue, "sequences", on_refusal=self.metrics.rejections.inc)
        self.pictures = Places(limits.PICTURE_BYTES, "bytes of pictures", on_refusal=self.metrics.rejections.inc)
        self.encoder = None if self.intake.generates else EncoderClient(engine)
        self.intake.grammars.vocabulary()  # now, rather than during a request
        if self.intake.generates and self.intake.tokenizer is not None:
            for subject, learned in self.intake.chats.describe().items():
                log.info("%s: %s", subject, learned)

    def check_model(self, name: str | None) -> None:
        """If it is an adapter, the exchange holds that from now on, whatever is loaded or unloaded meanwhile."""
        current_exchange().adapter = self.adapters.get(name or "")
        if name and name not in self.names and name not in self.adapters:
            message = f"The model {brief(name)} is not served here. Ask for {self.name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    @property
    def answering_model(self) -> str:
        """The name that the current exchange's answer carries."""
        adapter = current_exchange().adapter
        return adapter.name if adapter else self.name

    async def run(self, requests: list[Request], arrived: float) -> AsyncGenerator[dict[int, RequestOutput], None]:
        """The engine's stream, measured."""
        exchange = current_exchange()
        exchange.release_body()
        if exchange.adapter:
            for request in requests:
                exchange.adapter.apply_to(request)
        timelines = [Timeline(self.metrics, request, arrived) for request in requests]
        try:
            async with aclosing(self.engine.stream(requests)) as updates:
                async for outputs in updates:
                    exchange.facts.setdefault("first_token_seconds", round(time.monotonic() - exchange.arrived, 3))
                    for index, output in outputs.items():
                        timelines[index].update(output)
                    yield outputs
        except AutoDeployError:
            exchange.facts["code"] = "generation_failed"  # a stream's status says 200 all the same
            raise
        finally:
            self._record_end([request.output for request in requests], exchange)

    def _record_end(self, outputs: list[RequestOutput], exchange: Exchange) -> None:
        sequences = [sequence for output in outputs for sequence in output.outputs]
        for sequence in sequences:
            self.metrics.ends[sequence.finish_reason or "abort"].inc()
        exchange.facts |= {
            "prompt_tokens": sum(len(output.prompt_token_ids) for output in outputs),
            "cached_tokens": sum(output.num_cached_tokens for output in outputs),
            "output_tokens": sum(len(sequence.token_ids) for sequence in sequences),
        }


def service_of(http: HttpRequest) -> Service:
    return http.app.state.service


class WhileConnected(Response):
    """A response that `answer` works out and sends. Like any route, it is cancelled if the client hangs up."""

    def __init__(self, answer: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(send)
