"""Serve the routes under a prefix too, for a proxy that passes its own path on."""

from starlette.types import ASGIApp, Receive, Scope, Send


def also_under(root_path: str | None, app: ASGIApp) -> ASGIApp:
    """The prefix is taken off before anything reads the path, so the key's check and the routes see the same one."""
    prefix = (root_path or "").rstrip("/")
    if not prefix:
        return app

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix)}
        await app(scope, receive, send)

    return handle
