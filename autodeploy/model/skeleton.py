"""Build the transformers model without its weights."""

import difflib
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig

from autodeploy.errors import CheckpointError, ConfigError, UnsupportedModelError
from autodeploy.model.files import ModelFiles
from autodeploy.model.task import Task


def read_config(files: ModelFiles, overrides: dict[str, Any], trust_remote_code: bool) -> Any:
    """The transformers config, with `overrides` merged in before it derives anything from them."""
    stored = files.read_json("config.json")
    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "auto_map" in stored and not trust_remote_code:
            raise UnsupportedModelError(
                f"{files.name} is defined by code in its checkpoint. Read that code, then set trust_remote_code."
            ) from error
        raise CheckpointError(f"transformers cannot read the config.json of {files.name}: {error}") from error
    if not overrides:
        return config
    known = {*stored, *config.to_dict(), *config.attribute_map}
    for key in overrides.keys() - known:
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
        raise ConfigError(f"model_kwargs.{key} is not in the config of {files.name}. Did you mean {nearest}?")
    merged = _merge(stored, {config.attribute_map.get(key, key): item for key, item in overrides.items()})
    if "num_hidden_layers" in overrides and "layer_types" not in overrides and merged.get("layer_types"):
        merged["layer_types"] = merged["layer_types"][: overrides["num_hidden_layers"]]
    try:
        return type(config).from_dict(merged)
    except Exception as error:
        raise ConfigError(f"transformers rejects these model_kwargs: {error}") from error


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = {
        k: _merge(base[k], v) for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)
    }
    return base | changes | nested


def build_skeleton(config: Any, task: Task, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """The model with real buffers and vectors, but with matrices that take no memory.

    Building all of it on the meta device would lose buffers that no checkpoint holds, such as rope's frequencies.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"), False) if parameter.ndim > 1 and not parameter.is_meta else None

    try:
        with register_module_parameter_registration_hook(to_meta), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = task.value.from_config(
                config, dtype=dtype, attn_implementation="eager", trust_remote_code=trust_remote_code
            )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedModelError(
            f"transformers cannot build {config.model_type} with {task.value.__name__}: {cause}"
        ) from error

    kept_precise = model._get_dtype_plan(dtype)  # from_pretrained follows it, and from_config does not
    stand_ins: dict[Tensor, Tensor] = {}  # tied weights stay one object
    stored = model.state_dict().keys()
    buffers = [(name, buffer) for name, buffer in model.named_buffers(remove_duplicate=False) if name in stored]
    for name, tensor in [*model.named_parameters(remove_duplicate=False), *buffers]:
        wanted = next((to for pattern, to in kept_precise.items() if re.search(pattern, name)), tensor.dtype)
        data = torch.zeros((), dtype=wanted).expand(tensor.shape) if tensor.is_meta else tensor.data.to(wanted)
        stand_in = nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, stand_ins.setdefault(tensor, stand_in))
    return model.eval()
