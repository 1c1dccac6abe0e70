"""autodeploy serve"""

from typing import Annotated

from typer import Exit, Option

from autodeploy.cli.options import Target
from autodeploy.server.limits import QUEUE


def serve(
    target: Target,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is all of them.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(help="Require this key on every route but /health.", show_default="$AUTODEPLOY_API_KEY")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="The model's name in the API.", show_default="MODEL")] = None,
    max_queue: Annotated[int, Option(min=1, help="With this many sequences running or waiting, answer 429.")] = QUEUE,
    replicas: Annotated[int | None, Option(min=1, help="Run this many engines on a local Ray.")] = None,
) -> None:
    """Serve the model over an OpenAI-compatible HTTP API."""
    from autodeploy.server.api_key import read_api_key
    from autodeploy.server.run import Options, run

    options = Options(host, port, read_api_key(api_key), served_model_name or target.model, max_queue)
    if not replicas:
        raise Exit(run(target.model, target.config, options))
    from autodeploy.replicas.run import run as run_replicas

    run_replicas(target.model, target.config, options, replicas)
