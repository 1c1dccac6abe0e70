"""What answers while the model loads: /live and /ready at once, and every other request once it has loaded."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from autodeploy.server.errors import ApiError

log = logging.getLogger("autodeploy")

Load = Callable[[Callable[[str], None]], ASGIApp]  # it is given a function to name each stage as it begins


class Startup:
    def __init__(self, load: Load, on_ready: Callable[[], None]) -> None:
        self.error: BaseException | None = None  # why the model did not load
        self._load = load
        self._on_ready = on_ready
        self._app: ASGIApp | None = None
        self._began = time.monotonic()
        self._stage = "starting"
        self._over = asyncio.Event()

    def begin(self) -> None:
        # A daemon, so that a signal need not wait for a download. The engine's process ends with this one.
        threading.Thread(target=self._run, args=[asyncio.get_running_loop()], daemon=True).start()

    def stop_waiting(self) -> None:
        """Requests that wait for the model get an error."""
        self._over.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app or await self._before_ready(scope["path"])
        await app(scope, receive, send)

    async def _before_ready(self, path: str) -> ASGIApp:
        if path in ("/live", "/ready") and not self._over.is_set():
            progress = {"status": "loading", "stage": self._stage, "seconds": round(time.monotonic() - self._began)}
            return JSONResponse(progress, 200 if path == "/live" else 503)
        await self._over.wait()
        return self._app or ApiError(503, "The server stopped before its model was ready.").response(path)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            app = self._load(self._enter)
        except BaseException as error:
            self.error = error
        else:
            with suppress(RuntimeError):  # the server has stopped meanwhile
                loop.call_soon_threadsafe(self._open, app)

    def _open(self, app: ASGIApp) -> None:
        self._app = app
        self._over.set()
        self._on_ready()

    def _enter(self, stage: str) -> None:
        self._stage = stage
        log.info("%s...", stage.capitalize())
