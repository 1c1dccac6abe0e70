"""Listen, load the model, and serve until a signal comes or the engine dies."""

import asyncio
import gc
import ipaddress
import logging
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import Protocol

import uvicorn
from starlette.types import ASGIApp

from autodeploy.configs.schema import Config, ServerConfig
from autodeploy.engine.distributed import torchrun
from autodeploy.engine.engine_client import EngineClient
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.server import limits
from autodeploy.server.access import guarded
from autodeploy.server.app import create_app
from autodeploy.server.exchange import with_exchanges
from autodeploy.server.periodic_line import PeriodicLine
from autodeploy.server.protocol import LimitedHttp
from autodeploy.server.root_path import also_under
from autodeploy.server.service import Service
from autodeploy.server.startup import Startup

log = logging.getLogger("autodeploy")

_STDERR = 2  # its file descriptor
_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, or they may reuse one as it closes
_LAST_WORD_SECONDS = 2  # for requests that were given up to send their error
# A token needs the GIL several times on its way out. While a thread parses, each wait is this long; Python's is 5 ms.
_SWITCH_SECONDS = 0.0002


class Backend(Protocol):
    """What the routes run on: one engine, or replicas."""

    def load(self, enter_stage: Callable[[str], None]) -> ASGIApp:
        """Start the model, and give its routes. It is called in a thread."""

    def has_failed(self) -> bool: ...

    def silent_seconds(self) -> float:
        """Since it last made progress."""

    def give_up(self) -> None:
        """End the running requests with an error."""


class _OneEngine:
    def __init__(self, model: str, config: Config) -> None:
        self._model = model
        self._config = config
        self.engine: EngineClient | None = None

    def load(self, enter_stage: Callable[[str], None]) -> ASGIApp:
        self.engine = EngineClient(self._model, self._config, enter_stage)
        service = Service(self.engine, self._model, self._config.server)
        PeriodicLine(service.metrics).start()
        return create_app(service, self._config.server.enable_admin_routes)

    def has_failed(self) -> bool:
        return bool(self.engine and self.engine.error)

    def silent_seconds(self) -> float:
        return self.engine.silent_seconds if self.engine else 0

    def give_up(self) -> None:
        if self.engine:
            self.engine.error = AutoDeployError("The server stopped before its requests had finished. Send them again.")
        self.close()

    def close(self) -> None:
        if self.engine:
            self.engine.close()


def run(model: str, config: Config, api_key: str | None) -> int:
    """Gives the exit status."""
    end_on_sigterm()
    torchrun.follow(config)
    with listen(config.server) as listener, closing(_OneEngine(model, config)) as backend:
        serve_http(backend, listener, model, config.server, api_key)
        if error := backend.engine and backend.engine.error:
            log.error("%s", error)
        return 1 if error else 0


def end_on_sigterm() -> None:
    """This ends the process until uvicorn takes over, which passes the signal on once it has drained."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def listen(settings: ServerConfig) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        place = f"{settings.host}:{settings.port}"
        raise ConfigError(f"Cannot listen on {place}: {error}. Choose another --port or --host.") from None
    # Connections inherit both.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.UNREAD_SECONDS)
    return listener


def serve_http(
    backend: Backend, listener: socket.socket, model: str, settings: ServerConfig, api_key: str | None
) -> None:
    """Returns once running requests have ended, after SIGTERM or the backend's failure. Raises if it does not load."""
    address, port = listener.getsockname()[:2]
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    on_loopback = ipaddress.ip_address(address).is_loopback
    if not (api_key or on_loopback):
        if settings.enable_admin_routes:
            raise ConfigError(
                f"With enable_admin_routes, anyone who can reach {address} could replace the model. "
                "Set AUTODEPLOY_API_KEY, or listen on loopback."
            )
        log.warning("Anyone who can reach %s can use this server. Set AUTODEPLOY_API_KEY to require a key.", address)
    log.info("Listening on %s. /ready shows how far loading is.", url)

    def on_ready() -> None:
        gc.collect()
        gc.freeze()  # or each full collection would pause every stream while it walks the libraries
        sys.setswitchinterval(_SWITCH_SECONDS)
        log.addFilter(_DropWhenBlocked())
        log.info("Serving %s at %s", settings.names(model)[0], url)

    startup = Startup(backend.load, on_ready)
    hosts = [settings.host, *settings.allowed_hosts] if on_loopback else None
    app = also_under(settings.root_path, with_exchanges(guarded(startup, api_key, settings.allowed_origins, hosts)))
    try:
        _Server(app, startup, backend, settings.shutdown_timeout).run([listener])
    except SystemExit as stop:
        if stop.code:
            raise
    if startup.error:
        raise startup.error


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, startup: Startup, backend: Backend, shutdown_timeout: float) -> None:
        settings = uvicorn.Config(
            app,
            interface="asgi3",
            http=LimitedHttp,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,  # ours leaves out the query, which may hold a key
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(settings)
        self._startup = startup
        self._backend = backend
        self._shutdown_timeout = shutdown_timeout

    async def main_loop(self) -> None:
        self._startup.begin()
        await super().main_loop()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._startup.error is not None or self._backend.has_failed()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._startup.stop_waiting()
        limit = asyncio.create_task(self._limit_shutdown())
        await super().shutdown(sockets)
        limit.cancel()

    async def _limit_shutdown(self) -> None:
        """Running requests may finish for as long as the engine works and the timeout lasts."""
        deadline = time.monotonic() + self._shutdown_timeout
        while time.monotonic() < deadline and self._backend.silent_seconds() < limits.STALLED_AT_SHUTDOWN_SECONDS:
            await asyncio.sleep(0.1)
        if self.server_state.tasks:
            log.warning("Giving up on %d unfinished requests.", len(self.server_state.tasks))
            await asyncio.to_thread(self._backend.give_up)
        await asyncio.sleep(_LAST_WORD_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # its client neither finishes its upload nor reads


class _DropWhenBlocked(logging.Filter):
    """Drops lines while standard error is a full pipe. A write to it would stop the event loop, and so every client."""

    def __init__(self) -> None:
        super().__init__()
        self._dropped = 0

    def filter(self, record: logging.LogRecord) -> bool:
        _, writable, _ = select.select([], [_STDERR], [], 0)
        if not writable:
            self._dropped += 1
        elif dropped := self._dropped:
            self._dropped = 0
            log.warning("%d log lines were dropped, because standard error was not being read.", dropped)
        return bool(writable)
