"""Merging the layers of settings: the defaults, the registry's files, the user's files, then arguments."""

import difflib
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from autodeploy.configs import registry
from autodeploy.configs.schema import Config, Section, origin
from autodeploy.configs.yaml_file import Document, read_yaml
from autodeploy.errors import ConfigError

File = str | os.PathLike[str]

_GROUPS = ("model_kwargs", "kv_cache_config", "block_reuse_config", "scheduler_config", "server", "transforms")


def load_config(
    model: str, files: File | Sequence[File] | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """Later layers win, and mappings merge key by key. A key of `overrides` may be dotted."""
    settings: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for layer in _layers(model, files, overrides or {}):
        _merge(settings, origins, _spelt_out(layer.data), layer.origins)
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise ConfigError("\n".join(_explain(fault, origins) for fault in error.errors())) from None
    config._origins = origins
    return config


def _layers(model: str, files: File | Sequence[File] | None, overrides: Mapping[str, Any]) -> Iterator[Document]:
    for name in ["default.yaml", *registry.files_for(model)]:
        yield _file_layer(registry.FOLDER / name, f"configs/{name}")
    for file in files if isinstance(files, list | tuple) else [] if files is None else [files]:
        if not isinstance(file, str | os.PathLike):
            raise ConfigError(f"config takes YAML paths, not a {type(file).__name__}. Give settings as keywords.")
        yield _file_layer(Path(file).expanduser(), os.fspath(file))
    for key, value in overrides.items():
        if isinstance(value, Section):
            value = value.model_dump(exclude_unset=True)
        for part in reversed(key.split(".")):
            value = {part: value}
        yield Document(value, {key.partition(".")[0]: "an argument"})


def _file_layer(path: Path, name: str) -> Document:
    data, origins = read_yaml(path, name)
    if not isinstance(data, dict | None):
        raise ConfigError(f"{name}:1: expected lines of 'setting: value', but found {reprlib.repr(data)}.")
    data = _spelt_out(data or {})
    if isinstance(data.get("plugins"), list):
        data["plugins"] = [_beside(path, plugin) for plugin in data["plugins"]]
    return Document(data, origins)


def _beside(file: Path, plugin: Any) -> Any:
    is_path = isinstance(plugin, str) and plugin.endswith(".py")
    return str(file.absolute().parent / os.path.expanduser(plugin)) if is_path else plugin


def _spelt_out(layer: dict[str, Any]) -> dict[str, Any]:
    """Expands the short forms. It precedes the merge, so that `name: false` keeps a transform's options."""
    layer = _without_empty_groups(layer)
    if isinstance(cache := layer.get("kv_cache_config"), Mapping):
        layer["kv_cache_config"] = _without_empty_groups(cache)
    if isinstance(graphs := layer.get("cuda_graph_config"), bool):
        layer["cuda_graph_config"] = {} if graphs else None
    if isinstance(plugins := layer.get("plugins", []), str | os.PathLike | None):
        layer["plugins"] = [plugins] if plugins else []
    if isinstance(transforms := layer.get("transforms"), Mapping):
        layer["transforms"] = {
            name: {"enabled": options} if isinstance(options, bool) else {} if options is None else options
            for name, options in transforms.items()
        }
    return layer


def _without_empty_groups(layer: Mapping[str, Any]) -> dict[str, Any]:
    """A heading whose lines are all commented out reads as null."""
    return {key: value for key, value in layer.items() if value is not None or key not in _GROUPS}


def _merge(
    settings: dict[str, Any], origins: dict[str, str], layer: Mapping[str, Any], lines: dict[str, str], prefix: str = ""
) -> None:
    for key, value in layer.items():
        dotted = f"{prefix}{key}"
        origins[dotted] = origin(lines, dotted)
        if not (isinstance(value, Mapping) and isinstance(settings.get(key), dict)):
            for replaced in [old for old in origins if old.startswith(f"{dotted}.")]:
                del origins[replaced]
            settings[key] = {} if isinstance(value, Mapping) else value
        if isinstance(value, Mapping):
            _merge(settings[key], origins, value, lines, f"{dotted}.")


def _explain(fault: Mapping[str, Any], origins: dict[str, str]) -> str:
    key = ".".join(map(str, fault["loc"]))
    where = origin(origins, key)
    if fault["type"] == "extra_forbidden":
        return f"{where}: unknown setting {key}. {_nearest(key)}"
    if fault["type"] in ("model_type", "dict_type"):
        wanted = "should be a mapping of 'key: value'"
    elif fault["type"] == "string_type":
        wanted = "should be text, in quotes if it looks like a number"
    else:
        wanted = fault["msg"].removeprefix("Value error, ").removeprefix("Input ").replace("List should", "should")
    return f"{where}: {key} is {reprlib.repr(fault['input'])}, but {wanted}."


def _nearest(key: str) -> str:
    """Compares last parts too, to find a setting that was put at the wrong level."""

    def likeness(valid: str) -> float:
        typed = key.lower().replace("-", "_")
        pairs = [(typed, valid), (typed.rpartition(".")[2], valid.rpartition(".")[2])]
        whole, last = (difflib.SequenceMatcher(a=a, b=b).ratio() for a, b in pairs)
        return whole + 4 * last

    nearest = max(Config.dotted_keys(), key=likeness)
    if nearest == key:
        return "In a file, write it as nested keys, without the dot."
    return f"The nearest valid one is {nearest}."
