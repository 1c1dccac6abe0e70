"""The routes, behind the API key."""

from collections.abc import Iterable

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from autodeploy.errors import AutoDeployError
from autodeploy.server import chat, completions, encoding, status, tokens
from autodeploy.server.api_key import guarded
from autodeploy.server.errors import ApiError, as_api_error
from autodeploy.server.service import Service


def create_app(service: Service, api_key: str | None) -> ASGIApp:
    return api([module.router for module in (chat, completions, encoding, status, tokens)], api_key, service)


def api(routers: Iterable[APIRouter], api_key: str | None, service: Service | None = None) -> ASGIApp:
    """Any routes, with errors in OpenAI's shape."""
    app = FastAPI(openapi_url=None)
    app.state.service = service
    for router in routers:
        app.include_router(router)
    for kind in (ApiError, HTTPException, AutoDeployError, Exception):
        app.add_exception_handler(kind, _respond)
    return guarded(app, api_key) if api_key else app


async def _respond(_: Request, error: Exception) -> Response:
    return as_api_error(error).response()
