"""/score and /rerank, each under all of its names: a number for each pair of a query and a document."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, BeforeValidator, Field

from autodeploy.engine.encoding.texts import Options
from autodeploy.server import limits
from autodeploy.server.encoding import EncodingBody, check_count, encode, encoder_of
from autodeploy.server.errors import ApiError
from autodeploy.server.service import Service, service_of

router = APIRouter()


def _plain_texts(given: Any) -> Any:
    """One text is a list of one, and Cohere's and Jina's {"text": ...} is its text."""
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list) or len(items) > limits.SEQUENCES:
        raise ValueError(f"it should be a string, or a list of at most {limits.SEQUENCES}")
    return [item["text"] if isinstance(item, dict) and item.keys() == {"text"} else item for item in items]


TextList = Annotated[list[str], Field(fail_fast=True), BeforeValidator(_plain_texts)]


class PairsBody(EncodingBody):
    max_tokens_per_query: int = Field(default=0, ge=0)  # For both, 0 is no cut.
    max_tokens_per_doc: int = Field(default=0, ge=0)

    def options(self) -> Options:
        return replace(
            super().options(),
            max_tokens_per_query=self.max_tokens_per_query or None,
            max_tokens_per_doc=self.max_tokens_per_doc or None,
        )


class ScoreBody(PairsBody):
    queries: TextList = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: TextList = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))


class RerankBody(PairsBody):
    query: str
    documents: TextList
    top_n: int = Field(default=0, ge=0)  # 0 is all
    return_documents: bool = True


@router.post("/score")
@router.post("/v1/score")
async def score(request: Request) -> Response:
    service = service_of(request)
    encoder_of(service, "embed", "classify")
    body = await ScoreBody.read(request)

    def describe(scores: list[float]) -> dict[str, object]:
        data = [{"index": index, "object": "score", "score": value} for index, value in enumerate(scores)]
        return {"object": "list", "data": data}

    return await _answer(service, body, body.queries, body.documents, "score", describe)


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(request: Request) -> Response:
    service = service_of(request)
    encoder_of(service, "embed", "classify")
    body = await RerankBody.read(request)

    def result(index: int, value: float) -> dict[str, object]:
        document = {"document": {"text": body.documents[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": value, **document}

    def describe(scores: list[float]) -> dict[str, object]:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
        return {"results": (result(index, scores[index]) for index in best)}

    return await _answer(service, body, [body.query], body.documents, "rerank", describe)


async def _answer(
    service: Service,
    body: PairsBody,
    queries: list[str],
    documents: list[str],
    id_prefix: str,
    describe_scores: Callable[[list[float]], dict[str, object]],
) -> Response:
    encoder = encoder_of(service, "embed", "classify")
    wanted = encoder.facts.scoring(body.use_activation is not False)
    check_count("documents", len(documents))
    if len(queries) == 1 and len(queries[0]) * len(documents) > limits.BODY_BYTES:
        raise ApiError(400, f"The query, once for each document, is over {limits.BODY_BYTES} characters.", "query")
    tokenize = partial(encoder.texts.for_scoring, queries, documents, body.options())
    encoded = await encode(service, len(documents), tokenize, wanted, id_prefix)
    return encoded.answer(**describe_scores(encoder.facts.scores(encoded.rows, len(documents))))
