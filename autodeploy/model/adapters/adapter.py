"""An adapter's files, its base, and what it changes in the base's config. No weight of the base is read here."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig, PreTrainedModel

from autodeploy.configs.schema import Config
from autodeploy.errors import CheckpointError, UnsupportedModelError
from autodeploy.model.files import ModelFiles, locate
from autodeploy.model.model_config import read_config
from autodeploy.model.task import Task, built_class, read_task

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_TASKS = {"CAUSAL_LM": Task.GENERATE, "SEQ_CLS": Task.CLASSIFY, "FEATURE_EXTRACTION": Task.EMBED}
_ODD_SIZE = 7919  # With this many labels, the head is known by its shape.


@dataclass(frozen=True)
class Adapter:
    files: ModelFiles
    base: ModelFiles
    trust_remote_code: bool

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.files.read_json(CONFIG_FILE)

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        """Of its tensors, by their names without PEFT's wrappers."""
        remedy = "Only safetensors are read: load the adapter with PEFT, and save it again."
        [path] = self.files.fetch([WEIGHTS_FILE], remedy)
        try:
            with safe_open(path, framework="pt") as file:
                return {_plain(key): file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} is cut off or damaged ({error}). Download it again.") from error

    def base_config(self, overrides: dict[str, Any] | None = None) -> PreTrainedConfig:
        return read_config(self.base, overrides or {}, self.trust_remote_code)

    @cached_property
    def task(self) -> Task:
        """What it was trained for, which need not be what its base is for."""
        config = self.base_config()
        if stated := self.settings.get("task_type"):
            if stated not in _TASKS:
                raise UnsupportedModelError(f"{self.files.name} is an adapter for {stated}. Run it with PEFT.")
            return _TASKS[stated]
        if wrapped := (self.settings.get("auto_mapping") or {}).get("base_model_class"):
            config.architectures = [wrapped]
        return read_task(self.base, config)

    @cached_property
    def auto_class(self) -> Any:
        """An image-text model may have been trained whole or as its decoder alone, under other names."""

        def known_tensors(auto_class: Any) -> int:
            prefixes = tuple(
                f"{name}." for name, module in self._skeleton(auto_class).named_modules() if _is_leaf(module)
            )
            return sum(name.startswith(prefixes) for name in self.shapes)

        config = self.base_config()
        candidates = [auto for auto in self.task.value if built_class(auto, config)]
        if not candidates:
            raise UnsupportedModelError(f"transformers has no {self.task.value[0].__name__} for {self.base.name}.")
        return max(candidates, key=known_tensors) if len(candidates) > 1 else candidates[0]

    @cached_property
    def num_labels(self) -> int | None:
        if self.task is not Task.CLASSIFY:
            return None
        skeleton = self._skeleton(self.auto_class, num_labels=_ODD_SIZE)
        heads = [name for name, weight in skeleton.named_parameters() if weight.shape[:1] == (_ODD_SIZE,)]
        return next((self.shapes[name][0] for name in heads if name in self.shapes), None)

    @cached_property
    def vocab_size(self) -> int | None:
        """An adapter that adds tokens saves its whole embeddings."""
        saved = [shape for name, shape in self._on_the_embeddings.items() if name == "weight"]
        return saved[0][0] if saved else None

    @property
    def unties(self) -> bool:
        """PEFT trains an embedding and a head apart, even where the base has one matrix for both."""
        return bool(self._on_the_embeddings)

    @cached_property
    def _on_the_embeddings(self) -> dict[str, list[int]]:
        """The shapes of its tensors in the input or output embeddings, by their names inside those."""
        skeleton = self._skeleton(self.auto_class)
        try:
            tables = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        except NotImplementedError:  # A user's model need not say which they are.
            return {}
        # By the last part alone, since transformers has moved these modules in some models.
        parts = [f".{name.rpartition('.')[2]}." for name, module in skeleton.named_modules() if module in tables]
        return {
            f".{name}".rpartition(part)[2]: shape
            for name, shape in self.shapes.items()
            for part in parts
            if part in f".{name}"
        }

    def _skeleton(self, auto_class: Any, **changes: Any) -> PreTrainedModel:
        config = self.base_config()
        config.update(changes)
        with torch.device("meta"):
            return auto_class.from_config(config, trust_remote_code=self.trust_remote_code)


def find_base(files: ModelFiles, config: Config) -> ModelFiles:
    """The setting, else the weights beside the adapter, else the model that its config names."""
    if config.base_model:
        return locate(config.base_model, None, config.trust_remote_code)
    if (files.folder / "config.json").is_file() and (files.local_weights() or files.count_on_the_hub()):
        return files
    settings = files.read_json(CONFIG_FILE)
    name = settings.get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        raise CheckpointError(f"{files.name} is a PEFT adapter that does not name its base. Set base_model.")
    try:
        revision = None if Path(name).is_dir() else settings.get("revision")
        return locate(name, revision, config.trust_remote_code)
    except CheckpointError as error:
        raise CheckpointError(
            f"{files.name} is a PEFT adapter for {name}. {error} If the base is elsewhere, set base_model."
        ) from error


def _plain(key: str) -> str:
    parts = key.removeprefix("base_model.model.").split(".")
    return ".".join(part for part in parts if part not in ("base_layer", "token_adapter", "modules_to_save"))


def _is_leaf(module: torch.nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None
