"""Who may use the server: whoever has its API key, or without a key, anyone but a foreign web page."""

import hashlib
import hmac
import ipaddress
import os
from collections.abc import Callable, Sequence
from functools import partial
from reprlib import repr as brief
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from autodeploy.errors import ConfigError
from autodeploy.server.errors import ApiError
from autodeploy.server.exchange import PROBES


def read_api_key(given: str | None) -> str | None:
    key = os.environ.get("AUTODEPLOY_API_KEY") if given is None else given
    if key is not None and not (key := key.strip()):
        raise ConfigError("The API key is empty. Give one, or leave out --api-key and unset AUTODEPLOY_API_KEY.")
    return key


def guarded(app: ASGIApp, api_key: str | None, origins: Sequence[str], hosts: Sequence[str] | None) -> ASGIApp:
    """`hosts` are the other names of a server on loopback. None is for one that the network reaches under any name."""
    origins = [origin.lower().rstrip("/") for origin in origins]  # as a browser spells them
    if api_key:
        app = _checked(app, partial(_check_key, _digest(api_key.encode())))
    else:
        names = None if hosts is None else {_host_name(host) for host in hosts}
        app = _checked(app, partial(_check_browser, origins, names))
    if not origins:
        return app
    # This is outside the checks because a browser's preflight carries no key.
    return CORSMiddleware(
        app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["x-request-id", "retry-after"]
    )


def _checked(app: ASGIApp, check: Callable[[Scope], None]) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] != "lifespan":
                check(scope)
        except ApiError as refusal:
            await refusal.response(scope["path"])(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guard


def _check_key(expected: bytes, scope: Scope) -> None:
    headers = dict(scope["headers"])
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    offered = [headers.get(b"x-api-key", b""), bearer if scheme.lower() == b"bearer" else b""]
    if scope["path"] in PROBES or any(hmac.compare_digest(_digest(key), expected) for key in offered):
        return
    message = "The API key is missing or wrong. Send it as the header Authorization: Bearer KEY, or x-api-key: KEY."
    raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _digest(key: bytes) -> bytes:
    """Keys are compared by digest, so that not even their length shows in the timing."""
    return hashlib.sha256(key.strip()).digest()


def _check_browser(origins: Sequence[str], names: set[str] | None, scope: Scope) -> None:
    """Any page can make its visitor's browser post to this server, and by DNS rebinding also read the answer.

    The first shows as a foreign Origin. The second shows as a foreign Host.
    """
    headers = Headers(scope=scope)
    host = headers.get("host", "localhost")
    name = _host_name(host)
    is_our_name = _is_local(name) or name in (names or ())
    if not is_our_name and names is not None and "*" not in names:
        message = f"This server is on loopback and does not answer to the Host {brief(host)}."
        raise ApiError(403, f"{message} Add it to server.allowed_hosts, or set an API key.", code="host_not_allowed")
    origin = headers.get("origin")
    if origin is None or origin in origins or "*" in origins:
        return
    if is_our_name and origin in (f"http://{host}", f"https://{host}"):
        return
    message = f"Web pages of the Origin {brief(origin)} may not use this server. Add it to server.allowed_origins."
    raise ApiError(403, message, code="origin_not_allowed")


def _host_name(host: str) -> str:
    """The name in lower case, without its port or an IPv6 address's brackets."""
    try:
        return (urlsplit(f"//{host}").hostname or host).rstrip(".")
    except ValueError:
        return host


def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
