"""/v1/embeddings and /v1/rerank"""

from fastapi import APIRouter, Request, Response

from autodeploy.server.errors import ApiError
from autodeploy.server.service import service_of

router = APIRouter()


@router.post("/v1/embeddings")
@router.post("/v1/rerank")
async def refuse(request: Request) -> Response:
    name = service_of(request).name
    message = f"{name} generates text, and neither embeds nor ranks. Use /v1/completions or /v1/chat/completions."
    raise ApiError(400, message, "model")
