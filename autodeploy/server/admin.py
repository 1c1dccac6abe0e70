"""The routes that change the model. They exist only with server.enable_admin_routes."""

import asyncio
import logging
import os
from collections.abc import Callable
from reprlib import repr as brief
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field

from autodeploy.configs.paths import is_path
from autodeploy.engine import calls
from autodeploy.errors import CheckpointError, UnsupportedModelError
from autodeploy.server.bodies import Body
from autodeploy.server.errors import ApiError
from autodeploy.server.service import service_of

log = logging.getLogger("autodeploy")

router = APIRouter()


class WeightsBody(Body):
    model_path: str  # This is a folder on the server's machine, or a hub id.


class AdapterName(Body):
    lora_name: str = Field(min_length=1)
    lora_int_id: int | None = None  # vLLM's clients send it.


class NewAdapter(AdapterName):
    lora_path: str = Field(min_length=1)  # This is a folder on the server's machine, or a hub id.
    load_inplace: bool = False


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(request: Request) -> dict[str, bool]:
    """Requests that are running keep the adapter that they started with."""
    body = await NewAdapter.read(request)
    service = service_of(request)
    name = body.lora_name

    def check_name() -> None:
        if name in service.names:
            raise ApiError(400, f"{name} is the base model's name. Choose another.", "lora_name")
        if name in service.adapters and not body.load_inplace:
            message = f"The adapter {name} has already been loaded. Set load_inplace to replace it."
            raise ApiError(400, message, "lora_name")

    check_name()
    try:
        adapter = await asyncio.to_thread(service.engine.adapters.read, name, body.lora_path)
    except (CheckpointError, UnsupportedModelError) as error:
        is_missing = is_path(body.lora_path) and not os.path.exists(os.path.expanduser(body.lora_path))
        raise ApiError(404 if is_missing else 400, str(error), "lora_path") from None
    check_name()  # Another call may have taken it meanwhile.
    service.adapters[name] = adapter
    log.info("The adapter %a is now that of %a.", name, body.lora_path)
    return {"success": True}


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(request: Request) -> dict[str, bool]:
    body = await AdapterName.read(request)
    if service_of(request).adapters.pop(body.lora_name, None) is None:
        raise ApiError(404, f"There is no adapter {brief(body.lora_name)}.", "lora_name", "model_not_found")
    log.info("The adapter %a is unloaded.", body.lora_name)
    return {"success": True}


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
