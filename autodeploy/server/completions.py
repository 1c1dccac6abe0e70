"""/v1/completions"""

from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from autodeploy.core.abandon import stop_if_abandoned
from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.engine.request import Request
from autodeploy.errors import RequestError
from autodeploy.server import limits
from autodeploy.server.answer import Answer, Sent
from autodeploy.server.bodies import Generation, LogprobCount
from autodeploy.server.errors import ApiError
from autodeploy.server.service import Service, WhileConnected, service_of
from autodeploy.text.prompts import numbered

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


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        many = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        self.body, self._prompts = body, body.prompt if many else [body.prompt]
        if len(self._prompts) * body.n > limits.SEQUENCES:
            message = f"{len(self._prompts)} prompts with n={body.n} are over {limits.SEQUENCES} sequences. Split them."
            raise ApiError(400, message, "prompt")
        self._echo_only = body.echo and body.max_tokens == 0  # how a client scores a text
        super().__init__(service, body, len(self._prompts))

    def requests(self) -> list[Request]:
        body, intake, requests = self.body, self.service.intake, []
        own: dict[str, Any] = {"max_tokens": 1} if self._echo_only else {}
        if body.echo and body.logprobs is not None:
            if body.prompt_logprobs not in (None, body.logprobs):
                message = "prompt_logprobs must equal logprobs when echo is set. Leave it out."
                raise RequestError(message, "prompt_logprobs")
            own["prompt_logprobs"] = body.logprobs
        params = body.params(**own)
        for index, prompt in enumerate(self._prompts):
            stop_if_abandoned()
            with numbered(index, len(self._prompts)):
                request = intake.prepare(prompt, params, body.add_special_tokens)
            if body.echo and request.output.prompt is None and intake.tokenizer is not None:
                request.output.prompt = intake.decode(request.output.prompt_token_ids)
            requests.append(request)
        return requests

    def shown(self, output: CompletionOutput) -> CompletionOutput:
        return CompletionOutput(output.index, finish_reason="length") if self._echo_only else output

    def choice(self, whole: RequestOutput, output: CompletionOutput, text: str, sent: Sent) -> dict[str, Any]:
        echo, logprobs = self.body.echo and not sent.tokens, None
        piece, sent.characters = text[sent.characters :], len(text)
        if self.body.logprobs is not None:
            tokens = output.token_ids[sent.tokens :]
            scores: list[Any] = (output.logprobs or [])[sent.tokens :]
            if echo:
                tokens, scores = whole.prompt_token_ids + tokens, (whole.prompt_logprobs or []) + scores
                # The tokenizer may have put a token or a space in front, which the echoed text lacks.
                sent.offset = len(whole.prompt or "") - sum(map(self.speller.length, whole.prompt_token_ids))
            logprobs, sent.offset = self.speller.for_completion(tokens, scores, sent.offset)
        return {"text": (whole.prompt or "") + piece if echo else piece, "logprobs": logprobs}
