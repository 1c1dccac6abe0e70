"""/v1/completions"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from autodeploy.core.abandon import stop_if_abandoned
from autodeploy.core.outputs import CompletionOutput
from autodeploy.core.scores import ScoreRow
from autodeploy.engine.request import Request
from autodeploy.errors import RequestError
from autodeploy.server import limits
from autodeploy.server.answer import Delta, Json
from autodeploy.server.bodies import Generation, LogprobCount
from autodeploy.server.choices import Choices
from autodeploy.server.errors import ApiError
from autodeploy.server.service import Service, WhileConnected, service_of
from autodeploy.text.prompts import numbered
from autodeploy.text.reply.events import Text

router = APIRouter()


class CompletionBody(Generation):
    prompt: Any
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: LogprobCount | None = None
    add_special_tokens: bool = True


@router.post("/v1/completions")
async def complete(http: HttpRequest) -> Response:
    return WhileConnected(CompletionAnswer(service_of(http), await CompletionBody.read(http)))


class CompletionAnswer(Choices):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        many = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        self.body = body
        self._prompts = body.prompt if many else [body.prompt]
        if len(self._prompts) * body.n > limits.SEQUENCES:
            message = f"{len(self._prompts)} prompts with n={body.n} are over {limits.SEQUENCES} sequences. Split them."
            raise ApiError(400, message, "prompt")
        self._echo_only = body.echo and body.max_tokens == 0  # how a client scores a text
        self._offsets = Counter[int]()  # of each choice's next token in its text
        super().__init__(service, body, len(self._prompts))

    def prompts(self) -> list[Request]:
        body = self.body
        intake = self.service.intake
        own: dict[str, Any] = {"max_tokens": 1} if self._echo_only else {}
        own["logprobs"] = self.logprob_count("logprobs", body.logprobs)
        own["prompt_logprobs"] = self.logprob_count("prompt_logprobs", body.prompt_logprobs)
        if body.echo and body.logprobs is not None:
            if body.prompt_logprobs not in (None, body.logprobs):
                message = "prompt_logprobs must equal logprobs when echo is set. Leave it out."
                raise RequestError(message, "prompt_logprobs")
            own["prompt_logprobs"] = own["logprobs"]
        params = body.params(len(self._prompts), **own)
        if params.logprob_token_ids and self._echo_only:
            message = "logprob_token_ids is for generated tokens, so max_tokens must be at least 1."
            raise RequestError(message, "logprob_token_ids")
        requests = []
        for index, prompt in enumerate(self._prompts):
            stop_if_abandoned()
            with numbered(index, len(self._prompts)):
                request = intake.prepare(prompt, params, body.add_special_tokens, body.cache_salt, body.cut())
            if body.echo and intake.tokenizer is not None and (request.output.prompt is None or body.cut()):
                request.output.prompt = intake.decode(request.output.prompt_token_ids)
            requests.append(request)
        return requests

    def render(self, delta: Delta) -> Json:
        if self._echo_only:
            # The engine had to generate one token, which is not shown.
            self.usage.output_tokens = 0
            nothing = CompletionOutput(delta.output.index, finish_reason="length")
            delta = replace(delta, output=nothing, events=[], rows=[])
        return super().render(delta)

    def choice(self, delta: Delta) -> Json:
        prompt = delta.prompt
        echoed = (prompt.prompt or "") if self.body.echo and not delta.start else None
        text = "".join(event.text for event in delta.events if isinstance(event, Text))
        logprobs = None
        if self.body.logprobs is not None:
            tokens = delta.output.token_ids[delta.start :]
            rows: Sequence[ScoreRow | None] = delta.rows
            offset = self._offsets[delta.index]
            if echoed is not None:
                tokens = prompt.prompt_token_ids + tokens
                rows = [None, *delta.prompt_rows, *rows]
                # The tokenizer may have put a token or a space in front, which the echoed text lacks.
                offset = len(echoed) - sum(map(self.formatter.length, prompt.prompt_token_ids))
            logprobs, self._offsets[delta.index] = self.formatter.for_completion(tokens, rows, offset)
        return {"text": (echoed or "") + text, "logprobs": logprobs}
