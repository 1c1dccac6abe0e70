"""The model registry, models.yaml: the settings files of a known model, and how its accuracy is tested."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from autodeploy.configs.yaml_file import read_yaml

FOLDER = Path(__file__).parent


class AccuracyTest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    random_weights: str | None = None  # a folder under tests/models; None tests the real weights
    settings: dict[str, Any] = {}  # for the test alone, never for a deployment


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    yaml_extra: list[str] = []  # files in FOLDER, layered in order
    test: AccuracyTest = AccuracyTest()


def entries() -> list[Entry]:
    return [Entry.model_validate(entry) for entry in read_yaml(FOLDER / "models.yaml").data["models"]]


def files_for(model: str) -> list[str]:
    """The registry's files for a hub id, whose letter case the hub ignores. Most models have none."""
    return [file for entry in entries() if entry.name.lower() == model.lower() for file in entry.yaml_extra]
