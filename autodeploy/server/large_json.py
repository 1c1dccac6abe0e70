"""Send JSON of any size without holding all of its text, or the GIL, at once."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from autodeploy.server.threads import in_thread

_PIECE_BYTES = 256 << 10


@dataclass
class Parts:
    """An object that is written a value at a time, because one of them is large."""

    fields: dict[str, object]


class LargeJson(Response):
    """In the value, an iterator is an array whose items are made, written and dropped one by one."""

    def __init__(self, value: object) -> None:
        super().__init__()
        self._texts = _texts(value)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        piece, more = await in_thread(self._next_piece)
        headers = [(b"content-type", b"application/json")]
        if not more:
            headers.append((b"content-length", b"%d" % len(piece)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while more:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            piece, more = await in_thread(self._next_piece)
        await send({"type": "http.response.body", "body": piece})

    def _next_piece(self) -> tuple[bytes, bool]:
        piece = bytearray()
        for text in self._texts:
            piece += text
            if len(piece) >= _PIECE_BYTES:
                return bytes(piece), True
        return bytes(piece), False


def _texts(value: object) -> Iterator[bytes]:
    if isinstance(value, Parts):
        yield b"{"
        for index, (key, item) in enumerate(value.fields.items()):
            yield b"%b%b:" % (b"," if index else b"", to_json(key))
            yield from _texts(item)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from _texts(item)
        yield b"]"
    else:
        yield to_json(value)
