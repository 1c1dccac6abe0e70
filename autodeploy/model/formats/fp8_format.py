"""FP8 checkpoints: compressed-tensors, and the `fp8` method of DeepSeek, Qwen and others.

Both store a weight as e4m3 codes under its own key, and beside it one scale for all of it, each row or each block.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autodeploy.errors import CheckpointError, UnsupportedModelError

SCALE_SUFFIXES = "_scale_inv", "_scale"  # both multiply the codes

_CONTAINERS = None, "float-quantized", "naive-quantized", "mixed-precision"  # the last leaves it to each group


@dataclass(frozen=True)
class Fp8Format:
    block: tuple[int, int] | None  # the rows and columns that share a scale
    static: bool  # some activations have stored scales
    weights_only: bool
    kv_scales: bool
    covers: Callable[[set[str]], bool]  # given a module's names, and those of its classes

    def dequantize(self, key: str, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        grid = scales.reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))
        blocks = ((1,) * codes.ndim + (self.block or ()))[-codes.ndim :]
        counts = [(1, -(-size // block)) for size, block in zip(codes.shape, blocks, strict=True)]
        if not 2 <= codes.ndim == grid.ndim or any(n not in fit for n, fit in zip(grid.shape, counts, strict=True)):
            raise CheckpointError(
                f"{key} is {list(codes.shape)}, which its scales of {list(scales.shape)} do not fit. "
                "Check quantization_config in config.json, or download the weights again."
            )
        weight = torch.empty_like(codes, dtype=dtype)
        grid = grid.expand(*codes.shape[:-2], -1, -1)
        # One expert at a time, since the intermediates are far larger than the result.
        for matrix, its_codes, factors in zip(*(t[None].flatten(0, -3) for t in (weight, codes, grid)), strict=True):
            for axis, block in enumerate(self.block or ()):
                if factors.shape[axis] > 1:
                    factors = factors.repeat_interleave(block, axis).narrow(axis, 0, matrix.shape[axis])
            matrix.copy_(its_codes.float().mul_(factors))
        return weight


def read_format(config: dict[str, Any]) -> Fp8Format | None:
    """From config.json. None if the checkpoint is not FP8 but can be loaded, and an error if it cannot."""
    quantization = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not quantization:
        return None
    method = quantization.get("quant_method", "an unnamed method")
    if method == "mxfp4":
        return None
    if method not in ("fp8", "compressed-tensors"):
        raise _refusal(method)
    try:
        return _plain(quantization) if method == "fp8" else _compressed_tensors(quantization)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise CheckpointError(
            f"The quantization_config is not valid for {method} ({error!r}). Download config.json again."
        ) from error


def _plain(config: dict[str, Any]) -> Fp8Format:
    for key, supported in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if config.get(key) not in (None, supported):
            raise _refusal(f"fp8 whose {key} is {config[key]}")
    skipped = [*(config.get("modules_to_not_convert") or ()), *(config.get("ignored_layers") or ())]
    patterns = [re.compile(rf"(^|\.)({entry.strip('.')})(\.|$)") for entry in skipped]
    return Fp8Format(
        _block(config.get("weight_block_size")),
        static=config.get("activation_scheme") == "static",
        weights_only=False,
        kv_scales=bool(config.get("kv_cache_scheme")),
        covers=lambda names: not any(pattern.search(name) for pattern in patterns for name in names),
    )


def _compressed_tensors(config: dict[str, Any]) -> Fp8Format:
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    inputs = [group["input_activations"] for group in groups if group.get("input_activations")]
    for values in (*(group["weights"] for group in groups), *inputs):
        if (values["type"], values["num_bits"], values.get("symmetric", True)) != ("float", 8, True):
            kind = f"{values['type']}{values['num_bits']}"
            raise _refusal(f"compressed-tensors in {kind if values.get('symmetric', True) else f'asymmetric {kind}'}")
    for container in (each.get("format") for each in (config, *groups)):
        if container not in _CONTAINERS:
            raise _refusal(f"compressed-tensors in the format {container}")
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refusal("compressed-tensors with a transform_config or a sparsity_config")
    blocks = {_block(group["weights"].get("block_structure")) for group in groups}
    if len(blocks) != 1 or any(group["weights"].get("group_size") not in (None, -1) for group in groups):
        raise _refusal("compressed-tensors without one kind of weight scale: per tensor, channel or block")
    targeted = _matcher([target for group in groups for target in group["targets"]])
    ignored = _matcher(config.get("ignore") or [])
    return Fp8Format(
        blocks.pop(),
        static=any(not values.get("dynamic") for values in inputs),
        weights_only=len(inputs) < len(groups),
        kv_scales=bool(config.get("kv_cache_scheme")),
        covers=lambda names: targeted(names) and not ignored(names),
    )


def _matcher(entries: list[str]) -> Callable[[set[str]], bool]:
    patterns = [re.compile(entry.removeprefix("re:")) for entry in entries if entry.startswith("re:")]
    return lambda names: not names.isdisjoint(entries) or any(p.match(name) for p in patterns for name in names)


def _block(sizes: list[int] | None) -> tuple[int, int] | None:
    if not sizes:
        return None
    rows, columns = map(int, sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"a block of {sizes}")
    return rows, columns


def _refusal(what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"This model is quantized with {what}, which cannot be loaded. Use its FP8 or unquantized checkpoint."
    )
