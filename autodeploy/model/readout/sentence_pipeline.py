"""Read the files in which sentence-transformers describes what follows the transformer."""

import re
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from autodeploy.errors import CheckpointError
from autodeploy.model.files import ModelFiles
from autodeploy.model.readout.readout import Readout, activation
from autodeploy.model.readout.sentence_settings import sentence_settings, unsupported

# Both file formats: one names the mode, the older one has a flag for each.
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last"}
_SETTINGS = "config_sentence_transformers.json"
_EMBEDDING = "sentence_embedding"


def sentence_readout(files: ModelFiles, device: torch.device) -> Readout:
    """Without those files it is the mean, as in sentence-transformers."""
    kinds, paths = _modules(files)
    if not kinds:
        return with_saved_settings(Readout("mean", nn.Identity()), files)
    normalize = kinds[-1] == "Normalize"
    dense_paths = paths[2 : len(paths) - normalize]
    if kinds != ["Transformer", "Pooling"] + ["Dense"] * len(dense_paths) + ["Normalize"] * normalize:
        raise unsupported(files, f"the modules {', '.join(kinds)}")
    pooling = files.read_json(f"{paths[1]}/config.json")
    outputs = [files.read_json(f"{path}/config.json").get("module_output_name") or _EMBEDDING for path in dense_paths]
    gives_scores = outputs[-1:] == ["scores"] and not normalize
    if set(outputs[: len(outputs) - gives_scores]) - {_EMBEDDING}:
        raise unsupported(files, f"dense layers that write {', '.join(outputs)}")
    head = nn.Sequential(*(_dense(files, path) for path in dense_paths)).requires_grad_(False).to(device)
    readout = with_saved_settings(Readout(_pooling(files, pooling), head, normalize, gives_scores=gives_scores), files)
    if readout.prefix and not pooling.get("include_prompt", True):
        raise unsupported(files, "a default prompt that pooling leaves out")
    return readout


def classifier_pipeline(readout: Readout, files: ModelFiles) -> Readout:
    """A classifier has its own head, so no module may follow it."""
    kinds, _ = _modules(files)
    if kinds[1:]:
        raise unsupported(files, f"the modules {', '.join(kinds)}")
    return with_saved_settings(readout, files)


def _modules(files: ModelFiles) -> tuple[list[str], list[str]]:
    """Their kinds and their folders. Somebody else's class keeps its whole name, whatever it calls itself."""
    modules = files.read_json("modules.json", list)
    if not all(isinstance(module, dict) and {"type", "path"} <= module.keys() for module in modules):
        raise CheckpointError(f"A module in the modules.json of {files.name} lacks its type or path. Repair the file.")
    if modules and modules[0]["path"] not in ("", "."):
        raise unsupported(files, f"its transformer in the folder {modules[0]['path']}")
    kinds = [re.sub(r"^sentence_transformers\.(.*\.)?", "", module["type"]) for module in modules]
    return kinds, [module["path"] for module in modules]


def with_saved_settings(readout: Readout, files: ModelFiles) -> Readout:
    """Add what embedding models and rerankers both may store: how text is prepared, and results are cut."""
    text = sentence_settings(files)
    settings = files.read_json(_SETTINGS)
    return replace(
        readout,
        max_len=text.max_len,
        prefix=(settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or "",
        lower_case=text.lower_case,
        dimensions=settings.get("truncate_dim"),
    )


def score_activation(files: ModelFiles, config: Any) -> nn.Module:
    """What a CrossEncoder applies to a reranker's one logit. Each generation of the format names it elsewhere."""
    return activation(
        files.read_json(_SETTINGS).get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "torch.nn.Sigmoid"
    )


def _pooling(files: ModelFiles, config: dict[str, Any]) -> str:
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    named = config.get("pooling_mode") or flags
    modes = [named] if isinstance(named, str) else named
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise unsupported(files, f"the pooling {' + '.join(modes) or 'file missing'}")
    return _POOLINGS[modes[0]]


def _dense(files: ModelFiles, path: str) -> nn.Module:
    config = files.read_json(f"{path}/config.json")
    if config.get("use_residual") or config.get("module_input_name", _EMBEDDING) != _EMBEDDING:
        raise unsupported(files, "a dense layer with a residual or another input")
    [file] = files.fetch([f"{path}/model.safetensors"], "Save the model again with safe_serialization.")
    try:
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        linear.load_state_dict({key.removeprefix("linear."): tensor for key, tensor in load_file(file).items()})
    except (KeyError, RuntimeError, SafetensorError) as error:
        raise CheckpointError(f"The dense layer in {file.parent} is damaged ({error}). Download it again.") from error
    return nn.Sequential(linear, activation(config.get("activation_function", "torch.nn.Tanh")))
