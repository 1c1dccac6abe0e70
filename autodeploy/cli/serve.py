"""autodeploy serve"""

from typing import Annotated

from typer import Exit, Option

from autodeploy.cli.options import Target


def serve(
    target: Target,
    host: Annotated[str | None, Option(help="The address to listen on; 0.0.0.0 is all of them.")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="0 takes any free one.")] = None,
    api_key: Annotated[
        str | None, Option(help="Require this key on every route but the probes.", show_default="$AUTODEPLOY_API_KEY")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="The model's name in the API.", show_default="MODEL")] = None,
    max_queue: Annotated[
        int | None, Option(min=1, help="With this many sequences running or waiting, answer 429.")
    ] = None,
    replicas: Annotated[int | None, Option(min=1, help="Run this many engines on a local Ray.")] = None,
) -> None:
    """Serve the model over an OpenAI-compatible HTTP API."""
    from autodeploy.server.access import read_api_key
    from autodeploy.server.run import run

    key = read_api_key(api_key)
    flags = {"host": host, "port": port, "served_model_name": served_model_name, "max_queue": max_queue}
    server = target.config.server.model_copy(update={name: value for name, value in flags.items() if value is not None})
    config = target.config.model_copy(update={"server": server})
    if not replicas:
        raise Exit(run(target.model, config, key))
    from autodeploy.replicas.run import run as run_replicas

    run_replicas(target.model, config, key, replicas)
