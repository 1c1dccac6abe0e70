"""Quantise a model with the compressed-tensors library, rounding each weight to its nearest code."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel


def preset(name: str, targets: Sequence[str] = ("Linear",), **weights: object) -> QuantizationScheme:
    """One of the library's schemes, with other settings for its weights."""
    scheme = preset_name_to_scheme(name, list(targets))
    scheme.weights = scheme.weights.model_copy(update=weights)
    return scheme


@torch.no_grad()
def write(
    model: PreTrainedModel, folder: Path, schemes: Sequence[QuantizationScheme], ignore: Sequence[str] = ("lm_head",)
) -> None:
    groups = {f"group_{number}": scheme for number, scheme in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            set_scales(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))


def set_scales(module: torch.nn.Linear) -> None:
    """Static activation scales are left uncalibrated, at 1."""
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).fill_(1)
    settings = module.quantization_scheme.weights
    weight = module.weight
    sharing = weight.shape if settings.strategy == "tensor" else (1, settings.group_size or weight.shape[1])
    block = settings.block_structure or sharing
    largest = F.max_pool2d(weight[None], block, ceil_mode=True)[0]
    least = -F.max_pool2d(-weight[None], block, ceil_mode=True)[0]
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(least, largest, settings, global_scale)
    module.weight_scale.copy_(scales.view_as(module.weight_scale))
    if not settings.symmetric:
        module.weight_zero_point.copy_(zeros.view_as(module.weight_zero_point))


def convert(model: str, folder: Path, scheme: QuantizationScheme) -> None:
    """From a hub id or a folder to a whole checkpoint, with its tokenizer."""
    write(AutoModelForCausalLM.from_pretrained(model), folder, [scheme])
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
