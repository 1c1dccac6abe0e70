"""autodeploy serve"""

from typing import Annotated

from typer import Exit, Option

from autodeploy.cli.options import Target


def serve(
    target: Target,
    api_key: Annotated[
        str | None, Option(help="Require this key on every route but the probes.", show_default="$AUTODEPLOY_API_KEY")
    ] = None,
    replicas: Annotated[int | None, Option(min=1, help="Run this many engines on a local Ray.")] = None,
) -> None:
    """Serve the model over an OpenAI-compatible HTTP API."""
    from autodeploy.server.access import read_api_key
    from autodeploy.server.run import run

    key = read_api_key(api_key)
    if not replicas:
        raise Exit(run(target.model, target.config, key))
    from autodeploy.replicas.run import run as run_replicas

    run_replicas(target.model, target.config, key, replicas)
