"""/invocations, the one route that Amazon SageMaker passes requests to. The body says which route it is for."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response
from starlette.types import Message

from autodeploy.server import chat, completions, pooling, scoring
from autodeploy.server.exchange import current_exchange
from autodeploy.server.parsing import parse, read_bytes
from autodeploy.server.service import Service, service_of

router = APIRouter()

Route = Callable[[Request], Awaitable[Response]]


@router.post("/invocations")
async def invocations(request: Request) -> Response:
    service = service_of(request)
    body = await read_bytes(request)
    route = await parse(body, lambda given: _route_for(service, given if isinstance(given, dict) else {}))
    current_exchange().release_body()  # The route accounts for it again as it reads.

    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    return await route(Request(request.scope, replay))


def _route_for(service: Service, body: dict[str, object]) -> Route:
    if service.encoder is None:
        return chat.chat if "messages" in body else completions.complete
    if "query" in body:
        return scoring.rerank
    if "input" not in body and "messages" not in body:
        return scoring.score
    if "task" in body:
        return pooling.pooling
    return pooling.embeddings if service.encoder.facts.kind == "embed" else pooling.classify
