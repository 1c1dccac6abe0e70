"""The model registry, models.yaml: the settings files of a known model, and how its accuracy is tested."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from autodeploy.configs.yaml_file import read_yaml

FOLDER = Path(__file__).parent


class AccuracyTest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    task: Literal["generate", "embed", "rerank", "classify"] = "generate"
    random_weights: str | None = None  # a folder under tests/models; None tests the real weights
    settings: dict[str, Any] = {}  # for the test alone, never for a deployment


class Reference(BaseModel):
    """Scores that the model is known to reach on an lm-eval task."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    task: str
    scores: dict[str, PositiveFloat]  # by metric
    samples: PositiveInt  # how many documents they were measured on
    source: str
    first_document: str | None = None  # its digest, by which a local file is known to hold the task's data


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    yaml_extra: list[str] = []  # files in FOLDER, layered in order
    test: AccuracyTest = AccuracyTest()
    references: list[Reference] = []


def entries() -> list[Entry]:
    return [Entry.model_validate(entry) for entry in read_yaml(FOLDER / "models.yaml").data["models"]]


def entry_for(model: str) -> Entry:
    """The entry of a hub id, whose letter case the hub ignores. For most models it is an empty one."""
    return next((entry for entry in entries() if entry.name.lower() == model.lower()), Entry(name=model))


def files_for(model: str) -> list[str]:
    return entry_for(model).yaml_extra
