"""/v1/embeddings, /classify and /pooling: a result for each text."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from autodeploy.core.encoder_input import Tokens
from autodeploy.engine.encoding.facts import Row, Wanted
from autodeploy.engine.encoding.texts import Texts
from autodeploy.server.bodies import Json
from autodeploy.server.encoding import Encoded, EncodingBody, check_count, encode, encoder_of
from autodeploy.server.errors import ApiError
from autodeploy.server.large_json import Parts
from autodeploy.server.service import Service, service_of
from autodeploy.server.threads import in_thread
from autodeploy.server.tokens import chat_tokens
from autodeploy.server.vectors import VectorFormat
from autodeploy.text.chat import Chat
from autodeploy.text.prompts import as_list

router = APIRouter()

_TASKS = {"embed": ("embed", "token_embed"), "classify": ("classify",)}  # The first of each is its default.
_FOREIGN_IDS = (
    "The input's token ids lack the special tokens that this model puts around every text, so they are probably "
    "another tokenizer's. Send text: in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
    "If the ids are this model's, send add_special_tokens: false."
)


class TextsBody(EncodingBody):
    input: Any = None
    # A conversation may stand in for the input, and goes through the chat template.
    messages: list[Any] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field(default={})

    def chat(self) -> Chat:
        return Chat(
            self.messages or [],
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=bool(self.add_special_tokens),
        )


class VectorsBody(TextsBody, VectorFormat):
    dimensions: int | None = None


class PoolingBody(VectorsBody):
    task: str | None = None


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    service = service_of(request)
    encoder_of(service, "embed")
    body = await VectorsBody.read(request)
    wanted = Wanted(normalize=body.use_activation, dimensions=body.dimensions)
    return await _vectors(body, await _encode(service, body, wanted, "embd"), kind="embedding", key="embedding")


@router.post("/classify")
async def classify(request: Request) -> Response:
    service = service_of(request)
    labels = encoder_of(service, "classify").facts.labels
    body = await TextsBody.read(request)

    def item(row: Row) -> dict[str, object]:
        return {"label": labels[row.argmax()], "probs": row.tolist(), "num_classes": len(row)}

    return _listing(await _encode(service, body, _classifying(body), "classify"), item)


@router.post("/pooling")
async def pooling(request: Request) -> Response:
    service = service_of(request)
    tasks = _TASKS[encoder_of(service, *_TASKS).facts.kind]
    body = await PoolingBody.read(request)
    task = body.task or tasks[0]
    if task not in tasks:
        raise ApiError(400, f"Unsupported task: {task[:64]!r}. This model takes {' or '.join(tasks)}.", "task")
    if body.dimensions is not None and task != "embed":
        raise ApiError(400, "dimensions is only for the task embed. Leave it out.", "dimensions")
    wanted = {
        "embed": Wanted(normalize=body.use_activation, dimensions=body.dimensions),
        "token_embed": Wanted("none", normalize=body.use_activation is not False),
        "classify": _classifying(body),
    }[task]
    return await _vectors(body, await _encode(service, body, wanted, "pooling"), kind="pooling", key="data")


def _classifying(body: TextsBody) -> Wanted:
    return Wanted(activation=None if body.use_activation is False else "probabilities")


def _is_foreign(prompt: object, texts: Texts) -> bool:
    """What starts with no tokenizer's id is left to the check of the ids, which names it."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], int) and prompt[0] >= 0):
        return False
    return not texts.is_framed(prompt)


async def _vectors(form: VectorFormat, encoded: Encoded, kind: str, key: str) -> Response:
    if form.is_raw:
        return await in_thread(form.raw_answer, encoded.rows, encoded.envelope)
    return _listing(encoded, lambda row: {"object": kind, key: form.in_json(row)})


def _listing(encoded: Encoded, item: Callable[[Row], dict[str, object]]) -> Response:
    data = (Parts({"index": index, **item(row)}) for index, row in enumerate(encoded.rows))
    return encoded.answer(object="list", data=data)


async def _encode(service: Service, body: TextsBody, wanted: Wanted, id_prefix: str) -> Encoded:
    texts = encoder_of(service, *_TASKS).texts
    if (body.input is None) == (body.messages is None):
        raise ApiError(400, "Give either input or messages.", "input")
    prompts = as_list(body.input) if body.messages is None else [body.messages]
    check_count("input", len(prompts))

    def tokenize() -> list[Tokens]:
        if body.messages is not None:
            return texts.for_encoding([chat_tokens(service.intake, body.chat())], body.options())
        if body.add_special_tokens is not False and any(_is_foreign(prompt, texts) for prompt in prompts):
            raise ApiError(400, _FOREIGN_IDS, "input")
        return texts.for_encoding(prompts, body.options())

    return await encode(service, len(prompts), tokenize, wanted, id_prefix)
