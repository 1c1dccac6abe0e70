"""Expand the MXFP4 experts of a checkpoint such as gpt-oss's. A weight is stored as NAME_blocks and NAME_scales."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from autodeploy.errors import CheckpointError

log = logging.getLogger("autodeploy")

_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # of a code's low three bits; the fourth is the sign
_BLOCK_BYTES = 16


def give_notice(config: Any) -> None:
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        log.warning("This MXFP4 model runs dequantised, so its experts take about 4x their size on disk in 16 bits.")


def packed_weights(keys: Collection[str]) -> set[str]:
    names = {key.removesuffix("_blocks") for key in keys if key.endswith("_blocks")}
    return {name for name in names if f"{name}_scales" in keys}


def dequantize(name: str, blocks: Tensor, scales: Tensor) -> Tensor:
    """The weight as [experts, inputs, outputs] in bfloat16, which holds it exactly.

    blocks: [experts, outputs, groups, 16] bytes of two codes each, the first in the low bits.
    scales: [experts, outputs, groups] powers of two.
    """
    if (
        scales.ndim != 3
        or blocks.shape != (*scales.shape, _BLOCK_BYTES)
        or {blocks.dtype, scales.dtype} != {torch.uint8}
    ):
        raise CheckpointError(
            f"{name} is not MXFP4: its blocks are {blocks.dtype} {list(blocks.shape)} and its scales "
            f"{scales.dtype} {list(scales.shape)}. Download the weights again."
        )
    codes = torch.tensor([sign * magnitude for sign in (1, -1) for magnitude in _MAGNITUDES], device=blocks.device)
    by_byte = torch.cartesian_prod(codes, codes).flip(1)
    weight = blocks.new_empty((*blocks.shape, 2), dtype=torch.bfloat16)
    for expert, packed in enumerate(blocks):  # one at a time, since the intermediates are far larger than the result
        weight[expert] = by_byte[packed.int()] * scales[expert].view(torch.float8_e8m0fnu).float()[..., None, None]
    return weight.flatten(2).transpose(1, 2)
