"""Hopper's matmul for the batches of a decode step, in half precision or FP8."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.activation import ACTIVATION_NUMBERS
from autodeploy.custom_ops.kernel import current_gpu, kernel
from autodeploy.custom_ops.tensor_map import PANEL, tensor_map
from autodeploy.custom_ops.vectors import VECTOR, ceil_div, next_power_of_two

MAX_ROWS = 256
_MAX_STAGES = 16  # see csrc/tiled_linear.cu
_LAG_STAGES = 6  # a shorter ring cannot spare one
# Past so many rows FP8 does not wait for memory, and a head start of more stages only slows the kernel before it.
_BUSY_ROWS, _EARLY_STAGES = 160, 2
_SPLIT_PANELS = 96  # a shorter row saves less than adding up across blocks costs


class Tiling(NamedTuple):
    tokens: int
    consumers: int
    split: int = 1
    blocks: int = 1  # on each multiprocessor

    def launch(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: str = "identity",
        scales: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """x: [rows, width]. A weight with twice as many rows as `out` has columns is gated.

        FP8 codes come with `scales`: those of x, and of the weight.
        """
        outputs, channels = out.shape[-1], 64 * self.consumers
        height = self.height(len(x))
        room = current_gpu().shared_memory // self.blocks - 3072  # for the block's static share and the driver's
        stages, fewest = (min(_MAX_STAGES, room // ((channels + rows) * PANEL)) for rows in (height, self.tokens))
        early = min(stages, _EARLY_STAGES) if scales and len(x) > _BUSY_ROWS else stages
        shape = {"TOKENS": self.tokens, "CONSUMERS": self.consumers, "SPLIT": self.split, "LAG": fewest >= _LAG_STAGES}
        epilogue = {"ACTIVATION": ACTIVATION_NUMBERS[activation], "GATED": len(weight) > outputs}
        kernel("tiled_linear", BF16=out.dtype == torch.bfloat16, FP8=bool(scales), **shape, **epilogue).launch(
            (self.split, ceil_div(len(x), height), ceil_div(len(weight), channels)),
            128 * self.consumers + 32,
            *(tensor_map(x, height), tensor_map(weight, 64), out, bias, *(scales or (None, None))),
            *(len(x), outputs, _panels(weight), height, stages, early),
            shared=max(stages * (channels + height) * PANEL, 4 * height * (channels + 4)),
        )

    def height(self, rows: int) -> int:
        """Rows are spread evenly over the tiles: the copy engine makes zeros more slowly than it reads."""
        step = 32 if self.tokens > 128 else 16
        return step * ceil_div(max(ceil_div(rows, ceil_div(rows, self.tokens)), self.tokens // 2 + 1), step)


_TALL_AND_SPLIT = Tiling(256, 1, 2)


def tiling_for(rows: int, weight: Tensor, gated: bool) -> Tiling | None:
    """None where the kernel cannot run, or cuBLAS is faster."""
    if current_gpu().capability != 90 or not 0 < rows <= MAX_ROWS or len(weight) % VECTOR:
        return None
    # Choosing by the next power of two means that warming up on those has compiled all there is.
    tiling = _best(max(16, next_power_of_two(rows)), weight, gated)
    if gated or weight.itemsize == 1:  # cuBLAS needs another kernel, or has no small tiles
        return tiling
    if rows > 128:
        return tiling if tiling == _TALL_AND_SPLIT else None
    return None if rows > 64 and tiling.blocks > 1 else tiling  # so many channels are a logits head


def _best(rows: int, weight: Tensor, gated: bool) -> Tiling:
    """The smallest tiles of which each multiprocessor gets at most one, or else the largest."""
    options = [Tiling(64, 2), Tiling(128, 2)] if gated else [Tiling(64, 1), Tiling(128, 1), Tiling(128, 2)]
    if not gated and _panels(weight) >= _SPLIT_PANELS:
        options = [Tiling(64, 1, 4), Tiling(64, 1, 2), Tiling(128, 1, 2), _TALL_AND_SPLIT, *options]
    for option in options:
        tokens = min(option.tokens, rows)
        count = rows // tokens * ceil_div(len(weight), 64 * option.consumers) * option.split
        # A cluster must lie in one group of multiprocessors, so those of four cannot fill the GPU.
        if count <= current_gpu().multiprocessors * (0.75 if option.split == 4 else 1):
            return option._replace(tokens=tokens)
    return Tiling(rows, 2, blocks=2 if rows <= 128 else 1)


def _panels(weight: Tensor) -> int:
    return ceil_div(weight.shape[1] * weight.itemsize, PANEL)
