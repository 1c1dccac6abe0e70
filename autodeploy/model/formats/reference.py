"""A quantised checkpoint as a plain transformers model, for `check` to compare a deployment with.

So that no fault can be common to both, this shares nothing with the loader. It tells formats apart by their tensors,
spells out each value's formula, and leaves the names to transformers.
"""

import copy
import itertools
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors
from transformers.pytorch_utils import Conv1D

from autodeploy.model.files import ModelFiles

Stored = dict[str, Tensor]

_NOT_WEIGHTS = "input_scale", "input_global_scale", "input_zero_point", "activation_scale", "qscale_act", "g_idx"
_OTHER_SCALES = {"_scale_inv": "", ".scale": ".weight", ".qscale_weight": ".weight"}


def expanded_model(auto_class: Any, config: PreTrainedConfig, files: ModelFiles, options: dict[str, Any]) -> Any:
    config = copy.deepcopy(config)
    settings: dict[str, Any] = {}
    for part in (config.get_text_config(), config):
        settings = vars(part).pop("quantization_config", None) or settings
    with torch.device("meta"):
        skeleton: PreTrainedModel = auto_class.from_config(config, **options)
    has_conv1d = any(isinstance(module, Conv1D) for module in skeleton.modules())

    stored = {key: tensor for path in files.weights() for key, tensor in load_file(path).items()}
    for (ending, own), key in itertools.product(_OTHER_SCALES.items(), list(stored)):
        name = key.removesuffix(ending) + own
        if key.endswith(ending) and name in stored and stored[name].itemsize == 1:
            stored[f"{name}_scale"] = stored.pop(key)
    plain = {}
    for key in sorted(stored):
        if key.endswith(".qweight"):
            weight = _gptq_or_awq(stored, key.removesuffix("qweight"), settings)
            plain[key.replace("qweight", "weight")] = (weight if has_conv1d else weight.T).to(options["dtype"])
        elif key.endswith("_blocks") and (name := key.removesuffix("_blocks")) + "_scales" in stored:
            plain[name] = convert_moe_packed_tensors(stored.pop(key), stored.pop(f"{name}_scales"))
        elif key.endswith("_packed"):
            name = key.removesuffix("_packed")
            expand = _fp4 if stored[key].dtype == torch.uint8 else _packed_integers
            plain[name] = expand(stored.pop(key), stored, name).to(options["dtype"])
        elif f"{key}_scale" in stored and not stored[key].is_floating_point():
            plain[key] = _fp4(stored.pop(key), stored, key).to(options["dtype"])
        elif key in stored and stored[key].dtype == torch.float8_e4m3fn and "_scale" not in key:
            plain[key] = _fp8(stored, key, settings).to(options["dtype"])
    plain |= {key: tensor for key, tensor in stored.items() if not key.endswith(_NOT_WEIGHTS)}
    return type(skeleton).from_pretrained(None, config=config, state_dict=plain, **options)


def _fields(words: Tensor, bits: int) -> Tensor:
    """The integers in each word, from its low bits up, along the last axis."""
    shifts = torch.arange(0, 8 * words.itemsize, bits)
    return ((words[..., None].int() >> shifts.int()) & (2**bits - 1)).flatten(-2)


def _spread(by_group: Tensor, size: int, axis: int, group: int | None = None) -> Tensor:
    """A value for each of `size` entries. By default the group is the divisor or the power of two that fits."""
    count = by_group.shape[axis]
    group = group or (size // count if size % count == 0 else 1 << (size // count).bit_length())
    return by_group.index_select(axis, (torch.arange(size) // group).clamp(max=count - 1))


def _as_floats(scales: Tensor) -> Tensor:
    return 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


def _gptq_or_awq(stored: Stored, module: str, settings: dict[str, Any]) -> Tensor:
    """[inputs, outputs]"""
    words, zero_words, scales = (stored.pop(module + name) for name in ("qweight", "qzeros", "scales"))
    bits = 32 * zero_words.shape[1] // scales.shape[1]
    if words.shape[1] == scales.shape[1]:
        codes = _fields(words.T, bits).T
        if (settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2":
            zero_words = zero_words.long() + sum(1 << shift for shift in range(0, 32, bits))
        zeros = _fields(zero_words.int(), bits)
    else:
        outputs = torch.arange(scales.shape[1])
        nibbles = outputs // 8 * 8 + outputs % 8 // 2 + outputs % 2 * 4
        codes = _fields(words, bits)[:, nibbles]
        zeros = _fields(zero_words, bits)[:, nibbles]
    if (order := stored.get(f"{module}g_idx")) is not None:
        return (codes - zeros[order.long()]) * scales[order.long()].float()
    return (codes - _spread(zeros, len(codes), 0)) * _spread(scales.float(), len(codes), 0)


def _packed_integers(words: Tensor, stored: Stored, name: str) -> Tensor:
    *_, outputs, inputs = stored.pop(f"{name}_shape").tolist()
    bits = 4 if words.shape[-1] == -(-inputs // 8) else 8
    weight = _fields(words, bits)[..., :inputs] - 2 ** (bits - 1)
    if (zeros := stored.pop(f"{name}_zero_point", None)) is not None:
        if zeros.dtype == torch.int32:
            zeros = _fields(zeros.mT, bits).mT[..., :outputs, :] - 2 ** (bits - 1)
        weight = weight - _spread(zeros, inputs, -1)
    return weight * _spread(stored.pop(f"{name}_scale").float(), inputs, -1)


def _fp4(pairs: Tensor, stored: Stored, name: str) -> Tensor:
    weight = torch.tensor(FP4_VALUES)[_fields(pairs, 4)]
    weight = weight * _spread(_as_floats(stored.pop(f"{name}_scale")), weight.shape[-1], -1)
    return weight * stored.pop(f"{name}_scale_2", 1) / stored.pop(f"{name}_global_scale", 1)


def _fp8(stored: Stored, name: str, settings: dict[str, Any]) -> Tensor:
    weight = stored.pop(name).float()
    stored.pop(f"{name}_zero_point", None)
    scales = _as_floats(stored.pop(f"{name}_scale"))
    if scales.ndim == weight.ndim + 2:
        scales = scales.squeeze((-3, -1))
    scales = scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
    groups = [group["weights"] for group in (settings.get("config_groups") or {}).values()]
    blocks = [settings.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
    by_row = scales.shape[-2:] == (weight.shape[-2], 1)
    rows, columns = (None, None) if by_row else next(filter(None, blocks), (None, None))
    return weight * _spread(_spread(scales, weight.shape[-2], -2, rows), weight.shape[-1], -1, columns)
