"""Receive a body and parse its JSON, at a bounded cost."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from autodeploy.core.abandon import stop_if_abandoned
from autodeploy.server import limits
from autodeploy.server.errors import ApiError
from autodeploy.server.exchange import current_exchange
from autodeploy.server.json_process import from_json_elsewhere
from autodeploy.server.threads import in_thread

T = TypeVar("T")

_INLINE_BYTES = 16 << 10  # so little is parsed in less time than a thread takes to wake
_SCANNED_BYTES = 16 << 10  # at a time, since a call into C keeps the GIL until it returns
_VALUE_BYTES = 48  # about what a number or a short string takes as a Python object in a list
_KEY_WORK = 4  # A key or a container takes as long to build as this many numbers.
_THREAD_WORK = 150_000  # A thread builds up to this many numbers, which holds the GIL for about 5 ms.


async def read_bytes(request: Request) -> bytearray:
    exchange = current_exchange()
    announced = int(request.headers.get("content-length", 0))
    body = bytearray()
    _check_size(announced)
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk))
                exchange.size = limits.size_class(max(announced, len(body) + len(chunk)))
                exchange.hold(len(chunk))
                body += chunk
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The body did not arrive whole within {limits.BODY_SECONDS} seconds.") from None
    return body


async def parse(body: bytes | bytearray, interpret: Callable[[Any], T]) -> T:
    """`interpret` gets the body's JSON value. For a large body both steps run in a thread."""
    if len(body) <= _INLINE_BYTES:
        return interpret(_from_json(body))
    shape = await in_thread(measure, body)
    current_exchange().hold(_VALUE_BYTES * shape.values)
    work = shape.values + _KEY_WORK * (shape.keys + shape.containers)
    parser = from_json if work <= _THREAD_WORK else from_json_elsewhere
    return await in_thread(lambda: interpret(_from_json(body, parser)))


@dataclass
class Shape:
    keys: int = 0
    containers: int = 0
    values: int = 0


def measure(body: bytes | bytearray) -> Shape:
    """Count the punctuation outside strings, and refuse too much of it before any object is built.

    The parser cannot be interrupted, and two bytes of JSON can become a list of 56.
    """
    shape = Shape()
    in_string = False
    open_escape = b""
    for start in range(0, len(body), _SCANNED_BYTES):
        stop_if_abandoned()
        piece = open_escape + body[start : start + _SCANNED_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        outside = b"".join(parts[in_string::2])
        quotes = len(parts) - 1
        in_string ^= quotes % 2 == 1
        shape.keys += outside.count(b":")
        shape.containers += outside.count(b"{") + outside.count(b"[")
        shape.values += outside.count(b",")
        _check_count(shape.keys, limits.KEYS, "keys")
        _check_count(shape.containers, limits.CONTAINERS, "objects and arrays")
        _check_count(shape.values, limits.VALUES, "values")
    return shape


def _from_json(body: bytes | bytearray, parser: Callable[[bytes | bytearray], Any] = from_json) -> Any:
    try:
        return parser(body)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None


def _check_size(count: int) -> None:
    if count > limits.BODY_BYTES:
        raise ApiError(413, f"The body is over the limit of {limits.BODY_BYTES} bytes. Send less at once.")


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ApiError(400, f"The body's JSON has more than {limit} {what}. Send less at once.")
