"""Routes of the test's own, called as the HTTP server calls them."""

import asyncio
import logging
import threading

import pytest
from fastapi import APIRouter, Request

from autodeploy.core.abandon import stop_if_abandoned
from autodeploy.server import limits
from autodeploy.server.app import api
from autodeploy.server.exchange import current_exchange, with_exchanges
from autodeploy.server.parsing import read_bytes
from autodeploy.server.pictures import has_pictures
from autodeploy.server.threads import in_counting_thread, in_thread


class Call:
    def __init__(self, app, path, body=b"", finished=True, headers=()):
        self.incoming = asyncio.Queue()
        self.incoming.put_nowait({"type": "http.request", "body": body, "more_body": not finished})
        self.sent = []
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": list(headers)}
        self.task = asyncio.create_task(app(scope, self.incoming.get, self.send))

    async def send(self, message):
        self.sent.append(message)

    async def status(self):
        await self.task
        return self.sent[0]["status"]

    async def hang_up(self):
        self.incoming.put_nowait({"type": "http.disconnect"})
        await self.task


def app_with(slow_work=None):
    router = APIRouter()

    @router.post("/quick")
    async def quick(request: Request):
        return await in_thread(len, await read_bytes(request))

    @router.post("/count")
    async def count(request: Request):
        await read_bytes(request)
        await in_counting_thread(slow_work)

    @router.post("/look")
    async def look(request: Request):
        await read_bytes(request)
        current_exchange().has_pictures = True
        await in_thread(slow_work)

    return with_exchanges(api([router]))


def test_unfinished_uploads_are_limited_and_leave_room_for_smaller_ones():
    async def run():
        app = app_with()
        body = bytes(limits.BODY_BYTES)
        uploads = [Call(app, "/quick", body, finished=False) for _ in range(limits.LARGE.held_bytes // len(body))]
        assert await Call(app, "/quick", body).status() == 429
        assert await Call(app, "/quick", bytes(limits.MEDIUM.most_bytes)).status() == 200
        for upload in uploads:
            await upload.hang_up()
        assert await Call(app, "/quick", body).status() == 200

    asyncio.run(run())


def test_abandoned_work_ends_and_nothing_else_waits_for_it():
    started = threading.Semaphore(0)
    ended = threading.Semaphore(0)

    def slow_work():
        started.release()
        try:
            for _ in range(30_000):
                stop_if_abandoned()
                threading.Event().wait(0.01)
        finally:
            ended.release()

    async def run():
        app = app_with(slow_work)
        body = bytes(500_000)
        calls = [Call(app, "/count", body) for _ in range(6)]
        await asyncio.to_thread(started.acquire)
        assert await Call(app, "/quick", body).status() == 200
        assert not ended.acquire(blocking=False)
        for call in reversed(calls):
            await call.hang_up()
            assert call.sent == []

    asyncio.run(run())
    assert ended.acquire(timeout=60)
    assert not started.acquire(timeout=0.1)  # those that waited never began


def test_a_text_never_waits_behind_pictures():
    may_end = threading.Event()

    async def run():
        app = app_with(may_end.wait)
        calls = [Call(app, "/look") for _ in range(limits.SMALL.threads)]
        try:
            assert await asyncio.wait_for(Call(app, "/quick").status(), 60) == 200
        finally:
            may_end.set()
        assert {await call.status() for call in calls} == {200}

    asyncio.run(run())


@pytest.mark.parametrize("kind", ["image", "image_url", "input_image", "text"])
def test_pictures_are_found_in_each_apis_form(kind):
    parts = [{"type": "text", "text": "image"}, {"type": kind}]
    bodies = [
        {"messages": [{"role": "user", "content": parts}]},
        {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": parts}]}]},
        {"input": [{"type": "function_call_output", "output": parts}]},
    ]
    assert set(map(has_pictures, bodies)) == {kind != "text"}


def test_a_client_cannot_forge_a_log_line(caplog):
    async def run(path, given_id):
        call = Call(app_with(), path, headers=[(b"x-request-id", given_id)])
        await call.task
        return dict(call.sent[0]["headers"])[b"x-request-id"].decode()

    with caplog.at_level(logging.INFO, "autodeploy"):
        assert asyncio.run(run("/quick", b"trace-7")) == "trace-7"
        made = asyncio.run(run("/a\n\x1b[2J", b"x status=200"))
    first, second = (message.partition(" seconds=")[0] for message in caplog.messages)
    assert first == "POST /quick 200 request_id=trace-7"
    assert second == f"POST /a%0A%1B%5B2J 404 request_id={made}"
    assert made.isalnum()
