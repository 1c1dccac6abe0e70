"""Hopper's matmul for the batches of a decode step, in half precision or FP8, and for gated layers of any batch."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.tensor_map import PANEL, tensor_map
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div, next_power_of_two
from autodeploy.custom_ops.linear.activation import ACTIVATION_NUMBERS

MAX_ROWS = 256  # of a tile
_MAX_STAGES = 16  # This must equal tiled_linear.cu's.
_STATIC_BYTES = 2048  # The kernel declares this much shared memory itself.
_NEIGHBOUR_BYTES = 2048  # This much shared memory is left free, so that the next kernel can start early.
# A block that takes several tiles is slower with a ring that is longer than both of these.
_STREAM_BYTES = 168 * 1024
_STREAM_STAGES = 5
_CUBLAS_BYTES = 20_000_000  # past 128 rows, cuBLAS is as fast on a larger matrix in half precision


class LinearArguments(ctypes.Structure):
    """`Linear` of tiled_linear.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("bias", "x_scales", "weight_scales")),
        *((name, ctypes.c_int) for name in ("rows", "outputs", "panels", "token_tiles", "output_tiles")),
        *((name, ctypes.c_int) for name in ("stages", "staging", "keeps_weights")),
    )


class Tiling(NamedTuple):
    """See tiled_linear.cuh."""

    tokens: int  # at most
    consumers: int
    split: int = 1

    def launch(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: str = "identity",
        scales: tuple[Tensor, Tensor] | None = None,
        keep: bool = False,
    ) -> None:
        """x: [rows, width]. A weight with twice as many rows as `out` has columns is gated.

        FP8 codes come with `scales`: those of x, and of the weight. L2 evicts the weights before anything else,
        unless it should `keep` them, or a long batch will read them again.
        """
        rows = len(x)
        outputs = out.shape[-1]
        channels = 64 * self.consumers
        height = self.height(rows)
        gated = len(weight) > outputs
        token_tiles = ceil_div(rows, height)
        output_tiles = ceil_div(len(weight), channels)
        tiles = token_tiles * output_tiles
        turns = 1 if self.split > 1 else ceil_div(tiles, current_gpu().multiprocessors)
        stages, staging, shared = self._shared_memory(height, gated, turns)
        linear = LinearArguments(
            *(None if part is None else part.data_ptr() for part in (bias, *(scales or (None, None)))),
            *(rows, outputs, _panels(weight), token_tiles, output_tiles, stages, staging, keep or rows > MAX_ROWS),
        )
        in_blocks = scales is not None and scales[1].ndim == 2
        defines = {
            "BF16": out.dtype == torch.bfloat16,
            "FP8": bool(scales),
            "CONSUMERS": self.consumers,
            "SPLIT": self.split,
            # Tall tiles leave a short ring, and half precision, which waits for memory, cannot spare a stage of that.
            # With block scales it takes twice the registers, and a second warpgroup fills the gaps as well.
            "LAG": self.tokens <= 64 and self.consumers == 1 if in_blocks else bool(scales) or self.tokens <= 128,
            "ROW_SCALES": bool(scales) and not in_blocks,
            "BLOCK_SCALES": in_blocks,
            "ACTIVATION": ACTIVATION_NUMBERS[activation],
            "GATED": gated,
        }
        for each in self.heights() if x.is_meta else ():  # so that one batch compiles all that this tiling needs
            kernel("tiled_linear", TOKENS=each, **defines).start_compiling()
        kernel("tiled_linear", TOKENS=height, **defines).launch(
            (self.split, ceil_div(tiles, turns)),
            128 * self.consumers + 32,
            *(tensor_map(x, height), tensor_map(weight, channels, gated), linear, out),
            shared=shared,
        )

    def _shared_memory(self, height: int, gated: bool, turns: int) -> tuple[int, int, int]:
        """The stages of the ring, where the results are staged, and the bytes in all."""
        channels = 64 * self.consumers
        stage = (channels + height) * PANEL
        results = 2 * height * channels // (1 + gated)
        room = current_gpu().shared_memory - _STATIC_BYTES
        if turns > 1:
            stages = min(max(_STREAM_STAGES, _STREAM_BYTES // stage), (room - results) // stage)
            staging = stages * stage
        else:  # the ring is free at the end, and so are the sums that a cluster adds up
            stages = min(_MAX_STAGES, (room - _NEIGHBOUR_BYTES) // stage)
            staging = 4 * height * channels if self.split > 1 else 0
        return stages, staging, max(stages * stage, staging + results)

    def heights(self) -> range:
        """Each is compiled on its own, since a kernel with fewer registers can start beside the one before it."""
        step = 32 if self.tokens > 128 else 16
        return range(self.tokens, self.tokens // 2, -step)

    def height(self, rows: int) -> int:
        """Rows are spread evenly over the tiles: TMA makes zeros more slowly than it reads."""
        share = ceil_div(rows, ceil_div(rows, self.tokens))
        return min(height for height in self.heights() if height >= share)


_PLAIN = Tiling(64, 1, 4), Tiling(128, 1, 2), Tiling(256, 1, 2), Tiling(64, 1), Tiling(128, 1), Tiling(256, 1)
_GATED = Tiling(64, 2), Tiling(128, 2)
_LARGEST = Tiling(MAX_ROWS, 2)


def tiling_for(rows: int, weight: Tensor, gated: bool, always: bool = False) -> Tiling | None:
    """None where the kernel cannot run, or where cuBLAS is faster, unless ours is `always` wanted."""
    if current_gpu().capability != 90 or not rows or len(weight) % (VECTOR << gated):
        return None
    # Choosing by the next power of two means that warming up on those has compiled all there is.
    rows = max(16, next_power_of_two(rows))
    half = weight.itemsize == 2
    if rows > MAX_ROWS:
        # Ours then only saves the activation's own pass, and that pays once every SM has a few tiles.
        plenty = _blocks(_LARGEST, rows, weight) >= 2 * current_gpu().multiprocessors
        return _LARGEST if always or (gated and half and plenty) else None
    tiling = _best(rows, weight, gated)
    large = rows > 128 and weight.nbytes > _CUBLAS_BYTES and tiling != Tiling(256, 1, 2)
    return None if large and half and not gated else tiling


def _best(rows: int, weight: Tensor, gated: bool) -> Tiling:
    """The first tiling that gives each SM at most one block, or else the largest."""
    for option in _GATED if gated else _PLAIN:
        tiling = option._replace(tokens=min(option.tokens, rows))
        # A cluster must lie in one group of SMs, so those of four cannot fill the GPU.
        fits = _blocks(tiling, rows, weight) <= current_gpu().multiprocessors * (0.75 if tiling.split == 4 else 1)
        # Splitting a shorter row saves less than it costs to add up the parts.
        is_worth_splitting = 4 * _panels(weight) >= (tiling.split - 1) * rows
        if fits and is_worth_splitting:
            return tiling
    return _LARGEST._replace(tokens=rows)


def _blocks(tiling: Tiling, rows: int, weight: Tensor) -> int:
    return rows // tiling.tokens * ceil_div(len(weight), 64 * tiling.consumers) * tiling.split


def _panels(weight: Tensor) -> int:
    return ceil_div(weight.shape[1] * weight.itemsize, PANEL)
