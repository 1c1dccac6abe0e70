"""The API key: where it comes from, and the check in front of the routes."""

import hashlib
import hmac
import os

from starlette.types import ASGIApp, Receive, Scope, Send

from autodeploy.errors import ConfigError
from autodeploy.server.errors import ApiError


def read_api_key(given: str | None) -> str | None:
    key = os.environ.get("AUTODEPLOY_API_KEY") if given is None else given
    if key is not None and not (key := key.strip()):
        raise ConfigError("The API key is empty. Give one, or leave out --api-key and unset AUTODEPLOY_API_KEY.")
    return key


def guarded(app: ASGIApp, api_key: str) -> ASGIApp:
    expected = hashlib.sha256(api_key.encode()).digest()  # digests, so that not even its length shows in the timing

    def admits(scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        valid = hmac.compare_digest(hashlib.sha256(key.strip()).digest(), expected) and scheme.lower() == b"bearer"
        return valid or scope["path"] == "/health"

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or admits(scope):
            await app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as the header Authorization: Bearer KEY."
            refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            await refusal.response()(scope, receive, send)

    return guard
