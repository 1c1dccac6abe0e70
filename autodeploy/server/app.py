"""The routes, behind the API key."""

import hashlib
import hmac

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from autodeploy.errors import AutoDeployError
from autodeploy.server import chat, completions, encoding, status, tokens
from autodeploy.server.errors import ApiError, as_api_error
from autodeploy.server.service import Service


def create_app(service: Service, api_key: str | None) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    app.state.service = service
    for module in (chat, completions, encoding, status, tokens):
        app.include_router(module.router)
    for kind in (ApiError, HTTPException, AutoDeployError, Exception):
        app.add_exception_handler(kind, _respond)
    return _guarded(app, api_key) if api_key else app


async def _respond(_: Request, error: Exception) -> Response:
    return as_api_error(error).response()


def _guarded(app: ASGIApp, api_key: str) -> ASGIApp:
    expected = hashlib.sha256(api_key.encode()).digest()  # digests, so that not even its length shows in the timing

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        valid = hmac.compare_digest(hashlib.sha256(key.strip()).digest(), expected) and scheme.lower() == b"bearer"
        if valid or scope["path"] == "/health":
            await app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as the header Authorization: Bearer KEY."
            refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            await refusal.response()(scope, receive, send)

    return guard
