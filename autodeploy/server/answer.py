"""Answer a chat or a completion, streamed or whole. A whole answer is a stream's one chunk, so the two agree."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.engine.request import Request
from autodeploy.errors import AutoDeployError
from autodeploy.server import limits
from autodeploy.server.bodies import Generation
from autodeploy.server.errors import ApiError, as_api_error
from autodeploy.server.exchange import current_exchange
from autodeploy.server.logprobs import Speller
from autodeploy.server.service import Service
from autodeploy.server.threads import in_thread

Updates = AsyncGenerator[dict[int, RequestOutput], None]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_DONE = b"data: [DONE]\n\n"


@dataclass(slots=True)
class Sent:
    """How much of one choice the client has."""

    tokens: int = 0
    characters: int = 0
    offset: int = 0  # of the next token, for text_offset


class Answer(ABC):
    """An endpoint says how to make its requests, and what a choice looks like."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    has_one_prompt = False  # vLLM then puts the prompt's fields beside the choices

    def __init__(self, service: Service, body: Generation, prompts: int = 1) -> None:
        self.service, self.speller = service, Speller(service.intake, body.return_tokens_as_token_ids)
        self._body, self._arrived = body, time.monotonic()
        self._with_ids = body.return_token_ids or service.intake.tokenizer is None
        self._sent = [Sent() for _ in range(prompts * body.n)]
        self._cached = [0] * prompts
        self._prompt_tokens = self._output_tokens = 0
        self._envelope = {
            "id": f"{self.id_prefix}-{current_exchange().id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.name,
        }

    @abstractmethod
    def requests(self) -> list[Request]:
        """Called in a worker thread."""

    @abstractmethod
    def choice(self, whole: RequestOutput, output: CompletionOutput, text: str, sent: Sent) -> dict[str, Any]:
        """The endpoint's own fields for what is new. It moves `sent.characters` past the `text` that it uses."""

    def shown(self, output: CompletionOutput) -> CompletionOutput:
        return output

    async def __call__(self, send: Send) -> None:
        with self.service.queue.taken(len(self._sent)):
            requests = await in_thread(self.requests)
            if (count := sum(map(_most_logprobs, requests))) > limits.LOGPROBS_IN_ALL:
                message = f"This asks for up to {count} log-probabilities, and the limit is {limits.LOGPROBS_IN_ALL}."
                raise ApiError(400, f"{message} Lower max_tokens or logprobs, or split the request.", "logprobs")
            self._prompt_tokens = sum(len(request.output.prompt_token_ids) for request in requests)
            for request in requests:
                for completion in request.completions:
                    completion.keeps_stop_token = self._body.include_stop_str_in_output
            async with aclosing(self.service.run(requests, self._arrived)) as updates:
                last = await (self._stream if self._body.stream else self._whole)(updates, send)
            await send({"type": "http.response.body", "body": last})

    async def _whole(self, updates: Updates, send: Send) -> bytes:
        latest: dict[int, RequestOutput] = {}
        async for outputs in updates:
            latest |= outputs

        def render() -> bytes:  # in a thread, since many log-probabilities take long
            choices = self._choices(dict(sorted(latest.items())))
            return to_json(self._enclose(choices) | {"usage": self._usage()})

        body = await in_thread(render)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return body

    async def _stream(self, updates: Updates, send: Send) -> bytes:
        options, last = self._body.stream_options, b""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for outputs in updates:
                chunks = [self._enclose([choice]) for choice in self._choices(outputs)]
                if options.include_usage or options.continuous_usage_stats:
                    for chunk in chunks:
                        chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                # While a slow client keeps this waiting, the engine runs on, and the next update is a larger one.
                await send({"type": "http.response.body", "body": b"".join(map(_event, chunks)), "more_body": True})
            if options.include_usage:
                last = _event(self._enclose([]) | {"usage": self._usage()})
        except AutoDeployError as error:
            return stream_error(as_api_error(error))
        return last + _DONE

    def _enclose(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        answer = {**self._envelope, "choices": choices}
        if self.has_one_prompt and choices:
            answer |= {key: choices[0][key] for key in ("prompt_token_ids", "prompt_logprobs") if key in choices[0]}
        return answer

    def _choices(self, outputs: dict[int, RequestOutput]) -> list[dict[str, Any]]:
        choices = []
        for prompt, whole in outputs.items():
            self._cached[prompt] = whole.num_cached_tokens
            # The first sequence brings the prompt's log-probabilities, which the others must wait for.
            if whole.prompt_logprobs and not whole.outputs[0].token_ids:
                continue
            for output in whole.outputs:
                index = prompt * self._body.n + output.index
                if len(output.token_ids) > self._sent[index].tokens:
                    choices.append(self._choice(index, whole, self.shown(output)))
        return choices

    def _choice(self, index: int, whole: RequestOutput, output: CompletionOutput) -> dict[str, Any]:
        sent, text = self._sent[index], output.text
        if self._body.include_stop_str_in_output and isinstance(output.stop_reason, str):
            text += output.stop_reason
        choice: dict[str, Any] = {"index": index, "finish_reason": output.finish_reason}
        choice |= self.choice(whole, output, text, sent)
        if output.finish_reason:
            choice["stop_reason"] = output.stop_reason
        if self._with_ids:
            choice["token_ids"] = output.token_ids[sent.tokens :]
        if not sent.tokens and self._body.return_token_ids:
            choice["prompt_token_ids"] = whole.prompt_token_ids
        if not sent.tokens and self._body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self.speller.for_prompt(whole.prompt_logprobs or [])
        self._output_tokens += len(output.token_ids) - sent.tokens
        sent.tokens = len(output.token_ids) or 1  # `shown` may have hidden the only one
        return choice

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached)},
        }


def stream_error(error: ApiError) -> bytes:
    """The end of a stream that failed after its status was sent."""
    return _event(error.body) + _DONE


def _most_logprobs(request: Request) -> int:
    sequence = request.completions[0].sequence
    asked = (
        (sequence.prompt_len, sequence.prompt_top),
        (sequence.max_len - sequence.prompt_len, sequence.params.logprobs),
    )
    return len(request.completions) * sum(tokens * (top + 1) for tokens, top in asked if top is not None)


def _event(data: dict[str, Any]) -> bytes:
    # As ASCII, because some clients also split lines at U+2028 and U+0085.
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True)
