"""/v1/messages and /v1/messages/count_tokens"""

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse
from pydantic_core import from_json

from autodeploy.engine.request import Request
from autodeploy.errors import ContextLengthError
from autodeploy.server.answer import Answer, Delta, Json, named_event
from autodeploy.server.errors import ApiError
from autodeploy.server.exchange import current_exchange
from autodeploy.server.messages.body import MessagesBody
from autodeploy.server.service import Service, WhileConnected, service_of
from autodeploy.server.threads import in_counting_thread
from autodeploy.server.tokens import chat_tokens
from autodeploy.text.reply.events import Arguments, CallEnd, CallFailed, CallStart, Event, Reasoning, Text

router = APIRouter()


@router.post("/v1/messages")
async def create(http: HttpRequest) -> Response:
    return WhileConnected(MessagesAnswer(service_of(http), await MessagesBody.read(http)))


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: HttpRequest) -> JSONResponse:
    body = await MessagesBody.read(http)
    service = service_of(http)
    with service.queue.taken(1):
        tokens = await in_counting_thread(lambda: chat_tokens(service.intake, body.chat()))
    return JSONResponse({"input_tokens": len(tokens)})


class MessagesAnswer(Answer):
    ping = named_event({"type": "ping"})

    def __init__(self, service: Service, body: MessagesBody) -> None:
        super().__init__(service, body.stream)
        self._body = body
        self._id = f"msg_{current_exchange().id}"
        self._open_type: str | None = None  # of the block that is being streamed
        self._index = -1

    def requests(self) -> list[Request]:
        body = self._body
        own = {"stop": body.stop_sequences} if body.stop_sequences else {}
        try:
            return [body.prepare(self.service.intake, body.chat(), body.schema_of_output(), **own)]
        except ContextLengthError as error:
            # Claude Code compacts its history when it sees these words. The count includes one token of the reply.
            tokens = max(error.tokens - 1, error.limit + 1)
            raise ApiError(
                400, f"prompt is too long: {tokens} tokens > {error.limit} maximum", code=error.code
            ) from None

    def whole(self, deltas: list[Delta]) -> Json:
        [delta] = deltas
        content: list[Json] = []
        for event in delta.events:
            if isinstance(event, Arguments):
                # They are incomplete if the limit cut the call off, which stop_reason then says.
                content[-1]["input"] = from_json(event.text, allow_partial=True)
            elif isinstance(event, Reasoning | Text | CallStart):
                content.append(_block(event))
        return self._message() | {"content": content, **_ending(delta)}

    def chunks(self, deltas: list[Delta]) -> bytes:
        events: list[Json] = []
        for delta in deltas:
            if not delta.start:
                nothing_yet = {"output_tokens": 0, "output_tokens_details": {"thinking_tokens": 0}}
                message = self._message() | {"usage": self._usage() | nothing_yet}
                events.append({"type": "message_start", "message": message})
            for event in delta.events:
                events += self._events(event)
            if delta.output.finish_reason:
                events += self._close()
                events.append({"type": "message_delta", "delta": _ending(delta), "usage": self._usage()})
        return b"".join(map(named_event, events))

    def last_chunks(self) -> bytes:
        return named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> bytes:
        return named_event(error.anthropic_body)

    def _events(self, event: Event) -> list[Json]:
        match event:
            case Reasoning(text):
                return self._open(Reasoning("")) + self._add("thinking_delta", thinking=text)
            case Text(text):
                return self._open(Text("")) + self._add("text_delta", text=text)
            case CallStart():
                return self._open(event)
            case Arguments(text):
                return self._add("input_json_delta", partial_json=text)
            case CallEnd() | CallFailed():
                return self._close()

    def _open(self, event: Reasoning | Text | CallStart) -> list[Json]:
        block = _block(event)
        if block["type"] == self._open_type:
            return []
        closing = self._close()
        self._open_type = block["type"]
        self._index += 1
        return [*closing, {"type": "content_block_start", "index": self._index, "content_block": block}]

    def _add(self, kind: str, **fields: str) -> list[Json]:
        return [{"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}]

    def _close(self) -> list[Json]:
        if self._open_type is None:
            return []
        self._open_type = None
        return [{"type": "content_block_stop", "index": self._index}]

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _block(event: Reasoning | Text | CallStart) -> Json:
    if isinstance(event, Reasoning):
        return {"type": "thinking", "thinking": event.text, "signature": ""}
    if isinstance(event, Text):
        return {"type": "text", "text": event.text}
    return {"type": "tool_use", "id": event.id.replace("call_", "toolu_"), "name": event.name, "input": {}}


def _ending(delta: Delta) -> Json:
    output = delta.output
    stop = output.stop_reason if isinstance(output.stop_reason, str) else None
    if output.finish_reason != "stop":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if delta.has_calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {"stop_reason": "stop_sequence" if stop else "end_turn", "stop_sequence": stop}
