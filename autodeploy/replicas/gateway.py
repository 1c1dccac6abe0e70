"""The routes in front of the replicas: check the body's size, pick a replica, and relay its answer."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import Metric
from ray.exceptions import RayActorError
from starlette.types import ASGIApp, Scope, Send

from autodeploy.replicas.router import prefix_key
from autodeploy.server import status
from autodeploy.server.answer import stream_error
from autodeploy.server.app import api
from autodeploy.server.errors import ApiError
from autodeploy.server.exchange import current_exchange
from autodeploy.server.parsing import parse, read_bytes
from autodeploy.server.service import Places, WhileConnected

log = logging.getLogger("autodeploy")

_POLL_SECONDS = 10  # that /health and /metrics wait for the replicas
_ATTEMPTS = 2  # no more, in case it is the request that kills them


def create_gateway(replicas: Any, max_requests: int) -> ASGIApp:
    """`replicas` is their deployment's handle."""
    router = APIRouter()
    places = Places(max_requests, "requests")

    async def ask_all(method: str) -> list[Any]:
        """The replies of those that are well."""
        with suppress(Exception):  # without any replica, Serve times out or raises
            replies = await replicas.broadcast(method).results_async(timeout_s=_POLL_SECONDS, return_exceptions=True)
            return [reply for reply in replies if not isinstance(reply, BaseException)]
        return []

    @router.api_route("/health", methods=["GET", "HEAD"])
    @router.api_route("/ping", methods=["GET", "POST"])
    @router.api_route("/live", methods=["GET", "HEAD"])
    @router.api_route("/ready", methods=["GET", "HEAD"])
    async def health(request: Request) -> Response:
        # Ray replaces dead replicas, so their loss is no reason to restart this process.
        if request.scope["path"] != "/live" and not await ask_all("check_health"):
            raise ApiError(503, "No replica is making progress.")
        return Response()

    @router.get("/load")
    async def load() -> dict[str, int]:
        return {"server_load": places.requests}

    @router.get("/metrics")
    async def metrics() -> Response:
        merged: dict[str, Metric] = {}
        for families in await ask_all("metrics"):
            for family in families:
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        return status.exposition(merged.values())

    @router.api_route("/{path:path}", methods=["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
    async def forward(request: Request) -> Response:
        scope: Scope = {key: request.scope[key] for key in ("type", "method", "path", "query_string")}
        scope["headers"] = [(b"x-request-id", current_exchange().id.encode())]  # the key stays here
        body = bytes(await read_bytes(request))
        prefix = await parse(body, prefix_key) if body else ""
        current_exchange().release_body()
        return WhileConnected(partial(relay, scope, body, prefix))

    async def relay(scope: Scope, body: bytes, prefix: str, send: Send) -> None:
        with places.taken(1):
            chosen = replicas.options(method_name="answer", stream=True, session_id=prefix)
            await _relay(partial(chosen.remote, scope, body), scope["path"], send)

    return api([router])


async def _relay(ask: Any, path: str, send: Send) -> None:
    """If the replica dies before any of its answer has gone out, another gets the request."""
    failure = ApiError(500, "The replica that ran this request died. Send the request again.")
    for _ in range(_ATTEMPTS):
        messages = ask()
        start = None
        started = False
        try:
            async for message in messages:
                if message["type"] == "http.response.start":
                    start = message
                    continue
                if start and not started:
                    await send(start)
                    started = True
                await send(message)
                if not message.get("more_body"):
                    return
        except RayActorError:
            log.warning("A replica died during a request. Ray starts another.")
            if started:
                await send({"type": "http.response.body", "body": stream_error(failure, path)})
                return
        except BaseException:
            messages.cancel()
            raise
    raise failure
