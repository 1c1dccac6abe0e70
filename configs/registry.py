"""The model registry, models.yaml: the settings files of a known model, and how its accuracy is tested."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from autodeploy.configs.schema import origin
from autodeploy.configs.yaml_file import read_yaml
from autodeploy.errors import ConfigError

FOLDER = Path(__file__).parent


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class AccuracyTest(_Record):
    task: Literal["generate", "embed", "rerank", "classify"] = "generate"
    random_weights: str | None = None  # a folder under tests/models; None tests the real weights
    settings: dict[str, Any] = {}  # for the test alone, never for a deployment


class Reference(_Record):
    """Scores that the model is known to reach on an lm-eval task."""

    task: str
    scores: dict[str, PositiveFloat]  # by metric
    samples: PositiveInt  # how many documents they were measured on
    source: str
    first_document: str | None = None  # its digest, by which a local file is known to hold the task's data


class Entry(_Record):
    name: str
    yaml_extra: list[str] = []  # files in FOLDER, layered in order
    test: AccuracyTest = AccuracyTest()
    references: list[Reference] = []


class _Registry(_Record):
    models: list[Entry]


def entries() -> list[Entry]:
    path = FOLDER / "models.yaml"
    data, lines = read_yaml(path)
    try:
        models = _Registry.model_validate(data or {}).models
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or "the file"
        raise ConfigError(f"{origin(lines, key, str(path))}: {key}: {fault['msg']}.") from None
    first_places: dict[str, int] = {}
    for place, entry in enumerate(models):
        if (first := first_places.setdefault(entry.name.lower(), place)) != place:
            here, there = (origin(lines, f"models.{index}") for index in (place, first))
            raise ConfigError(f"{here}: {entry.name} already has an entry at {there}. Merge the two.")
    return models


def entry_for(model: str) -> Entry:
    """The entry of a hub id, whose letter case the hub ignores. For most models it is an empty one."""
    return next((entry for entry in entries() if entry.name.lower() == model.lower()), Entry(name=model))


def files_for(model: str) -> list[str]:
    return entry_for(model).yaml_extra
