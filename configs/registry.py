"""A registry: the settings of known models, and how their accuracy is tested.

Ours is models.yaml. A user's own file has the same form, and is layered over it.
"""

import os
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PrivateAttr, ValidationError, model_validator

from autodeploy.configs.paths import check_not_shadowed, file_in, model_in
from autodeploy.configs.schema import Count, Name, Names, origin
from autodeploy.configs.yaml_file import Document, read_yaml
from autodeploy.errors import ConfigError

FOLDER = Path(__file__).parent


class _Record(BaseModel):
    # A digest or a name may be all digits.
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _without_empty_keys(cls, given: Any) -> Any:
        """A heading whose lines are all commented out reads as null."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}


class AccuracyTest(_Record):
    task: Literal["generate", "embed", "rerank", "classify"] = Field(
        default="generate", description="What the model is for."
    )
    random_weights: Name | None = Field(
        default=None, description="A folder with the model's config.json. `check` runs it with seeded random weights."
    )
    settings: dict[str, Any] = Field(default={}, description="Settings for `check` and `eval`, never for a deployment.")
    gates: list[Literal["check", "eval"]] = Field(
        default=["check", "eval"], description="The commands whose --registry runs this entry."
    )


class Reference(_Record):
    """An lm-eval task, and the scores that the model is known to reach on it."""

    task: Name = Field(description="The task's name.")
    task_file: Name | None = Field(default=None, description="The YAML file of a task of your own.")
    group: Name | None = Field(default=None, description="The group that the task is run as a part of.")
    data: Name | None = Field(default=None, description="A JSON Lines file of documents, in place of the task's own.")
    limit: Count | None = Field(default=None, description="Score only so many documents, from the first.")
    num_fewshot: Annotated[int, Field(ge=0)] | None = Field(default=None, description="Examples in each prompt.")
    scores: dict[str, FiniteFloat] = Field(
        default={}, description="By metric. `eval --record` writes this and the rest."
    )
    samples: Count | None = Field(default=None, description="How many documents the scores were measured on.")
    source: str | None = Field(default=None, description="Who measured them, and how.")
    first_document: str | None = Field(default=None, description="A digest, by which a file is known as that data.")
    all_documents: str | None = Field(default=None, description="A digest of every prompt that was scored.")
    tolerance: Annotated[float, Field(ge=0, lt=0.5)] = Field(
        default=0.02, description="The part of a score that may be lost on the very same documents, beyond chance."
    )

    @model_validator(mode="after")
    def _measured_or_not(self) -> Self:
        if len({not self.scores, self.samples is None, self.source is None}) > 1:
            raise ValueError("scores, samples and source go together. Give all three, or none for --record to fill")
        return self


class Entry(_Record):
    name: Name = Field(description="A hub id or a folder. With `model`, any name.")
    model: Name | None = Field(default=None, description="The hub id or folder of which this entry is a variant.")
    yaml_extra: Names = Field(default=[], description="Files of settings for every deployment, layered in order.")
    settings: dict[str, Any] = Field(default={}, description="Settings for every deployment. They win over the files.")
    test: AccuracyTest = AccuracyTest()
    references: list[Reference] = []

    _folder: Path = PrivateAttr(default=FOLDER)
    _lines: dict[str, str] = PrivateAttr(default={})  # from a dotted key within the entry to its origin

    @model_validator(mode="after")
    def _names_its_model_once(self) -> Self:
        if "model" in self.settings or "model" in self.test.settings:
            raise ValueError("`model` belongs beside `name`, not among the settings")
        return self

    @property
    def folder(self) -> Path:
        """What the entry's paths are relative to."""
        return self._folder

    def origin(self, key: str) -> str:
        return origin(self._lines, key)

    def lines_under(self, key: str) -> dict[str, str]:
        inside = {name.removeprefix(f"{key}."): line for name, line in self._lines.items() if name.startswith(key)}
        return {"": self.origin(key), **inside}

    def location(self) -> str:
        """The model's hub id, or its folder's whole path."""
        location = model_in(self.folder, self.model or self.name)
        check_not_shadowed(location, self.origin("model" if self.model else "name"))
        return location

    def address(self) -> str:
        """What a user gives as the model to get this entry, from any directory."""
        return self.name if self.model else model_in(self.folder, self.name)

    def files(self) -> Iterator[tuple[Path, str]]:
        """Each file of `yaml_extra`, and what messages call it. A user's entry may name one of ours."""
        for name in self.yaml_extra:
            path = Path(file_in(self.folder, name))
            if self.folder == FOLDER or (not path.exists() and (FOLDER / name).is_file()):
                yield FOLDER / name, f"configs/{name}"
            elif path.exists():
                yield path, str(path)
            else:
                raise ConfigError(f"{self.origin('yaml_extra')}: there is no {path}. It is relative to the registry.")


class Registry(_Record):
    models: list[Entry] = []


def entries(file: Path | None = None) -> list[Entry]:
    """The entries of a user's file, or else ours. The file holds a list, alone or under `models`."""
    path = file or FOLDER / "models.yaml"
    return parse(read_yaml(path, kind="registry"), path)


def parse(document: Document, path: Path) -> list[Entry]:
    data, lines = document
    if isinstance(data, list):
        data = {"models": data}
        lines = {f"models.{key}": line for key, line in lines.items()}
    try:
        models = Registry.model_validate({} if data is None else data).models
    except ValidationError as error:
        raise ConfigError(_explain(error, lines, path)) from None
    first_seen: dict[str, Entry] = {}
    for index, entry in enumerate(models):
        entry._folder = path.parent
        prefix = f"models.{index}"
        entry._lines = {"": origin(lines, prefix)}
        entry._lines |= {key[len(prefix) + 1 :]: line for key, line in lines.items() if key.startswith(f"{prefix}.")}
        if (first := first_seen.setdefault(_identity(entry), entry)) is not entry:
            raise ConfigError(
                f"{entry.origin('')}: {entry.name} already has an entry at {first.origin('')}. Merge them."
            )
    return models


def find(name: str, listed: list[Entry]) -> Entry | None:
    """The entry of a hub id or a variant, in any letter case, or of a folder, by any path to it."""
    variants = [entry for entry in listed if entry.model and entry.name.lower() == name.lower()]
    return variants[0] if variants else _plain_entry(name, listed)


def entries_for(name: str, theirs: list[Entry]) -> list[Entry]:
    """The entries that bear on a model, in the order of their layers: ours, the user's, then the user's variant."""
    own = find(name, theirs)
    variant = own if own and own.model else None
    model = variant.location() if variant else name
    return [entry for entry in (_plain_entry(model, entries()), _plain_entry(model, theirs), variant) if entry]


def _plain_entry(model: str, listed: list[Entry]) -> Entry | None:
    wanted = _identity_of(model_in(Path(), model))
    return next((entry for entry in listed if not entry.model and _identity(entry) == wanted), None)


def _identity(entry: Entry) -> str:
    return entry.name.lower() if entry.model else _identity_of(entry.address())


def _identity_of(location: str) -> str:
    return os.path.realpath(location) if os.path.isabs(location) else location.lower()


def _explain(invalid: ValidationError, lines: dict[str, str], path: Path) -> str:
    faults = invalid.errors()
    # A misspelt key also shows as a missing one, which says less.
    fault = next((each for each in faults if each["type"] == "extra_forbidden"), faults[0])
    key = ".".join(map(str, fault["loc"]))
    cause = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        known = [name for record in _Record.__subclasses__() for name in record.model_fields]
        nearest = get_close_matches(str(fault["loc"][-1]), known, n=1)
        cause = f"unknown key. Did you mean {nearest[0]}, or indent it wrongly" if nearest else "unknown key"
        cause += "? " if nearest else ". "
        cause += "An entry's settings go under `settings`"
    elif fault["type"] == "model_type":
        cause = "expected lines of 'key: value', such as `- name: org/model` under `models:`"
    return f"{origin(lines, key, f'{path}:1')}: {key or 'the file'}: {cause}."
