"""autodeploy serve"""

import os
from typing import Annotated

from typer import Exit, Option

from autodeploy.cli.options import Target
from autodeploy.errors import ConfigError

_KEY_VARIABLE = "AUTODEPLOY_API_KEY"


def serve(
    target: Target,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is all of them.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(help="Require this key on every route but /health.", show_default=f"${_KEY_VARIABLE}")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="The model's name in the API.", show_default="MODEL")] = None,
    max_queue: Annotated[int, Option(min=1, help="With this many sequences running or waiting, answer 429.")] = 4096,
) -> None:
    """Serve the model over an OpenAI-compatible HTTP API."""
    from autodeploy.server.run import run

    key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if key is not None and not (key := key.strip()):
        raise ConfigError(f"The API key is empty. Give one, or leave out --api-key and unset {_KEY_VARIABLE}.")
    name = served_model_name or target.model
    raise Exit(run(target.model, target.config, host=host, port=port, api_key=key, name=name, max_queue=max_queue))
