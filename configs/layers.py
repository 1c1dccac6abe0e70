"""Merging the layers of settings: the defaults, the registry's entries, the user's files, then arguments."""

import difflib
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from autodeploy.configs import registry
from autodeploy.configs.aliases import ALIASES
from autodeploy.configs.paths import anchored
from autodeploy.configs.refusals import refusal
from autodeploy.configs.schema import Config, Section, origin
from autodeploy.configs.spellings import Assignment, assignments
from autodeploy.configs.yaml_file import Document, read_yaml
from autodeploy.errors import ConfigError

File = str | os.PathLike[str]
Files = File | Sequence[File] | None

REGISTRY_VARIABLE = "AUTODEPLOY_REGISTRY"
_AN_ARGUMENT = "an argument"


def load_config(model: File | None, files: Files | Config = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Later layers win, and mappings merge key by key. A key of `overrides` may be dotted.

    The command line has merged its layers already, and gives the result in place of the files.
    """
    if isinstance(files, Config):
        assert not overrides
        return files
    return UserSettings(files, overrides or {}).config(model)


class UserSettings:
    """The user's files and arguments, checked. They may name the model and the registry, which bring more layers."""

    def __init__(self, files: Files, overrides: Mapping[str, Any]) -> None:
        self._defaults = _file_layer(registry.FOLDER / "default.yaml", "configs/default.yaml")
        self.registry_may_be_new = False  # `eval --record` makes the file. To all else a missing one is a mistake.
        self.given: list[Assignment] = []
        if variable := os.environ.get(REGISTRY_VARIABLE):
            self._defaults.append(_argument("registry_file", variable, f"${REGISTRY_VARIABLE}"))
        for file in _listed(files):
            self.given += _file_layer(Path(file).expanduser(), os.fspath(file))
        self.given += _argument_layer(overrides)
        self.arguments = list(overrides)
        self.alone = _validated([*self._defaults, *self.given])  # without the registry's layers

    @property
    def registry_file(self) -> Path | None:
        return Path(self.alone.registry_file).expanduser() if self.alone.registry_file else None

    def name(self, model: File | None) -> str:
        """What the user calls the model: a hub id, a folder, or the name of an entry in the registry."""
        if not isinstance(model, str | os.PathLike | None):
            raise ConfigError(f"The model is a hub id or a folder, not a {type(model).__name__}.")
        name = self.alone.model if model is None else os.fspath(model)
        if name:
            return name
        raise ConfigError("No model is named. Give a hub id or a folder, or a settings file with `model`.")

    def entries(self, model: File | None) -> list[registry.Entry]:
        """The entries that bear on a model, in the order of their layers."""
        file = self.registry_file
        absent = file is None or (self.registry_may_be_new and not file.exists())
        return registry.entries_for(self.name(model), [] if absent else registry.entries(file))

    def config(self, model: File | None, tested: Sequence[Assignment] = ()) -> Config:
        """All the layers for a model. `tested` are those that an accuracy test adds to the registry's."""
        name = self.name(model)
        entries = self.entries(name)
        layers = [*self._defaults, *(each for entry in entries for each in _entry_layers(entry)), *tested, *self.given]
        if entries and entries[-1].model:
            layers.append(_argument("model", entries[-1].location(), entries[-1].origin("model")))
        elif model is not None:
            layers.append(_argument("model", name))
        return _validated(layers)


def inline_layer(entry: registry.Entry, key: str, settings: Mapping[str, Any]) -> list[Assignment]:
    """The settings that stand under a dotted key of an entry."""
    return _layer(Document(settings, entry.lines_under(key)), entry.folder)


def _entry_layers(entry: registry.Entry) -> Iterator[Assignment]:
    if entry.model:
        yield _argument("server.served_model_name", entry.name, entry.origin("name"))
    for path, name in entry.files():
        yield from _file_layer(path, name)
    yield from inline_layer(entry, "settings", entry.settings)


def _listed(files: Files) -> Sequence[File]:
    if files is None:
        return []
    listed = files if isinstance(files, list | tuple) else [files]
    for file in listed:
        if not isinstance(file, str | os.PathLike):
            raise ConfigError(f"config takes YAML paths, not a {type(file).__name__}. Give settings as keywords.")
    return listed  # type: ignore[return-value]


def _file_layer(path: Path, name: str) -> list[Assignment]:
    data, lines = read_yaml(path, name)
    if not isinstance(data, dict | None):
        raise ConfigError(f"{name}:1: expected lines of 'setting: value', but found {reprlib.repr(data)}.")
    return _layer(Document(data or {}, lines), path.parent)


def _layer(document: Document, folder: Path) -> list[Assignment]:
    for key in document.data:
        if "." in str(key):
            remedy = "In a file, write it as nested keys, without the dot."
            raise ConfigError(f"{origin(document.origins, str(key))}: unknown setting {key}. {remedy}")
    return [
        each._replace(value=anchored(each.key, each.value, folder, each.origin(each.key)))
        for each in assignments(*document)
    ]


def _argument_layer(overrides: Mapping[str, Any]) -> list[Assignment]:
    plain = {
        key: value.model_dump(exclude_unset=True) if isinstance(value, Section) else value
        for key, value in overrides.items()
    }
    return assignments(plain, {"": _AN_ARGUMENT})


def _argument(key: str, value: Any, where: str = _AN_ARGUMENT) -> Assignment:
    return Assignment(key, value, key, {"": where})


def _validated(layers: Iterable[Assignment]) -> Config:
    settings: dict[str, Any] = {}
    setters: dict[str, Assignment] = {}
    for assignment in layers:
        _merge(settings, setters, assignment.nested(), assignment)
    origins = {key: setter.origin(key) for key, setter in setters.items()}
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise ConfigError("\n".join(_explain(fault, origins, setters) for fault in error.errors())) from None
    config._origins = origins
    return config


def _merge(
    settings: dict[str, Any],
    setters: dict[str, Assignment],
    layer: Mapping[str, Any],
    setter: Assignment,
    prefix: str = "",
) -> None:
    for key, value in layer.items():
        dotted = f"{prefix}{key}"
        setters[dotted] = setter
        if not (isinstance(value, Mapping) and isinstance(settings.get(key), dict)):
            for replaced in [old for old in setters if old.startswith(f"{dotted}.")]:
                del setters[replaced]
            settings[key] = {} if isinstance(value, Mapping) else value
        if isinstance(value, Mapping):
            _merge(settings[key], setters, value, setter, f"{dotted}.")


def _explain(fault: Mapping[str, Any], origins: dict[str, str], setters: dict[str, Assignment]) -> str:
    key = ".".join(map(str, fault["loc"]))
    where = origin(origins, key)
    if fault["type"] == "extra_forbidden":
        return f"{where}: {refusal(key) or f'unknown setting {key}. The nearest valid one is {_nearest(key)}.'}"
    if fault["type"] in ("model_type", "dict_type"):
        wanted = "should be a mapping of 'key: value'"
    elif fault["type"] == "string_type":
        wanted = "should be text, in quotes if it looks like a number"
    else:
        wanted = fault["msg"].removeprefix("Value error, ").removeprefix("Input ").replace("List should", "should")
    if key == "quantization":
        wanted += ". A quantised checkpoint needs no setting"
    if key in setters and setters[key].key == key:
        key = setters[key].written
    return f"{where}: {key} is {reprlib.repr(fault['input'])}, but {wanted}."


def _nearest(key: str) -> str:
    """Compares last parts too, to find a setting that was put at the wrong level."""

    def likeness(valid: str) -> float:
        typed = key.lower().replace("-", "_")
        pairs = [(typed, valid), (typed.rpartition(".")[2], valid.rpartition(".")[2])]
        whole, last = (difflib.SequenceMatcher(a=a, b=b).ratio() for a, b in pairs)
        return whole + 4 * last

    return max([*Config.dotted_keys(), *ALIASES], key=likeness)
