"""/tokenize, /detokenize and /tokenizer_info"""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import Field

from autodeploy.engine.adapters.catalog import for_adapter
from autodeploy.engine.intake import Intake
from autodeploy.server import limits
from autodeploy.server.bodies import Body
from autodeploy.server.chat import Conversation
from autodeploy.server.errors import ApiError
from autodeploy.server.exchange import current_exchange
from autodeploy.server.service import service_of
from autodeploy.server.threads import in_counting_thread
from autodeploy.text.chat import Chat
from autodeploy.text.prompts import need_tokenizer, utf8_length

router = APIRouter()


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: list[Any] = Field(default=[])
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)


def chat_tokens(intake: Intake, chat: Chat) -> list[int]:
    """Those that the chat would run, even if they are past the context."""
    prompt = intake.chats.prompt(for_adapter(chat, current_exchange().adapter), partial(_check_size, intake))
    _check_size(intake, prompt.text)
    return intake.chat_tokens(prompt)[0]


def _check_size(intake: Intake, text: str) -> None:
    if utf8_length(text) > limits.TOKENIZE_BYTES:
        intake.check_length(text)


@router.post("/tokenize")
async def tokenize(request: Request) -> JSONResponse:
    body = await TokenizeBody.read(request)
    service = service_of(request)
    intake = service.intake
    tokenizer = need_tokenizer(service.intake.tokenizer, "Tokenizing")
    if (body.prompt is None) != bool(body.messages):
        raise ApiError(400, "Give either prompt or messages.", "prompt")

    def answer() -> JSONResponse:
        if body.prompt is None:
            tokens = chat_tokens(intake, body.chat())
        else:
            _check_size(intake, body.prompt)
            tokens = intake.encode(body.prompt, body.add_special_tokens is not False)
        names = tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return JSONResponse(
            {"count": len(tokens), "max_model_len": intake.max_seq_len, "tokens": tokens, "token_strs": names}
        )

    with service.queue.taken(1):
        return await in_counting_thread(answer)


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> JSONResponse:
    service = service_of(request)
    if not service.settings.enable_tokenizer_info_endpoint:
        raise ApiError(404, "This server does not show its tokenizer. Start it with --enable-tokenizer-info-endpoint.")
    tokenizer = need_tokenizer(service.intake.tokenizer, "/tokenizer_info")
    return JSONResponse(
        {
            "tokenizer_class": type(tokenizer).__name__,
            "model_max_length": tokenizer.model_max_length,
            "chat_template": tokenizer.chat_template,
            **tokenizer.special_tokens_map,
        }
    )


@router.post("/detokenize")
async def detokenize(request: Request) -> JSONResponse:
    body = await DetokenizeBody.read(request)
    service = service_of(request)
    most = max(limits.DETOKENIZE_TOKENS, service.intake.max_seq_len)
    if len(body.tokens) > most:
        raise ApiError(400, f"tokens holds {len(body.tokens)} ids, and the limit is {most}. Split them.", "tokens")
    with service.queue.taken(1):
        return JSONResponse({"prompt": await in_counting_thread(service.intake.decode, body.tokens)})
