"""Loading and stopping, with a backend that the test holds still."""

import asyncio
import logging
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import httpx
import pytest
from fastapi import Response

from autodeploy.server import limits, run
from autodeploy.server.protocol import _PacedFlow
from autodeploy.server.startup import Startup
from tests.server.running import eventually


class Backend:
    def __init__(self):
        self.may_load = threading.Event()
        self.asked = threading.Event()
        self.given_up = threading.Event()
        self.silence = 0

    def load(self, enter_stage):
        enter_stage("reading weights")
        self.may_load.wait()
        return self.app

    async def app(self, scope, receive, send):
        status = 200
        if scope["path"] == "/endless":
            self.asked.set()
            await asyncio.to_thread(self.given_up.wait)
            status = 500
        await Response(status_code=status)(scope, receive, send)

    def has_failed(self):
        return False

    def silent_seconds(self):
        return self.silence

    def give_up(self):
        self.given_up.set()


@contextmanager
def serving(backend, shutdown_timeout=300):
    startup = Startup(backend.load, lambda: None)
    server = run._Server(startup, startup, backend, shutdown_timeout)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        running = pool.submit(server.run, [listener])
        with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=120) as http:
            try:
                yield server, http, pool
            finally:
                server.should_exit = True
                running.result(120)


def test_a_loading_server_is_alive_but_not_ready_and_requests_wait():
    backend = Backend()
    with serving(backend) as (_, http, pool):
        waiting = pool.submit(http.get, "/health")
        eventually(lambda: http.get("/ready").json()["stage"] == "reading weights")
        assert (http.get("/live").status_code, http.get("/ready").status_code) == (200, 503)
        assert not waiting.done()
        backend.may_load.set()
        assert waiting.result().status_code == http.get("/ready").status_code == 200


@pytest.mark.parametrize(("silence", "timeout"), [(limits.STALLED_AT_SHUTDOWN_SECONDS, 300), (0, 0.2)])
def test_shutdown_gives_up_on_a_stalled_engine_or_at_its_timeout(silence, timeout):
    backend = Backend()
    backend.silence = silence
    backend.may_load.set()
    with serving(backend, timeout) as (server, http, pool):
        request = pool.submit(http.get, "/endless")
        backend.asked.wait()
        server.should_exit = True
        assert request.result().status_code == 500


def test_a_head_that_never_ends_is_limited_in_size_and_in_time(monkeypatch):
    backend = Backend()
    backend.may_load.set()
    with serving(backend) as (_, http, _):
        address = "127.0.0.1", http.base_url.port
        with socket.create_connection(address, timeout=60) as large:
            large.sendall(b"GET / HTTP/1.1\r\nA: ".ljust(limits.HEAD_BYTES + 1, b"a"))
            assert large.recv(12) == b"HTTP/1.1 400"
        monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
        with socket.create_connection(address, timeout=60) as silent:
            assert silent.recv(1) == b""


def test_large_reads_take_turns_and_none_is_lost(monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_BYTES_PER_SECOND", 10_000)

    async def upload():
        first, second = (_PacedFlow(Mock(**{"is_closing.return_value": False})) for _ in range(2))
        first.wait_for_turn(100)
        second.wait_for_turn(100)
        for flow in (first, second):
            flow.pause_reading()  # uvicorn does so until the route has taken the data.
        first.resume_reading()
        first._transport.resume_reading.assert_not_called()
        await asyncio.sleep(0.05)
        first._transport.resume_reading.assert_called_once()
        second._transport.resume_reading.assert_not_called()
        second.resume_reading()
        second._transport.resume_reading.assert_called_once()

    asyncio.run(upload())


def test_a_log_that_nobody_reads_drops_lines_rather_than_block(monkeypatch, caplog):
    reader, writer = os.pipe()
    monkeypatch.setattr(run, "_STDERR", writer)
    monkeypatch.setattr(run.log, "filters", [run._DropWhenBlocked()])
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        for _ in range(1024):
            os.write(writer, bytes(4096))
    with caplog.at_level(logging.INFO, "autodeploy"):
        run.log.info("lost")
        os.read(reader, 4 << 20)
        run.log.info("kept")
    os.close(reader)
    os.close(writer)
    assert caplog.messages == ["1 log lines were dropped, because standard error was not being read.", "kept"]
