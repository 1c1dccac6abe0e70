"""The routes that change the model. They exist only with server.enable_admin_routes."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request

from autodeploy.engine import calls
from autodeploy.errors import CheckpointError, UnsupportedModelError
from autodeploy.server.bodies import Body
from autodeploy.server.errors import ApiError
from autodeploy.server.service import service_of

log = logging.getLogger("autodeploy")

router = APIRouter()


class WeightsBody(Body):
    model_path: str  # This is a folder on the server's machine, or a hub id.


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(request: Request) -> dict[str, bool]:
    body = await WeightsBody.read(request)
    try:
        await _call(request, calls.update_weights, body.model_path)
    except (CheckpointError, UnsupportedModelError) as error:
        raise ApiError(400, str(error), "model_path") from None
    log.info("The weights are now those of %s.", body.model_path)
    return {"success": True}


@router.post("/sleep")
async def sleep(request: Request) -> dict[str, bool]:
    level = _query(request, "level")[-1:] or ["1"]
    await _call(request, calls.sleep, {"1": 1, "2": 2}.get(level[0], level[0]))
    return {"success": True}


@router.post("/wake_up")
async def wake_up(request: Request) -> dict[str, bool]:
    await _call(request, calls.wake_up, _query(request, "tags"))
    return {"success": True}


@router.get("/is_sleeping")
async def is_sleeping(request: Request) -> dict[str, bool]:
    return {"is_sleeping": await _call(request, calls.is_sleeping)}


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> dict[str, bool]:
    await _call(request, calls.reset_prefix_cache)
    return {"success": True}


def _query(request: Request, name: str) -> list[str]:
    """The values of a route's only parameter."""
    for other in request.query_params.keys() - {name}:
        raise ApiError(400, f"{other} is not supported. Leave it out.", other, "unsupported_parameter")
    return request.query_params.getlist(name)


async def _call(request: Request, function: Callable[..., Any], *arguments: Any) -> Any:
    return await asyncio.wrap_future(service_of(request).engine.call(function, *arguments))
