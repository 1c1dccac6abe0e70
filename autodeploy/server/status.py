"""The probes, /metrics, /load, /version and /v1/models"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import Metric
from prometheus_client.exposition import choose_encoder

import autodeploy
from autodeploy.server import limits
from autodeploy.server.errors import ApiError
from autodeploy.server.service import Service, service_of

router = APIRouter()


@router.api_route("/health", methods=["GET", "HEAD"])
@router.api_route("/ping", methods=["GET", "POST"])  # SageMaker's name for /health
@router.api_route("/live", methods=["GET", "HEAD"])
@router.api_route("/ready", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    """They differ only while the model loads, when `Startup` answers."""
    engine = service_of(request).engine
    if engine.error or engine.silent_seconds > limits.STALLED_SECONDS:
        raise ApiError(503, "The engine is not making progress.")
    return Response()


@router.get("/metrics")
def metrics(request: Request) -> Response:  # not async: it waits for the engine's step
    return exposition(service_of(request).metrics.collect())


def exposition(families: Iterable[Metric]) -> Response:
    encode, content_type = choose_encoder("text/plain")
    source: Any = SimpleNamespace(collect=lambda: families)
    return Response(encode(source), media_type=content_type)


@router.get("/load")
async def load(request: Request) -> dict[str, int]:
    return {"server_load": service_of(request).queue.requests}


@router.get("/version")
async def version() -> dict[str, str]:
    return {"version": autodeploy.__version__}


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    service = service_of(request)
    return {"object": "list", "data": [_card(service, name) for name in (*service.names, *service.adapters)]}


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> dict[str, Any]:
    service_of(request).check_model(name)
    return _card(service_of(request), name or service_of(request).name)


def _card(service: Service, name: str) -> dict[str, Any]:
    adapter = service.adapters.get(name)
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "autodeploy",
        # A path on the server is shown only to clients who may name such paths themselves.
        "root": adapter.location if adapter and service.settings.enable_admin_routes else service.name,
        "parent": service.name if adapter else None,
        "max_model_len": service.intake.max_seq_len,
    }
