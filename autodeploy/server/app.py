"""The table of routes."""

from collections.abc import Iterable

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from autodeploy.errors import AutoDeployError
from autodeploy.server import admin, chat, completions, pooling, sagemaker, scoring, status, tokens
from autodeploy.server.errors import ApiError, as_api_error
from autodeploy.server.exchange import current_exchange
from autodeploy.server.messages import route as messages
from autodeploy.server.responses import route as responses
from autodeploy.server.service import Service


def create_app(service: Service, with_admin_routes: bool = False) -> ASGIApp:
    """It runs inside `with_exchanges`, and behind `guarded` if clients reach it directly."""
    modules = (chat, completions, messages, responses, pooling, scoring, sagemaker, status, tokens)
    routers = [module.router for module in modules]
    return api([*routers, admin.router] if with_admin_routes else routers, service)


def api(routers: Iterable[APIRouter], service: Service | None = None) -> ASGIApp:
    """Any routes, with errors in their API's shape."""
    app = FastAPI(openapi_url=None)
    app.state.service = service
    for router in routers:
        app.include_router(router)
    for kind in (ApiError, HTTPException, AutoDeployError, Exception):
        app.add_exception_handler(kind, _respond)
    return app


async def _respond(request: Request, error: Exception) -> Response:
    refusal = as_api_error(error)
    if refusal.code:
        current_exchange().facts["code"] = refusal.code
    return refusal.response(request.scope["path"])
