"""/tokenize and /detokenize"""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import Field

from autodeploy.server import limits
from autodeploy.server.bodies import Body
from autodeploy.server.chat import Conversation
from autodeploy.server.errors import ApiError
from autodeploy.server.service import service_of
from autodeploy.server.threads import in_counting_thread
from autodeploy.text.chat import render_chat
from autodeploy.text.prompts import need_tokenizer

router = APIRouter()


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: list[Any] = Field(default=[])
    add_special_tokens: bool | None = None  # unset: for a prompt, but not for a chat, whose template has its own
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)


@router.post("/tokenize")
async def tokenize(request: Request) -> JSONResponse:
    body, service = await TokenizeBody.read(request), service_of(request)
    intake, tokenizer = service.intake, need_tokenizer(service.intake.tokenizer, "Tokenizing")
    if (body.prompt is None) != bool(body.messages):
        raise ApiError(400, "Give either prompt or messages.", "prompt")

    def answer() -> JSONResponse:
        text, special = body.prompt, body.add_special_tokens
        if text is None:
            text = render_chat(tokenizer, body.messages, body.tools, **body.template_options())
        if len(text.encode()) > limits.TOKENIZE_BYTES:
            intake.check_length(text)
        tokens = intake.encode(text, not body.messages if special is None else special)
        names = tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return JSONResponse(
            {"count": len(tokens), "max_model_len": intake.max_seq_len, "tokens": tokens, "token_strs": names}
        )

    with service.queue.taken(1):
        return await in_counting_thread(answer)


@router.post("/detokenize")
async def detokenize(request: Request) -> JSONResponse:
    body, service = await DetokenizeBody.read(request), service_of(request)
    most = max(limits.DETOKENIZE_TOKENS, service.intake.max_seq_len)
    if len(body.tokens) > most:
        raise ApiError(400, f"tokens holds {len(body.tokens)} ids, and the limit is {most}. Split them.", "tokens")
    with service.queue.taken(1):
        return JSONResponse({"prompt": await in_counting_thread(service.intake.decode, body.tokens)})
