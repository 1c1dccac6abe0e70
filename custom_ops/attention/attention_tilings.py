"""How each attention kernel divides its work, and the shared memory that takes."""

from functools import cache
from math import gcd
from typing import NamedTuple

from autodeploy.custom_ops.attention.layer import Layer
from autodeploy.custom_ops.launch.kernel import Gpu
from autodeploy.custom_ops.launch.vectors import ceil_div

_PANEL_BYTES = 128  # of one row of a panel
_BYTES_IN_FLIGHT = 132 * 1024  # of keys and values, for one block; more gains nothing
_RESERVED_BYTES = 1024  # of shared memory, which CUDA takes for each block
_THREADS_PER_SM = 256  # the mma.sync kernels' threads need so many registers that no more fit


class MmaTiling(NamedTuple):
    """The definitions of attention_mma.cuh and row_tile.cuh."""

    KEYS: int
    STAGES: int
    WARPS: int
    USES_WGMMA: bool = False

    @property
    def rows(self) -> int:
        return 64 if self.USES_WGMMA else 16 * self.WARPS

    def threads(self, layer: Layer) -> int:
        return 32 * self.WARPS * layer.column_warps

    def shared_memory(self, layer: Layer) -> int:
        stages = self.STAGES * self.KEYS * _staged_bytes(layer)
        scores = self.threads(layer) * min(self.KEYS, 32) // 2 * 4 if layer.column_warps > 1 else 0
        queries = self.rows * layer.key_panels * _PANEL_BYTES if self.USES_WGMMA else 0
        handover = 128 * (self.KEYS + 16) if self.USES_WGMMA and layer.column_warps > 1 else 0  # of wide_rows.cuh
        partial_results = 16 * self.WARPS * layer.partial_floats * 4  # these take the stages' place in the end
        return max(stages + max(scores, queries + handover), partial_results)

    def resident_blocks(self, gpu: Gpu, layer: Layer) -> int:
        by_registers = min(2, max(1, _THREADS_PER_SM // self.threads(layer)))
        by_memory = (gpu.shared_memory + _RESERVED_BYTES) // (self.shared_memory(layer) + _RESERVED_BYTES)
        return min(by_registers, by_memory) * gpu.multiprocessors


class Sharing(NamedTuple):
    """The definitions of decode_attention.cu."""

    ROW_WARPS: int
    LIVE_ROWS: int
    UNSPLIT_TILES: int = 3
    MERGES_PER_TILE: int = 8


class WgmmaTiling(NamedTuple):
    """The definitions of prefill_attention_wgmma.cu."""

    KEYS: int
    STAGES: int
    QUERY_STAGES: int
    CONSUMERS: int
    BOX_KEYS: int

    def rows(self, layer: Layer) -> int:
        return 64 if layer.column_warps > 1 else 64 * self.CONSUMERS

    def shared_memory(self, layer: Layer) -> int:
        queries = self.QUERY_STAGES * self.rows(layer) * layer.key_panels
        tiles = self.STAGES * self.KEYS * (layer.key_panels + layer.value_panels)
        barriers = 16 * (self.QUERY_STAGES + 2 * self.STAGES)
        return _PANEL_BYTES * (queries + tiles) + barriers


def decode_tiling(gpu: Gpu, layer: Layer) -> MmaTiling:
    return split_tiling(gpu, layer)._replace(USES_WGMMA=False)


@cache
def split_tiling(gpu: Gpu, layer: Layer) -> MmaTiling:
    """Its tiles have enough keys for the warps to share them out."""
    fewest_keys = 32 if layer.fp8_cache else 16  # for one warp
    if layer.column_warps > 1:
        shapes = [(64, 3 if layer.fp8_cache else 2, 2), (2 * fewest_keys, 2, 2), (fewest_keys, 2, 1)]
    else:
        keys = 4 * (32 if layer.widest_dim <= 64 else fewest_keys)
        most_stages = min(3, _BYTES_IN_FLIGHT // (keys * _staged_bytes(layer)))
        shapes = [(keys, stages, 4) for stages in range(most_stages, 0, -1)]
    tilings = (MmaTiling(*shape, USES_WGMMA=gpu.capability == 90 and not layer.fp8_cache) for shape in shapes)
    return next(tiling for tiling in tilings if tiling.shared_memory(layer) <= gpu.shared_memory)


def decode_sharing(tiling: MmaTiling, layer: Layer, tokens: int) -> Sharing:
    if tokens > 1:
        return Sharing(ROW_WARPS=1, LIVE_ROWS=16)
    if layer.latent and layer.group <= 64:
        # Latent heads are slow to merge, and one span leaves enough blocks idle for each to take fewer of them.
        return Sharing(ROW_WARPS=1, LIVE_ROWS=min(layer.group, 4), UNSPLIT_TILES=2)
    row_warps = 1 if layer.group <= 16 else min(2, tiling.WARPS)
    return Sharing(row_warps, min(layer.group, 16 * row_warps), MERGES_PER_TILE=2 if layer.latent else 8)


def prefill_tiling(gpu: Gpu, layer: Layer) -> MmaTiling:
    if split_tiling(gpu, layer).USES_WGMMA:
        return split_tiling(gpu, layer)
    if layer.column_warps == 1:
        return MmaTiling(32 if layer.widest_dim > 128 else 64, 2, 4)
    tiling = MmaTiling(32, 2, 2)
    return tiling if tiling.shared_memory(layer) <= gpu.shared_memory else tiling._replace(KEYS=16)


def has_wgmma(gpu: Gpu, layer: Layer) -> bool:
    return gpu.capability == 90 and not layer.latent


@cache
def wgmma_tiling(gpu: Gpu, layer: Layer) -> WgmmaTiling:
    narrow = layer.widest_dim <= 64
    # Narrow heads spend most of their time on the softmax, and leave the registers for a third consumer, unless the
    # producer needs them to widen FP8.
    consumers = 3 if narrow and not layer.fp8_cache else 2
    if layer.column_warps > 1:
        keys = 32
    elif layer.value_panels > 2 or layer.key_panels > 3:
        keys = 64
    else:
        keys = 128
    tiling = WgmmaTiling(keys, 4 if narrow else 2, 2, consumers, _box_keys(layer, keys))
    return tiling if tiling.shared_memory(layer) <= gpu.shared_memory else tiling._replace(QUERY_STAGES=1)


def _box_keys(layer: Layer, keys: int) -> int:
    """A box is whole panels of at least 16 keys from one block, as they are stored."""
    box_keys = gcd(layer.tokens_per_block, keys)
    whole_panels = (layer.key_dim, layer.value_dim) == (64 * layer.key_panels, 64 * layer.value_panels)
    return box_keys if whole_panels and box_keys >= 16 and not layer.fp8_cache else 0


def _staged_bytes(layer: Layer) -> int:
    """Of one token's key and value in the shared memory of attention_tiles.cuh or its FP8 twin."""
    if not layer.fp8_cache:
        return _PANEL_BYTES * (layer.key_panels + (0 if layer.latent else layer.value_panels))
    key_bytes = 64 * layer.key_panels if layer.column_warps > 1 else 32 * ceil_div(layer.key_dim, 32)
    return key_bytes + (0 if layer.latent else layer.padded_dim) + 16
