"""uvicorn's HTTP, with limits that it lacks: on a request's head, and on the time that goes to reading uploads."""

import asyncio
import time

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from autodeploy.server import limits

_LARGE_READ_BYTES = 32 << 10


class _PacedFlow(FlowControl):
    """Connections take turns at large reads.

    The event loop reads all that has arrived on every connection before it sends anything, and a few uploads bring
    megabytes at once. That goes for a refused body too, which is read in order to be dropped.
    """

    _next_turn = 0.0  # All connections share this.
    _is_waiting = False

    def wait_for_turn(self, bytes_read: int) -> None:
        now = time.monotonic()
        _PacedFlow._next_turn = max(_PacedFlow._next_turn, now) + bytes_read / limits.UPLOAD_BYTES_PER_SECOND
        self._is_waiting = True
        self._transport.pause_reading()
        asyncio.get_running_loop().call_later(_PacedFlow._next_turn - now, self._take_turn)

    def resume_reading(self) -> None:
        if self._is_waiting:
            self.read_paused = False
        else:
            super().resume_reading()

    def _take_turn(self) -> None:
        self._is_waiting = False
        if not self.read_paused and not self._transport.is_closing():
            self._transport.resume_reading()


class LimitedHttp(HttpToolsProtocol):
    flow: _PacedFlow
    _head_bytes = 0
    _deadline: asyncio.TimerHandle | None = None  # It is set while a head is awaited.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PacedFlow(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._deadline:
            self._head_bytes += len(data)
            if self._head_bytes > limits.HEAD_BYTES:
                self.send_400_response(f"The URL and the headers are over the limit of {limits.HEAD_BYTES} bytes.")
        if len(data) >= _LARGE_READ_BYTES and not self.transport.is_closing():
            self.flow.wait_for_turn(len(data))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._await_head()

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        super().on_headers_complete()

    def _await_head(self) -> None:
        self._stop_waiting()
        self._head_bytes = 0
        self._deadline = self.loop.call_later(limits.BODY_SECONDS, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
