"""/v1/embeddings and /v1/rerank"""

import asyncio
import base64
import uuid
from collections.abc import Callable
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field
from pydantic_core import to_json

from autodeploy.engine import calls
from autodeploy.server import limits
from autodeploy.server.bodies import Body, Strict
from autodeploy.server.errors import ApiError
from autodeploy.server.service import Service, service_of
from autodeploy.text.prompts import as_list

router = APIRouter()


class EmbeddingsBody(Body):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"


class Document(Strict):
    text: str


class RerankBody(Body):
    query: str
    documents: list[str | Document] = Field(min_length=1, max_length=limits.SEQUENCES)
    top_n: int = Field(default=0, ge=0)  # 0 is all
    return_documents: bool = True


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    service = _encoding_service(request)
    if not service.engine.embeds:
        raise ApiError(400, f"{service.name} is a classifier, and has no embeddings. Use /v1/rerank.", "model")
    body = await EmbeddingsBody.read(request)
    if not 1 <= len(prompts := as_list(body.input)) <= limits.SEQUENCES:
        raise ApiError(400, f"input must hold 1 to {limits.SEQUENCES} texts, not {len(prompts)}.", "input")
    results = await _call(service, len(prompts), calls.encode, prompts, None, None)

    def vector(array: Any) -> Any:
        return array.tolist() if body.encoding_format == "float" else base64.b64encode(array.astype("<f4")).decode()

    data = [{"object": "embedding", "index": i, "embedding": vector(each["data"])} for i, each in enumerate(results)]
    return _response(service, sum(len(each["prompt_token_ids"]) for each in results), object="list", data=data)


@router.post("/v1/rerank")
async def rerank(request: Request) -> Response:
    service, body = _encoding_service(request), await RerankBody.read(request)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    if len(body.query) * len(texts) > limits.BODY_BYTES:
        raise ApiError(400, f"The query, once for each document, is over {limits.BODY_BYTES} characters.", "query")
    scores, tokens = await _call(service, len(texts), calls.score, body.query, texts)
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
    results = [{"index": index, "relevance_score": scores[index]} for index in best]
    if body.return_documents:
        results = [{**each, "document": {"text": texts[each["index"]]}} for each in results]
    return _response(service, tokens, id=f"rerank-{uuid.uuid4().hex}", results=results)


def _encoding_service(request: Request) -> Service:
    if (service := service_of(request)).intake.generates:
        message = (
            f"{service.name} generates text, and neither embeds nor ranks. Serve an embedding model or a reranker."
        )
        raise ApiError(400, message, "model")
    return service


async def _call(service: Service, sequences: int, function: Callable[..., Any], *arguments: Any) -> Any:
    with service.queue.taken(sequences):
        return await asyncio.wrap_future(service.engine.call(function, *arguments))


def _response(service: Service, tokens: int, **fields: Any) -> Response:
    service.metrics.prompt_tokens.inc(tokens)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return Response(to_json({**fields, "model": service.name, "usage": usage}), media_type="application/json")
