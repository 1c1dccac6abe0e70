"""/v1/responses"""

import json
import time
import uuid
from contextlib import suppress

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from starlette.types import Send

from autodeploy.engine.request import Request
from autodeploy.errors import ContextLengthError
from autodeploy.server.answer import Answer, Delta, Json, named_event, start_stream
from autodeploy.server.errors import ApiError, as_api_error
from autodeploy.server.exchange import current_exchange
from autodeploy.server.responses.body import CUSTOM_KEY, ResponsesBody, packed
from autodeploy.server.service import Service, WhileConnected, service_of
from autodeploy.text.reply.events import Arguments, CallEnd, CallFailed, CallStart, Event, Reasoning, Text

router = APIRouter()

# For each type of item: the start of its id, and of the names of the events that carry its text.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}


@router.post("/v1/responses")
async def respond(http: HttpRequest) -> Response:
    return WhileConnected(ResponsesAnswer(service_of(http), await ResponsesBody.read(http)))


class ResponsesAnswer(Answer):
    """Events open an item of the output, fill it and close it. A whole answer is what their last one holds."""

    ping = b": ping\n\n"

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        super().__init__(service, body.stream)
        self._body = body
        self._id = f"resp_{current_exchange().id}"
        self._created = int(time.time())
        self._unsent: list[bytes] = []
        self._sequence_number = 0
        self._output: list[Json] = []
        self._item: Json | None = None  # the open one
        self._index = -1
        self._pieces: list[str] = []
        self._is_cut = False

    async def __call__(self, send: Send) -> None:
        try:
            await super().__call__(send)
        except ContextLengthError as error:
            if not self.stream:
                raise
            # Codex compacts its history only when it is told in this way.
            await start_stream(send)
            await send({"type": "http.response.body", "body": self.failure(as_api_error(error))})

    def requests(self) -> list[Request]:
        body = self._body
        max_tokens = body.max_output_tokens or body.max_tokens
        return [body.prepare(self.service.intake, body.chat(), body.schema_of_text(), max_tokens=max_tokens)]

    def whole(self, deltas: list[Delta]) -> Json:
        self.chunks(deltas)
        return self._final()

    def chunks(self, deltas: list[Delta]) -> bytes:
        self._begin()
        for delta in deltas:
            for event in delta.events:
                self._take(event)
            if delta.output.finish_reason:
                self._is_cut = delta.output.finish_reason != "stop"
                if self._item is None and not self._output:
                    self._open_text("message")
                self._close("incomplete" if self._is_cut else "completed")
        return self._flush()

    def last_chunks(self) -> bytes:
        response = self._final()
        self._send(response["status"], response=response)
        return self._flush()

    def failure(self, error: ApiError) -> bytes:
        self._begin()
        cause = {"code": error.code or "server_error", "message": error.message}
        self._send("failed", response=self._response("failed") | {"error": cause})
        return self._flush()

    def _begin(self) -> None:
        if not self._sequence_number:
            for name in ("created", "in_progress"):
                self._send(name, response=self._response("in_progress"))

    def _take(self, event: Event) -> None:
        match event:
            case Reasoning(text) | Text(text):
                kind = "reasoning" if isinstance(event, Reasoning) else "message"
                if self._item is None or self._item["type"] != kind:
                    self._open_text(kind)
                self._add(text)
            case CallStart(call_id, name):
                tool = self._body.client_tools[name]
                fields = {"call_id": call_id, "name": tool.name, "input" if tool.is_custom else "arguments": ""}
                if tool.namespace:
                    fields["namespace"] = tool.namespace
                self._open("custom_tool_call" if tool.is_custom else "function_call", fields)
            case Arguments(text):
                self._add(text)
            case CallEnd():
                self._close("completed")
            case CallFailed():
                self._close("incomplete")
                self._output.pop()

    def _open_text(self, kind: str) -> None:
        self._open(
            kind, {"content": [], "summary": []} if kind == "reasoning" else {"content": [], "role": "assistant"}
        )
        self._send_of_item("content_part.added", content_index=0, part=_part(kind, ""))

    def _open(self, kind: str, fields: Json) -> None:
        self._close("completed")
        self._index += 1
        self._item = {"id": f"{_KINDS[kind][0]}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields}
        self._send("output_item.added", output_index=self._index, item=self._item)

    def _add(self, text: str) -> None:
        assert self._item
        self._pieces.append(text)
        # A custom tool's input comes when its JSON is whole.
        if self._item["type"] != "custom_tool_call":
            self._send_text("delta", delta=text)

    def _close(self, status: str) -> None:
        item = self._item
        if item is None:
            return
        text = "".join(self._pieces)
        match item["type"]:
            case "function_call":
                item["arguments"] = text
                self._send_text("done", arguments=text, name=item["name"])
            case "custom_tool_call":
                item["input"] = _custom_input(text)
                self._send_text("delta", delta=item["input"])
                self._send_text("done", input=item["input"])
            case kind:
                item["content"] = [_part(kind, text)]
                if kind == "reasoning" and "reasoning.encrypted_content" in self._body.include:
                    item["encrypted_content"] = packed(text)
                self._send_text("done", text=text)
                self._send_of_item("content_part.done", content_index=0, part=item["content"][0])
        item["status"] = status
        self._send("output_item.done", output_index=self._index, item=item)
        self._output.append(item)
        self._item = None
        self._pieces = []

    def _send_text(self, stage: str, **fields: object) -> None:
        assert self._item
        kind = self._item["type"]
        if "content" in self._item:
            fields["content_index"] = 0
        if kind == "message":
            fields["logprobs"] = []
        self._send_of_item(f"{_KINDS[kind][1]}.{stage}", **fields)

    def _send_of_item(self, event: str, /, **fields: object) -> None:
        assert self._item
        self._send(event, item_id=self._item["id"], output_index=self._index, **fields)

    def _send(self, event: str, /, **fields: object) -> None:
        if self.stream:
            data = {"type": f"response.{event}", "sequence_number": self._sequence_number, **fields}
            self._unsent.append(named_event(data))
        self._sequence_number += 1

    def _flush(self) -> bytes:
        chunks = b"".join(self._unsent)
        self._unsent = []
        return chunks

    def _final(self) -> Json:
        usage = self.usage
        response = self._response("incomplete" if self._is_cut else "completed")
        response["incomplete_details"] = {"reason": "max_output_tokens"} if self._is_cut else None
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        return response

    def _response(self, status: str) -> Json:
        body = self._body
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": False,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tool_choice": body.tool_choice,
            "tools": body.tools,
            "text": {"format": {"type": "text"}} | body.text,
        }


def _part(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """If the model gave anything but the one string, the tool gets all that it wrote, and can say what is wrong."""
    with suppress(ValueError):
        given = json.loads(arguments)
        if given.keys() == {CUSTOM_KEY} and isinstance(given[CUSTOM_KEY], str):
            return given[CUSTOM_KEY]
    return arguments
