"""What only the weights can tell about a model, where its config is silent or mistaken."""

import logging
from collections import Counter, defaultdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from autodeploy.errors import CheckpointError
from autodeploy.model.checkpoint import Checkpoint
from autodeploy.model.files import ModelFiles

log = logging.getLogger("autodeploy")

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def stored_dtype(config: PreTrainedConfig, files: ModelFiles, has_weights: bool) -> torch.dtype:
    """The config's dtype or else, as in transformers, that of the weights."""
    stated = config.dtype or config.get_text_config().dtype
    if isinstance(stated, torch.dtype):
        return stated
    if getattr(config, "quantization_config", None):
        return torch.bfloat16
    try:
        sizes = _sizes_by_dtype(files) if has_weights else {}
    except (CheckpointError, SafetensorError):
        sizes = {}  # A plan needs no weights, and loading says what is wrong with them.
    return _DTYPES[max(_DTYPES, key=lambda name: sizes.get(name, 0))]


def _sizes_by_dtype(files: ModelFiles) -> dict[str, int]:
    if not files.local_weights() and (counted := files.count_on_the_hub()):
        return counted
    sizes: Counter[str] = Counter()
    for path in files.weights():
        with safe_open(path, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118
                tensor = file.get_slice(key)
                sizes[tensor.get_dtype()] += torch.Size(tensor.get_shape()).numel()
    return sizes


def tied_but_different(model: PreTrainedModel, paths: list[Path]) -> list[str]:
    """The weights that the model ties to an earlier one, although the files hold other values for them."""
    names_by_weight = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_weight[parameter].append(name)
    groups = [names for names in names_by_weight.values() if len(names) > 1]
    if not groups or not paths:
        return []
    checkpoint = Checkpoint(model, paths, torch.device("cpu"))
    keys = checkpoint.keys_by_name()
    different = []
    for names in groups:
        stored = [name for name in names if name in keys]
        if len(stored) > 1:
            first = checkpoint.mapped(keys[stored[0]][0])
            different += [name for name in stored[1:] if not _equal(first, checkpoint.mapped(keys[name][0]))]
    return different


def untie(model: PreTrainedModel, names: list[str]) -> None:
    """Give each its own stand-in, so that both matrices are loaded, as in transformers."""
    for name in names:
        log.warning(
            "The config ties %s to another weight, but the files hold its own values, which are used. "
            "Set tie_word_embeddings to false in config.json.",
            name,
        )
        owner, _, attribute = name.rpartition(".")
        tied = model.get_parameter(name)
        own = torch.zeros((), dtype=tied.dtype).expand(tied.shape) if tied.ndim > 1 else tied.data.clone()
        setattr(model.get_submodule(owner), attribute, nn.Parameter(own, requires_grad=False))


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first, second.to(first.dtype))
