"""Run a request, and hand its replies to an API as events. A whole answer is made of the same events as a stream."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.core.scores import ScoreRow
from autodeploy.engine.request import Completion, Request
from autodeploy.errors import AutoDeployError
from autodeploy.server import limits
from autodeploy.server.errors import ApiError, as_api_error
from autodeploy.server.exchange import current_exchange
from autodeploy.server.pictures import picture_bytes
from autodeploy.server.service import Service
from autodeploy.server.threads import in_thread
from autodeploy.text.reply.events import CallEnd, Event, Text, joined, without_failed_calls
from autodeploy.text.reply.reader import ReplyReader

Json = dict[str, Any]
Updates = AsyncGenerator[dict[int, RequestOutput], None]

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
DONE = b"data: [DONE]\n\n"
_PING_SECONDS = 15
_INLINE_WORK = 500  # An update with more tokens or log-probabilities is rendered in a thread.


@dataclass(slots=True)
class Delta:
    """What is new in one reply."""

    index: int  # among all the replies of the answer
    prompt: RequestOutput
    output: CompletionOutput
    start: int  # the first new token
    events: list[Event]
    has_calls: bool  # whole ones, so far
    rows: list[ScoreRow]  # the log-probabilities of the new tokens, if they were asked for
    prompt_rows: list[ScoreRow]  # those of the prompt, from its second token on


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class _Progress:
    """How much of one reply has been read."""

    def __init__(self, completion: Completion) -> None:
        completion.fills_output = False  # Joining all of the text for each token would make a long stream slow.
        self.tokens = 0
        self.has_calls = False
        self.reader = ReplyReader(completion.rules) if completion.rules else None
        self.rows = completion.rows
        self._completion = completion
        self._has_strict_tools = bool(completion.rules and any(tool.strict for tool in completion.rules.tools))

    @property
    def reasoning_tokens(self) -> int:
        # The last piece is not a token's.
        return min(self.reader.reasoning_tokens, self.tokens) if self.reader else 0

    def may_check_a_call(self, tokens: int) -> bool:
        """The end of a strict tool's call compiles its schema, which can be slow. No call has under three tokens."""
        return self._has_strict_tools and self.reader is not None and (self.reader.is_in_call or tokens > 2)

    def read(self, output: CompletionOutput) -> list[Event]:
        completion = self._completion
        # The engine's thread may be ahead of `output`, but not after the end.
        end = None if output.finish_reason else len(output.token_ids)
        pieces = completion.detokenizer.pieces[self.tokens : end] if completion.detokenizer else []
        self.tokens = len(output.token_ids)
        if completion.keeps_stop_token and isinstance(output.stop_reason, str):
            pieces.append(output.stop_reason)
        if self.reader is None:
            return [Text("".join(pieces))]
        for piece in pieces:
            self.reader.feed(piece)
        if output.finish_reason:
            self.reader.finish(is_cut=output.finish_reason != "stop")
        events = self.reader.take_events()
        if self.reader.rules.tools and not self.has_calls:
            self.has_calls = any(isinstance(event, CallEnd) for event in events)
        return joined(events) if len(events) > 1 else events


class Answer(ABC):
    """An API says how to make its requests, and how to render what comes of them."""

    ping = b""  # what keeps a client waiting while there is nothing to send

    def __init__(self, service: Service, stream: bool, sequences: int = 1) -> None:
        self.service = service
        self.model = service.answering_model
        self.stream = stream
        self.usage = Usage()
        self._sequences = sequences
        self._arrived = time.monotonic()
        self._requests: list[Request] = []
        self._progress: list[list[_Progress]] = []
        self._work_for_a_token = 1

    @abstractmethod
    def requests(self) -> list[Request]:
        """Called in a worker thread."""

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json:
        """The answer that is not streamed. Each delta is a whole reply."""

    @abstractmethod
    def chunks(self, deltas: list[Delta]) -> bytes:
        """Server-sent events."""

    @abstractmethod
    def last_chunks(self) -> bytes:
        """After every reply has ended."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The end of a stream that failed after its status was sent."""

    async def __call__(self, send: Send) -> None:
        with self.service.queue.taken(self._sequences):
            requests = await in_thread(self._prepare)
            if held := picture_bytes(requests):
                current_exchange().until_sent.enter_context(self.service.pictures.taken(held))
            await self.service.engine.check_grammar(requests[0])  # They all have the same.
            async with aclosing(self.service.run(requests, self._arrived)) as updates:
                last = await (self._send_stream if self.stream else self._send_whole)(updates, send)
            await send({"type": "http.response.body", "body": last})

    def _prepare(self) -> list[Request]:
        requests = self.requests()
        _limit_logprobs(requests)
        self.usage.prompt_tokens = sum(len(request.output.prompt_token_ids) for request in requests)
        self._requests = requests
        self._progress = [list(map(_Progress, request.completions)) for request in requests]
        params = requests[0].completions[0].sequence.params
        self._work_for_a_token += (params.logprobs or 0) + len(params.logprob_token_ids)
        return requests

    async def _send_whole(self, updates: Updates, send: Send) -> bytes:
        latest: dict[int, RequestOutput] = {}
        async for outputs in updates:
            latest |= outputs

        def render() -> bytes:
            deltas = self._deltas(dict(sorted(latest.items())))
            for delta in deltas:
                delta.events = joined(without_failed_calls(delta.events))
            return to_json(self.whole(deltas))

        body = await in_thread(render) if self._is_much(latest) else render()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return body

    async def _send_stream(self, updates: Updates, send: Send) -> bytes:
        def render(outputs: dict[int, RequestOutput]) -> bytes:
            return self.chunks(self._deltas(outputs))

        await start_stream(send)
        pings = asyncio.ensure_future(self._keep_alive(send)) if self.ping else None
        try:
            async for outputs in updates:
                body = await in_thread(render, outputs) if self._is_much(outputs) else render(outputs)
                if body:
                    # While a slow client keeps this waiting, the engine runs on, and the next update is a larger one.
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            return self.last_chunks()
        except AutoDeployError as error:
            return self.failure(as_api_error(error))
        finally:
            if pings:
                pings.cancel()

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(_PING_SECONDS)
            await send({"type": "http.response.body", "body": self.ping, "more_body": True})

    def _is_much(self, outputs: dict[int, RequestOutput]) -> bool:
        work = 0
        for number, prompt in outputs.items():
            for output, progress in zip(prompt.outputs, self._progress[number], strict=True):
                tokens = len(output.token_ids) - progress.tokens
                work += tokens * self._work_for_a_token
                if (prompt.prompt_logprobs and not progress.tokens) or progress.may_check_a_call(tokens):
                    return True
        return work > _INLINE_WORK

    def _deltas(self, outputs: dict[int, RequestOutput]) -> list[Delta]:
        deltas = []
        usage = self.usage
        for number, prompt in outputs.items():
            # The first sequence brings the prompt's log-probabilities, which the others must wait for.
            if prompt.prompt_logprobs and not prompt.outputs[0].token_ids:
                continue
            prompt_rows = self._requests[number].prompt_rows
            for output, progress in zip(prompt.outputs, self._progress[number], strict=True):
                start = progress.tokens
                if len(output.token_ids) == start:
                    continue
                if not start and not output.index:
                    usage.cached_tokens += prompt.num_cached_tokens
                usage.output_tokens += len(output.token_ids) - start
                usage.reasoning_tokens -= progress.reasoning_tokens
                events = progress.read(output)
                usage.reasoning_tokens += progress.reasoning_tokens
                index = number * len(prompt.outputs) + output.index
                rows = progress.rows[start : progress.tokens]
                deltas.append(Delta(index, prompt, output, start, events, progress.has_calls, rows, prompt_rows))
        return deltas


async def start_stream(send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})


def data_line(data: Json) -> bytes:
    # As ASCII, because some clients also split lines at U+2028 and U+0085.
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True)


def named_event(data: Json) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), data_line(data))


def stream_error(error: ApiError, path: str) -> bytes:
    """The end of any route's stream, for one who does not know how far that had come."""
    if path == "/v1/messages":
        return named_event(error.anthropic_body)
    if path == "/v1/responses":
        return named_event({**error.body["error"], **error.body, "type": "error"})
    return data_line(error.body) + DONE


def _limit_logprobs(requests: list[Request]) -> None:
    """Refuse a request that could return too many. One that sets no max_tokens ends before it has too many."""
    sequences = [completion.sequence for request in requests for completion in request.completions]
    params = sequences[0].params
    for_a_token = 0 if params.logprobs is None else params.logprobs + len(params.logprob_token_ids) + 1
    count = 0
    if sequences[0].prompt_top is not None:
        count = (sequences[0].prompt_top + 1) * sum(sequence.prompt_len for sequence in sequences)
    if for_a_token and params.max_tokens is None:
        room = max((limits.LOGPROBS_IN_ALL - count) // (for_a_token * len(sequences)), params.min_tokens or 1)
        for sequence in sequences:
            sequence.max_len = min(sequence.max_len, sequence.prompt_len + room)
    count += for_a_token * sum(sequence.max_len - sequence.prompt_len for sequence in sequences)
    if count > limits.LOGPROBS_IN_ALL:
        message = f"This asks for up to {count} log-probabilities, and the limit is {limits.LOGPROBS_IN_ALL}."
        raise ApiError(400, f"{message} Lower max_tokens or logprobs, or split the request.", "logprobs")
