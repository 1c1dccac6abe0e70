"""Read config.json into a transformers config."""

import json
import logging
import re
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from autodeploy.errors import CheckpointError, UnsupportedModelError
from autodeploy.model.files import ModelFiles
from autodeploy.model.overrides import with_overrides
from autodeploy.model.readout.sentence_settings import sentence_settings

log = logging.getLogger("autodeploy")


def read_config(files: ModelFiles, overrides: dict[str, Any], trust_remote_code: bool) -> PreTrainedConfig:
    """The config with the user's `overrides`. Setting `auto_map` to None among them declines the checkpoint's code."""
    stored = files.read_json("config.json")
    overrides = sentence_settings(files).config_overrides | overrides
    use_code = trust_remote_code and bool(overrides.get("auto_map", True))
    try:
        stored, _ = PreTrainedConfig.get_config_dict(files.folder)  # This decodes the infinities that JSON lacks.
        if not use_code and (known := _known_architecture(stored)):
            log.info("%s runs as transformers' %s, not as the code in its checkpoint.", files.name, known.model_type)
            stored = stored | {"model_type": known.model_type}
            config = known.from_dict(dict(stored))
        else:
            config = AutoConfig.from_pretrained(files.folder, trust_remote_code=use_code)
    except Exception as error:
        raise _explain(files, stored, use_code, error) from error
    if overrides:
        config = with_overrides(config, stored, overrides, files.name)
    if not getattr(config, "auto_map", True):
        del config.auto_map  # transformers looks into it whenever it is there.
    config.name_or_path = str(files.folder)  # This is where transformers looks for the checkpoint's code.
    return config


def _known_architecture(stored: dict[str, Any]) -> type[PreTrainedConfig] | None:
    """transformers' own config class, for a checkpoint that only gives a known architecture a new type.

    The checkpoint's code must call both its model and its config by transformers' names for them.
    """
    if stored.get("model_type") in CONFIG_MAPPING:
        return None
    architecture = next(iter(stored.get("architectures") or ()), "")
    config_class = getattr(getattr(transformers, architecture, None), "config_class", None)
    own_name = (stored.get("auto_map") or {}).get("AutoConfig", "").rpartition(".")[2]
    return config_class if config_class and config_class.__name__ == own_name else None


def _explain(files: ModelFiles, stored: dict[str, Any], use_code: bool, error: Exception) -> Exception:
    model_type = stored.get("model_type")
    if isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):
        return CheckpointError(
            f"transformers cannot read the config.json of {files.name} ({error.__context__}). "
            "Save it as UTF-8 with no byte-order mark."
        )
    if model_type not in CONFIG_MAPPING and "auto_map" in stored and not use_code:
        return UnsupportedModelError(
            f"{files.name} is defined by code in its checkpoint, since transformers {transformers.__version__} has no "
            f"{model_type}. Read that code, then set trust_remote_code."
        )
    if model_type and model_type not in CONFIG_MAPPING and "auto_map" not in stored:
        return CheckpointError(
            f"transformers {transformers.__version__} does not know {model_type}, the type of {files.name}. "
            "Upgrade it. If the model is your own, name the file that registers its classes under `plugins`."
        )
    remedy = ""
    if _release(written_by := stored.get("transformers_version")) > _release(transformers.__version__):
        remedy = f"\nIt was written by transformers {written_by}, and this is {transformers.__version__}. Upgrade it."
    return CheckpointError(f"transformers cannot read the config.json of {files.name}: {error}{remedy}")


def _release(version: object) -> list[int]:
    """The major and the minor number."""
    return [int(number) for number in re.findall(r"\d+", str(version))[:2]]
