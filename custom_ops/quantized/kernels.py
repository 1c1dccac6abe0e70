"""Choose and launch the kernels that multiply by a matrix in slabs."""

import ctypes
import math
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.tensor_map import PANEL, tensor_map
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div
from autodeploy.custom_ops.linear.activation import ACTIVATION_NUMBERS
from autodeploy.custom_ops.linear.norm import Norms
from autodeploy.custom_ops.linear.tiled_linear import LinearArguments
from autodeploy.custom_ops.quantized.slabs import SLAB_COLUMNS, SlabLayout

FEW_ROWS = 8  # This is the most that slab_linear.cu takes.

_FEW_ROWS_ON_HOPPER = 4  # Beyond this, every block reading all of x costs more than tiles do.
_MOST_MMA_ROWS = 256
_MOST_WGMMA_ROWS = 1024
_RESERVED_BYTES = 2048  # A block's static shared memory and the driver's take up to this.
_LEAST_STAGES = 3
_MOST_STAGES = 6
_WIDENING_WARPS = 4
_MMA_WARPS = 8
_FINISHING_THREADS = 128


class _Ending(ctypes.Structure):
    """The struct of the same name in pair_results.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("out", "row_scales", "bias")),
        *((name, ctypes.c_int) for name in ("outputs", "activation", "gated")),
    )


class SlabLayer(NamedTuple):
    """A linear layer and the activation after it."""

    layout: SlabLayout
    slabs: Tensor
    row_scales: Tensor
    bias: Tensor | None = None
    activation: str = "identity"

    @property
    def slab_bytes(self) -> int:
        return self.slabs.shape[-1] * self.slabs.itemsize

    @property
    def outputs(self) -> int:
        return self.layout.outputs // (1 + self.layout.gated)

    def ending(self, out: Tensor) -> _Ending:
        return _Ending(
            out=out.data_ptr(),
            row_scales=self.row_scales.data_ptr(),
            bias=None if self.bias is None else self.bias.data_ptr(),
            outputs=self.outputs,
            activation=ACTIVATION_NUMBERS[self.activation],
            gated=self.layout.gated,
        )

    def widen_into(self, weight: Tensor) -> None:
        """`weight` is [..., outputs, inputs], with as many leading axes as the slabs have."""
        layout = self.layout
        grid = ceil_div(layout.strips * layout.slabs, _WIDENING_WARPS), weight.shape[:-2].numel()
        kernel("widen_slabs", **layout.defines(self.slabs, weight.dtype)).launch(
            grid, 32 * _WIDENING_WARPS, weight, self.slabs, self.row_scales, *weight.shape[-2:], layout.gated
        )
        # Our matmuls read their weights while the kernel before them runs. This one of torch's waits for it.
        weight.new_zeros(1)


class Streaming(NamedTuple):
    """A launch of slab_linear.cu."""

    blocks: int  # So many share an SM.
    warps: int
    most_stages: int = 5  # A longer ring only delays the reading of x.

    def stages(self, layer: SlabLayer, rows: int) -> int:
        room = current_gpu().shared_memory // self.blocks - _RESERVED_BYTES - self._bytes_beside_rings(layer, rows)
        return min(self.most_stages, room // (self.warps * layer.slab_bytes))

    def _bytes_beside_rings(self, layer: SlabLayer, rows: int) -> int:
        sums = 2 * self.warps * FEW_ROWS * 16 * 4
        return sums + 2 * rows * (layer.layout.slabs * SLAB_COLUMNS + VECTOR)

    def launch(self, out: Tensor, total: Tensor, x: Tensor, norms: Norms, layer: SlabLayer, most_rows: int) -> None:
        gpu = current_gpu()
        threads = 32 * self.warps
        stages = self.stages(layer, most_rows)
        defines = norms.defines(x, threads) | layer.layout.defines(layer.slabs, x.dtype)
        if not norms.present:
            defines["VECTORS"] = 1  # One variant then serves all widths.
        variant = kernel(
            "slab_linear", BLOCKS=self.blocks, WARPS=self.warps, STAGES=stages, PROLOGUE=norms.present, **defines
        )
        shared = self.warps * stages * layer.slab_bytes + self._bytes_beside_rings(layer, most_rows)
        # Blocks start wherever the last kernel leaves room. If one more fitted, some SMs would get none.
        crowding_out = gpu.shared_memory // (self.blocks + 1) + 1024
        variant.launch(
            (min(layer.layout.strips, self.blocks * gpu.multiprocessors),),
            threads,
            *(norms.arguments(x, total), layer.slabs, layer.ending(out), x.numel() // x.shape[-1]),
            shared=max(shared, crowding_out),
        )


STREAMINGS = Streaming(2, 8), Streaming(1, 16), Streaming(1, 8)


def streaming_for(layer: SlabLayer, rows: int) -> Streaming | None:
    """The first that has room for x."""
    fitting = (option for option in STREAMINGS if option.stages(layer, rows) >= _LEAST_STAGES)
    most_rows = _FEW_ROWS_ON_HOPPER if current_gpu().capability == 90 else FEW_ROWS
    return next(fitting, None) if rows <= most_rows else None


class WgmmaTiling(NamedTuple):
    """A launch of slab_tiles_wgmma.cu."""

    tokens: int
    consumers: int
    split: int
    blocks: int  # So many share an SM.

    def launch(self, out: Tensor, x: Tensor, layer: SlabLayer) -> None:
        """x: [rows, width]."""
        layout = layer.layout
        channels = 64 * self.consumers
        room = current_gpu().shared_memory // self.blocks - _RESERVED_BYTES
        x_stage = 2 * self.tokens * PANEL
        slab_stage = 4 * self.consumers * layer.slab_bytes
        slab_stages = max(2, min(_MOST_STAGES, (room - _LEAST_STAGES * x_stage) // slab_stage))
        stages = min(_MOST_STAGES, (room - slab_stages * slab_stage) // x_stage)
        # The ring is free at the end. A cluster adds up its sums there, and the results are staged behind those.
        staging = 4 * self.tokens * channels if self.split > 1 else 0
        results = 2 * 16 * ceil_div(self.tokens, 16 * self.split) * max(64, channels // (1 + layout.gated))
        arguments = LinearArguments(
            bias=None if layer.bias is None else layer.bias.data_ptr(),
            weight_scales=layer.row_scales.data_ptr(),
            rows=len(x),
            outputs=layer.outputs,
            panels=layout.slabs,
            token_tiles=ceil_div(len(x), self.tokens),
            output_tiles=ceil_div(layout.strips, 4 * self.consumers),
            stages=stages,
            staging=staging,
            keeps_weights=len(x) > self.tokens,
        )
        variant = kernel(
            "slab_tiles_wgmma",
            FP8=False,
            TOKENS=self.tokens,
            CONSUMERS=self.consumers,
            SPLIT=self.split,
            BLOCKS=self.blocks,
            SLAB_STAGES=slab_stages,
            ACTIVATION=ACTIVATION_NUMBERS[layer.activation],
            GATED=layout.gated,
            **layout.defines(layer.slabs, x.dtype),
        )
        variant.launch(
            (self.split, arguments.token_tiles * arguments.output_tiles),
            128 * self.consumers + 32,
            *(tensor_map(x, self.tokens), layer.slabs, arguments, out),
            shared=max(stages * x_stage + slab_stages * slab_stage, staging + results),
        )


class MmaTiling(NamedTuple):
    """A launch of slab_tiles.cu, and then of finish_tiles.cu."""

    tokens: int
    parts: int  # The columns are split so many ways.

    def launch(self, out: Tensor, x: Tensor, layer: SlabLayer) -> None:
        """x: [rows, width]."""
        layout = layer.layout
        rows, width = x.shape
        stage = 2 * self.tokens * SLAB_COLUMNS + ceil_div(_MMA_WARPS * layer.slab_bytes, 128) * 128
        stages = max(2, min(_MOST_STAGES, (current_gpu().shared_memory // 2 - _RESERVED_BYTES) // stage))
        sums = x.new_empty((self.parts, rows, layout.strips, 16), dtype=torch.float32)
        defines = layout.defines(layer.slabs, x.dtype)
        kernel("slab_tiles", TOKENS=self.tokens, STAGES=stages, **defines).launch(
            (ceil_div(rows, self.tokens), ceil_div(layout.strips, _MMA_WARPS), self.parts),
            32 * _MMA_WARPS,
            *(sums, x, layer.slabs, rows, x.stride(0), width, layout.strips),
            shared=stages * stage,
        )
        pairs = 8 * layout.strips
        kernel("finish_tiles", BF16=defines["BF16"], ROW_SCALES=layout.has_row_scales).launch(
            (ceil_div(pairs, _FINISHING_THREADS), rows), _FINISHING_THREADS, sums, layer.ending(out), self.parts, pairs
        )


# Each tiling has the most blocks that it may have for each SM, and the first that keeps to that is taken. A cluster
# must lie in one group of SMs, so those of more than two need room to spare.
# With up to 32 rows a block is so small that several start on one SM, and then many narrow ones spread better.
_SHORT_TILINGS = {
    WgmmaTiling(32, 1, 4, 3): 2,
    WgmmaTiling(32, 1, 2, 3): 2,
    WgmmaTiling(32, 1, 1, 3): 2,
    WgmmaTiling(32, 2, 1, 2): math.inf,
}
_MEDIUM_TILINGS = {
    WgmmaTiling(64, 1, 4, 3): 1,
    WgmmaTiling(64, 2, 3, 1): 0.75,
    WgmmaTiling(64, 2, 2, 1): 1,
    WgmmaTiling(64, 2, 2, 2): 2,
    WgmmaTiling(64, 2, 1, 2): math.inf,
}
_TALL_TILINGS = {WgmmaTiling(128, 2, 2, 1): 1, WgmmaTiling(128, 2, 1, 1): 1, WgmmaTiling(256, 2, 1, 1): math.inf}


def tiling_for(layer: SlabLayer, rows: int) -> WgmmaTiling | MmaTiling | None:
    """`rows` is a power of two. None where it is faster to widen the matrix first."""
    gpu = current_gpu()
    strips = layer.layout.strips
    rows = max(16, rows)
    most_parts = max(1, layer.layout.slabs // 4)  # A shorter part saves less than adding up costs.
    if gpu.capability != 90 or layer.outputs % VECTOR:
        tokens = min(rows, 64)
        parts = 2 * gpu.multiprocessors // (ceil_div(strips, _MMA_WARPS) * rows // tokens)
        return MmaTiling(tokens, max(1, min(parts, most_parts))) if rows <= _MOST_MMA_ROWS else None
    if rows > _MOST_WGMMA_ROWS:
        return None
    options = _SHORT_TILINGS if rows <= 32 else _MEDIUM_TILINGS if rows <= 64 else _TALL_TILINGS
    for option, share in options.items():
        tiling = option._replace(tokens=min(option.tokens, rows))
        blocks = ceil_div(strips, 4 * tiling.consumers) * rows // tiling.tokens * tiling.split
        if tiling.split <= most_parts and blocks <= share * gpu.multiprocessors:
            break
    return tiling
