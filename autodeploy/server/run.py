"""Listen, load the model, and serve until a signal comes or the engine dies."""

import gc
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import uvicorn
from starlette.types import ASGIApp

from autodeploy.configs.schema import Config
from autodeploy.engine.distributed import torchrun
from autodeploy.engine.engine_client import EngineClient
from autodeploy.errors import ConfigError
from autodeploy.server import limits
from autodeploy.server.app import create_app
from autodeploy.server.service import Service

log = logging.getLogger("autodeploy")

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, or they may reuse one as it closes


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    api_key: str | None
    name: str  # the model's, in the API
    max_queue: int


def run(model: str, config: Config, options: Options) -> int:
    """Gives the exit status."""
    end_on_sigterm()
    torchrun.follow(config)
    with listen(options) as listener, closing(EngineClient(model, config)) as engine:
        app = create_app(Service(engine, model, options.name, options.max_queue), options.api_key)
        serve_http(app, listener, options, failed=lambda: engine.error is not None)
        if engine.error:
            log.error("%s", engine.error)
        return 1 if engine.error else 0


def end_on_sigterm() -> None:
    """While loading, this ends the process. Later uvicorn takes over, and passes the signal on once it has drained."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def listen(options: Options) -> socket.socket:
    host, port = options.host, options.port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error}. Choose another --port or --host.") from None
    # Connections inherit both.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.UNREAD_SECONDS)
    return listener


def serve_http(
    app: ASGIApp, listener: socket.socket, options: Options, failed: Callable[[], bool] = lambda: False
) -> None:
    """Returns once running requests have finished, after SIGTERM or when `failed` says so."""

    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            return await super().on_tick(counter) or failed()

    settings = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,  # a URL may hold a key
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    address, port = listener.getsockname()[:2]
    if not (options.api_key or ipaddress.ip_address(address).is_loopback):
        log.warning("Anyone who can reach %s can use this server. Set AUTODEPLOY_API_KEY to require a key.", address)
    gc.collect()
    gc.freeze()  # or each full collection would pause every stream while it walks the libraries
    log.info("Serving %s at http://%s:%d", options.name, f"[{address}]" if ":" in address else address, port)
    try:
        Server(settings).run([listener])
    except SystemExit as stop:
        if stop.code:
            raise
