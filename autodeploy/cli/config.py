"""autodeploy config"""

import json
from collections.abc import Iterator
from typing import Any

from autodeploy.cli.options import AsJson, Target
from autodeploy.cli.terminal import print_json, print_table
from autodeploy.configs.layers import load_config


def config(target: Target, as_json: AsJson = False) -> None:
    """Show the merged settings, and where each came from."""
    _check_transforms(target)
    settings = target.config.model_dump(mode="json")
    values = dict(_flatten(settings))
    origins = {key: target.config.origin(key) for key in values}
    if as_json:
        print_json({"settings": settings, "origins": origins})
    else:
        rows = [
            (key, value if isinstance(value, str) else json.dumps(value), origins[key]) for key, value in values.items()
        ]
        print_table(rows, header=("Setting", "Value", "From"))


def _check_transforms(target: Target) -> None:
    """Only the pipeline knows their names and options. It imports torch, so it is asked only about a user's own."""
    if target.config.plugins or target.config.transforms != load_config("any/model").transforms:
        from autodeploy.transforms import pipeline, plugins

        plugins.load_plugins(target.config)
        pipeline.stages(target.config)


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
