"""Read the files in which sentence-transformers describes what follows the transformer."""

from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from autodeploy.errors import CheckpointError, UnsupportedModelError
from autodeploy.model.files import ModelFiles
from autodeploy.model.readout.readout import Readout, activation

# Both file formats: one names the mode, the older one has a flag for each.
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last"}
_SETTINGS = "config_sentence_transformers.json"
_UNSUPPORTED_KEYS = ("processing_kwargs", "query_length", "document_length", "query_expansion")


def sentence_readout(files: ModelFiles, device: torch.device) -> Readout:
    """Without those files it is the mean, as in sentence-transformers."""
    modules = files.read_json("modules.json", list)
    if not all(isinstance(module, dict) and {"type", "path"} <= module.keys() for module in modules):
        raise CheckpointError(f"A module in the modules.json of {files.name} lacks its type or path. Repair the file.")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    normalize = kinds[-1:] == ["Normalize"]
    dense = modules[2 : len(modules) - normalize]
    if modules and (kinds != ["Transformer", "Pooling"] + ["Dense"] * len(dense) + ["Normalize"] * normalize):
        raise _unsupported(files, f"the modules {', '.join(kinds)}")
    pooling = files.read_json(f"{modules[1]['path']}/config.json") if modules else {"pooling_mode": "mean"}
    head = nn.Sequential(*(_dense(files, module["path"]) for module in dense)).requires_grad_(False).to(device)
    readout = with_saved_settings(Readout(_pooling(files, pooling), head, normalize), files)
    if readout.prefix and not pooling.get("include_prompt", True):
        raise _unsupported(files, "a default prompt that pooling leaves out")
    return readout


def with_saved_settings(readout: Readout, files: ModelFiles) -> Readout:
    """Add what embedding models and rerankers both may store: how text is prepared, and results are cut."""
    text, settings = files.read_json("sentence_bert_config.json"), files.read_json(_SETTINGS)
    if "message" in (text.get("modality_config") or {}):
        raise _unsupported(files, "a chat template for its inputs")
    if others := [key for key in _UNSUPPORTED_KEYS if text.get(key)]:
        raise _unsupported(files, ", ".join(others))
    return replace(
        readout,
        max_len=text.get("max_seq_length"),
        prefix=(settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or "",
        lower_case=bool(text.get("do_lower_case")),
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
        raise _unsupported(files, f"the pooling {' + '.join(modes) or 'file missing'}")
    return _POOLINGS[modes[0]]


def _dense(files: ModelFiles, path: str) -> nn.Module:
    config = files.read_json(f"{path}/config.json")
    if config.get("use_residual") or config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise _unsupported(files, "a dense layer with a residual or another input")
    [file] = files.fetch([f"{path}/model.safetensors"], "Save the model again with safe_serialization.")
    try:
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        linear.load_state_dict({key.removeprefix("linear."): tensor for key, tensor in load_file(file).items()})
    except (KeyError, RuntimeError, SafetensorError) as error:
        raise CheckpointError(f"The dense layer in {file.parent} is damaged ({error}). Download it again.") from error
    return nn.Sequential(linear, activation(config.get("activation_function", "torch.nn.Tanh")))


def _unsupported(files: ModelFiles, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The sentence-transformers pipeline of {files.name} has {what}, which is not supported. "
        "Run it with sentence-transformers instead."
    )
