"""Find a model's generation settings where transformers does, and lay the user's over them."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from transformers import PreTrainedConfig

from autodeploy.configs.schema import Config
from autodeploy.core.generation_config import KEYS
from autodeploy.errors import ConfigError
from autodeploy.model.files import ModelFiles

_FILE = "generation_config.json"
# transformers 4 wrote its own defaults into some configs. They are not the model's choice.
_WRITTEN_DEFAULTS = {"do_sample": False, "top_k": 50}


def read_generation_config(files: ModelFiles, model_config: PreTrainedConfig, config: Config) -> dict[str, Any]:
    """The keys that bear on generation, and have a value."""
    parts = model_config, model_config.get_text_config(decoder=True)
    ends = [getattr(part, "eos_token_id", None) for part in parts]
    values = {"eos_token_id": next((end for end in ends if end is not None), None)}
    values |= _given(files.read_json(_FILE)) if (files.folder / _FILE).exists() else _from_model_config(files)
    if config.generation_config == "neutral":
        values = {"eos_token_id": values["eos_token_id"]}
    values |= {key: value for key, value in config.model_kwargs.items() if key in KEYS}
    for key in config.override_generation_config.keys() - KEYS:
        nearest = get_close_matches(key, KEYS, n=1, cutoff=0)[0]
        where = config.origin(f"override_generation_config.{key}")
        raise ConfigError(
            f"{where}: override_generation_config has {key}, which is not read. The nearest is {nearest}."
        )
    return _given(values | config.override_generation_config)


def _from_model_config(files: ModelFiles) -> dict[str, Any]:
    """The file is read, since transformers drops these keys from the config that it loads."""
    stored = files.read_json("config.json")
    text = stored.get("text_config")
    values = _given(text if isinstance(text, dict) else {}) | _given(stored)
    return {key: value for key, value in values.items() if _WRITTEN_DEFAULTS.get(key) != value}


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in KEYS and value is not None}
