"""A path in a file is relative to that file, wherever the command runs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autodeploy.errors import ConfigError


def is_path(model: str) -> bool:
    """No hub id starts like this."""
    return model.startswith((".", "/", "~"))


def is_template(text: str) -> bool:
    """vLLM takes a chat template's own text in place of its file."""
    return "{{" in text or "{%" in text


def file_in(folder: Path, name: str) -> str:
    return str(folder.absolute() / os.path.expanduser(name))


def model_in(folder: Path, name: str) -> str:
    """A folder's whole path, or else the hub id as it is."""
    path = file_in(folder, name)
    return path if is_path(name) or os.path.isdir(path) else name


def check_not_shadowed(model: str, where: str) -> None:
    """What `model_in` took for a hub id would later be read from a folder of that name in the working directory."""
    if not is_path(model) and os.path.isdir(model):
        raise ConfigError(
            f"{where}: {model} is a folder in the working directory, but a path in a file is relative to that file. "
            "Correct the path, or for the hub's model run from another directory."
        )


def _template_in(folder: Path, name: str) -> str:
    return name if is_template(name) else file_in(folder, name)


def _plugin_in(folder: Path, name: str) -> str:
    return file_in(folder, name) if name.endswith(".py") else name


# The settings that hold a path, or a list or a mapping of paths, by dotted key.
PATHS = {
    "model": model_in,
    "base_model": model_in,
    "tokenizer": model_in,
    "speculative_config.model": model_in,
    "lora_modules": model_in,
    "chat_template": _template_in,
    "registry_file": file_in,
    "plugins": _plugin_in,
}


def anchored(key: str, value: Any, folder: Path, where: str) -> Any:
    """The value of a dotted key from a file in `folder`, with each path in it made whole."""
    if isinstance(value, Mapping):
        return {name: anchored(key if key in PATHS else f"{key}.{name}", value[name], folder, where) for name in value}
    if key in PATHS and isinstance(value, list):
        return [anchored(key, item, folder, where) for item in value]
    if key in PATHS and isinstance(value, str) and value:
        value = PATHS[key](folder, value)
        if PATHS[key] is model_in:
            check_not_shadowed(value, where)
    return value
