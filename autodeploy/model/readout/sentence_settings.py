"""Read the settings of sentence-transformers' first module, which holds the transformer and its tokenizer.

We are the reader of this file, so a key that could change results is either followed or refused.
"""

from dataclasses import dataclass, field
from typing import Any

from autodeploy.errors import UnsupportedModelError
from autodeploy.model.files import ModelFiles

# sentence-transformers reads the first of these that has anything in it.
_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_HARMLESS = {"backend", "cache_dir", "unpad_inputs"}
# These say where files come from, or how fast a model runs.
_LOADING = {"trust_remote_code", "revision", "token", "cache_dir", "local_files_only", "subfolder", "use_fast"}
_RUNNING = {"attn_implementation", "dtype", "torch_dtype", "device_map", "add_pooling_layer", "use_safetensors"}
_TASKS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}


@dataclass(frozen=True)
class SentenceSettings:
    max_len: int | None = None
    lower_case: bool = False
    tokenizer_options: dict[str, Any] = field(default_factory=dict)
    config_overrides: dict[str, Any] = field(default_factory=dict)


def sentence_settings(files: ModelFiles) -> SentenceSettings:
    if not (files.folder / "modules.json").exists():
        return SentenceSettings()
    stored: dict[str, Any] = next(filter(None, map(files.read_json, _FILES)), {})
    tokenizer_options = _keywords(stored, "tokenizer_args", "processor_kwargs")
    config_overrides = _keywords(stored, "config_args", "config_kwargs")
    if model_options := _keywords(stored, "model_args", "model_kwargs").keys() - _RUNNING:
        raise unsupported(files, f"the model arguments {', '.join(sorted(model_options))}")
    _check_output(files, stored)
    max_len = stored.pop("max_seq_length", None)
    lower_case = bool(stored.pop("do_lower_case", False))
    if others := [key for key, item in stored.items() if item and key not in _HARMLESS]:
        raise unsupported(files, ", ".join(others))
    max_len = tokenizer_options.get("model_max_length", max_len)
    return SentenceSettings(max_len, lower_case, tokenizer_options, config_overrides)


def _keywords(stored: dict[str, Any], old_name: str, name: str) -> dict[str, Any]:
    """Takes them out of `stored`. The old name wins, as in sentence-transformers."""
    current = stored.pop(name, None)
    given = stored.pop(old_name, current) or {}
    return {key: item for key, item in given.items() if key not in _LOADING}


def _check_output(files: ModelFiles, stored: dict[str, Any]) -> None:
    task = stored.pop("transformer_task", "feature-extraction")
    modalities = stored.pop("modality_config", None) or {}
    stored.pop("module_output_name", None)
    if "message" in modalities:
        raise unsupported(files, "a chat template for its inputs")
    if task not in _TASKS:
        raise unsupported(files, f"the task {task}")
    usual = {"method": "forward", "method_output_name": _TASKS[task]}
    if not usual.items() <= modalities.get("text", usual).items():
        raise unsupported(files, f"a transformer that gives {modalities['text']}")


def unsupported(files: ModelFiles, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The sentence-transformers pipeline of {files.name} has {what}, which is not supported. "
        "Run it with sentence-transformers instead."
    )
