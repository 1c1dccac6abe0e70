"""One engine and the single server's routes, in a Ray actor."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from logging.handlers import BufferingHandler
from typing import Any

from prometheus_client import Metric
from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.types import Message, Scope

from autodeploy.configs.schema import Config
from autodeploy.engine.engine_client import EngineClient
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.replicas.router import PrefixRouter
from autodeploy.server.app import create_app
from autodeploy.server.exchange import with_exchanges
from autodeploy.server.limits import STALLED_SECONDS
from autodeploy.server.periodic_line import PeriodicLine
from autodeploy.server.service import Service

log = logging.getLogger("autodeploy")


class Replica:
    def __init__(self, model: str, config: Config, prepare: Callable[[], None] | None):
        if prepare:
            prepare()
        self._notices = BufferingHandler(capacity=1000)
        log.setLevel(logging.INFO)
        log.addHandler(self._notices)
        log.addHandler(logging.StreamHandler())
        self._service = Service(EngineClient(model, config), model, config.server)
        log.removeHandler(self._notices)
        PeriodicLine(self._service.metrics).start()
        self._app = with_exchanges(create_app(self._service))  # the gateway has checked the key

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """The ASGI messages of the response. Cancelling the call aborts the request."""
        received = asyncio.Queue[Message]()
        sent = asyncio.Queue[Message](maxsize=1)  # With room for only one, chunks grow under load.
        received.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, received.get, sent.put))
        try:
            more = True
            while more:
                message = await sent.get()  # the routes answer even when they fail
                self._end_with_the_engine()
                more = message.get("more_body", message["type"] == "http.response.start")
                yield message
            await work
        finally:
            work.cancel()

    async def check_health(self) -> None:
        self._end_with_the_engine()
        if self._service.engine.silent_seconds > STALLED_SECONDS:
            raise AutoDeployError("The engine is not making progress.")

    async def metrics(self) -> list[Metric]:
        families = await asyncio.to_thread(self._service.metrics.collect)
        label = {"replica": serve.get_replica_context().replica_id.unique_id}
        for family in families:
            family.samples = [sample._replace(labels=sample.labels | label) for sample in family.samples]
        return families

    async def notices(self) -> list[tuple[int, str]]:
        """The level and text of what start-up logged."""
        return [(record.levelno, record.getMessage()) for record in self._notices.buffer]

    def _end_with_the_engine(self) -> None:
        """Ray routes around a dead actor at once, but around an unhealthy one only after several checks."""
        if error := self._service.engine.error:
            log.error("%s", error)
            os._exit(1)


def replicas(
    model: str,
    config: Config,
    *,
    count: int,
    cpus: int,
    on_gpus: bool,
    prepare: Callable[[], None] | None = None,
) -> Any:
    """The deployment of `count` replicas, bound to its arguments."""
    if config.server.enable_admin_routes:
        raise ConfigError(
            "The admin routes would reach only one replica. Unset enable_admin_routes, or run one engine."
        )
    if ":" in config.device:
        raise ConfigError(
            f"device is {config.device}, but Ray gives each replica its GPUs. "
            "Set it to cuda, and choose among GPUs with CUDA_VISIBLE_DEVICES."
        )
    max_queue = config.server.max_queue
    deployment = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options={"num_cpus": cpus, "num_gpus": config.world_size if on_gpus else 0},
        max_ongoing_requests=2 * max_queue,  # so that the replica's own limit, which counts sequences, is met first
        max_constructor_retry_count=1,  # of the first start; a replacement is tried until it works
        health_check_period_s=2,
        request_router_config=RequestRouterConfig(
            request_router_class=PrefixRouter, request_router_kwargs={"max_queue": max_queue}
        ),
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(model, config, prepare)
