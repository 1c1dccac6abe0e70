"""One HTTP request from its first byte to its last: its id, the memory of its body, its hang-up and its log line."""

import asyncio
import logging
import re
import time
import uuid
from contextlib import ExitStack
from contextvars import ContextVar
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autodeploy.engine.adapters.catalog import Adapter
from autodeploy.server import limits
from autodeploy.server.errors import ApiError

log = logging.getLogger("autodeploy")

PROBES = ("/health", "/live", "/ready", "/ping")
_POLLED = (*PROBES, "/metrics", "/load")  # logged at the debug level, or they would drown the rest
_HUNG_UP = 499  # nginx's status for a client that left
_LOGGED_PATH_CHARACTERS = 100
_PLAIN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)

_current = ContextVar["Exchange"]("exchange")


class _Bodies:
    """The memory of all bodies that are being received, parsed or tokenized."""

    held_bytes = 0


class Exchange:
    def __init__(self, given_id: str, bodies: _Bodies) -> None:
        self.id = given_id if _PLAIN_ID.fullmatch(given_id) else uuid.uuid4().hex
        self.arrived = time.monotonic()
        self.status = _HUNG_UP
        self.facts: dict[str, str | int | float] = {}  # for the log line, so never a client's text
        self.adapter: Adapter | None = None  # It is set if the request's model is one.
        self.size = limits.SMALL
        self.has_pictures = False
        self.until_sent = ExitStack()  # It is closed once the answer has gone out, or has been abandoned.
        self._bodies = bodies
        self._held_bytes = 0

    def hold(self, count: int) -> None:
        """Account for more bytes of the body, or of the objects that it is parsed into."""
        if self._bodies.held_bytes + count > self.size.held_bytes:
            message = f"The server is reading {self._bodies.held_bytes >> 20} MiB of requests. Try again shortly."
            raise ApiError(429, message, code="uploads_full", headers={"Retry-After": "1"})
        self._bodies.held_bytes += count
        self._held_bytes += count

    def release_body(self) -> None:
        """The body has become token ids, which the queue's limit bounds. What is left to do is small work."""
        self._bodies.held_bytes -= self._held_bytes
        self._held_bytes = 0
        self.size = limits.SMALL
        self.has_pictures = False


def current_exchange() -> Exchange:
    return _current.get()


def with_exchanges(app: ASGIApp) -> ASGIApp:
    """Gives each request an Exchange, and cancels its route when the client hangs up."""
    bodies = _Bodies()

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        exchange = Exchange(Headers(scope=scope).get("x-request-id", ""), bodies)
        _current.set(exchange)
        try:
            with exchange.until_sent:
                await _Connection(exchange, receive, send).run(app, scope)
        finally:
            exchange.release_body()
            _log(exchange, scope)

    return handle


class _Connection:
    """Stands between the server and a route."""

    def __init__(self, exchange: Exchange, receive: Receive, send: Send) -> None:
        self._exchange = exchange
        self._receive = receive
        self._send = send
        self._deadline = asyncio.timeout(None)  # there is none, until a hang-up sets it to now
        self._watcher: asyncio.Task[None] | None = None

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            async with self._deadline:
                await app(scope, self.receive, self.send)
        except TimeoutError:
            if not self._deadline.expired():
                raise
            self._exchange.status = _HUNG_UP
        finally:
            self._stop_watching()

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            self._watcher = asyncio.create_task(self._watch())
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._exchange.status = message["status"]
            MutableHeaders(scope=message)["x-request-id"] = self._exchange.id
        await self._send(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._stop_watching()  # the end of the response also reads as a hang-up

    async def _watch(self) -> None:
        await self._receive()  # after the body, the only message is the hang-up
        self._deadline.reschedule(0)

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()


def _log(exchange: Exchange, scope: Scope) -> None:
    level = logging.DEBUG if scope["path"] in _POLLED else logging.INFO
    if not log.isEnabledFor(level):
        return
    # The query is left out, since it may hold a key. Quoting keeps a path from forging a line.
    path = quote(scope["path"][:_LOGGED_PATH_CHARACTERS], errors="replace")
    details = {"request_id": exchange.id, "seconds": round(time.monotonic() - exchange.arrived, 3), **exchange.facts}
    fields = {"method": scope["method"], "path": path, "status": exchange.status, **details}
    listed = " ".join(f"{name}={value}" for name, value in details.items())
    log.log(level, "%s %s %d %s", scope["method"], path, exchange.status, listed, extra={"fields": fields})
