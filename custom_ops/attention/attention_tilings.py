"""How each attention kernel divides its work, and the shared memory that takes.

`defines` are the definitions of attention.cuh, which describe a layer.
"""

from typing import NamedTuple

from autodeploy.custom_ops.launch.kernel import Gpu
from autodeploy.custom_ops.launch.vectors import ceil_div

BLOCKS_PER_MULTIPROCESSOR = 2
_DECODE_BYTES = 132 * 1024  # of keys and values in flight for one block; more gains nothing
_COLUMN_WARPS = 4  # that share a latent head


class Tiling(NamedTuple):
    """The definitions of attention_mma.cuh."""

    KEYS: int
    STAGES: int
    ROW_WARPS: int
    KEY_WARPS: int

    def threads(self, defines: dict[str, int]) -> int:
        return 32 * self.ROW_WARPS * self.KEY_WARPS * (_COLUMN_WARPS if defines["LATENT"] else 1)

    def shared_memory(self, defines: dict[str, int]) -> int:
        scores = _COLUMN_WARPS * 16 * self.ROW_WARPS * 4 if defines["LATENT"] else 0
        return self.KEYS * (self.STAGES * _staged_bytes(defines) + scores)


class Sharing(NamedTuple):
    """The definitions of decode_attention.cu."""

    LIVE_ROWS: int
    UNSPLIT_TILES: int = 3
    MERGES_PER_TILE: int = 8


class WgmmaTiling(NamedTuple):
    """The definitions of prefill_attention_wgmma.cu."""

    KEYS: int
    STAGES: int
    QUERY_STAGES: int
    CONSUMERS: int

    def shared_memory(self, defines: dict[str, int]) -> int:
        key_bytes, value_bytes = _wgmma_row_bytes(defines)
        queries = 64 * self.CONSUMERS * self.QUERY_STAGES * key_bytes
        barriers = 16 * (self.QUERY_STAGES + 2 * self.STAGES)
        return queries + self.KEYS * self.STAGES * (key_bytes + value_bytes) + barriers


def decode_tiling(gpu: Gpu, defines: dict[str, int]) -> Tiling:
    head_dim, group = defines["HEAD_DIM"], defines["GROUP"]
    if defines["LATENT"]:
        deep = Tiling(64, 2, 1, 1 if defines["FP8_CACHE"] else 2)  # FP8 leaves room for two blocks of half the size
        fits = group <= 16 and deep.shared_memory(defines) < gpu.shared_memory
        return deep if fits else Tiling(32, 2, min(ceil_div(group, 16), 2), 1)
    wide = head_dim > 128  # such a head takes most of a thread's registers
    row_warps = min(ceil_div(group, 16), 4 if wide else 8)
    key_warps = max(1, 4 // row_warps)
    keys = min(128 if head_dim <= 64 else 64, key_warps * (32 if wide else 64))
    if defines["FP8_CACHE"]:
        keys = max(keys, 32 * key_warps)
    stages = min(3, min(gpu.shared_memory, _DECODE_BYTES) // (keys * _staged_bytes(defines)))
    return Tiling(keys, stages, row_warps, key_warps)


def decode_sharing(tiling: Tiling, defines: dict[str, int], spans: int) -> Sharing:
    rows = min(defines["GROUP"], 16 * tiling.ROW_WARPS)
    if not defines["LATENT"]:
        return Sharing(rows)
    # Latent heads are slow to merge. A few spans leave enough blocks idle for each to take fewer heads.
    return Sharing(min(rows, 4), 2) if spans * defines["GROUP"] <= 64 else Sharing(rows, MERGES_PER_TILE=2)


def prefill_tiling(defines: dict[str, int]) -> Tiling:
    if defines["LATENT"]:
        return Tiling(32, 2, 2, 1)
    return Tiling(32 if defines["HEAD_DIM"] > 128 else 64, 2, 4, 1)


def wgmma_tiling(gpu: Gpu, defines: dict[str, int]) -> WgmmaTiling:
    key_bytes, value_bytes = _wgmma_row_bytes(defines)
    # Narrow heads spend most of their time on the softmax, and leave the registers for a third consumer, unless the
    # producer needs them to widen FP8.
    consumers = 3 if key_bytes == 128 and not defines["FP8_CACHE"] else 2
    keys, stages = 64 if value_bytes > 256 or key_bytes > 384 else 128, 4 if key_bytes == 128 else 2
    tiling = WgmmaTiling(keys, stages, 2, consumers)
    return tiling if tiling.shared_memory(defines) <= gpu.shared_memory else tiling._replace(QUERY_STAGES=1)


def resident_blocks(gpu: Gpu, shared: int) -> int:
    return min(BLOCKS_PER_MULTIPROCESSOR, gpu.shared_memory // shared) * gpu.multiprocessors


def _wgmma_row_bytes(defines: dict[str, int]) -> tuple[int, int]:
    """Of a key and of a value."""
    return _row_bytes(max(defines["EXPANDED"], defines["HEAD_DIM"])), _row_bytes(defines["HEAD_DIM"])


def _staged_bytes(defines: dict[str, int]) -> int:
    """Of one token's key and value in the shared memory of attention_tiles.cuh or its FP8 twin."""
    if defines["LATENT"]:
        half = _row_bytes(max(defines["LATENT"], padded_dim(defines)))
    else:
        half = 2 * (2 * padded_dim(defines) if defines["FP8_CACHE"] else _row_bytes(defines["HEAD_DIM"]))
    return half // 2 + 16 if defines["FP8_CACHE"] else half


def padded_dim(defines: dict[str, int]) -> int:
    """`DIM` of attention.cuh."""
    unit = 32 * (_COLUMN_WARPS if defines["LATENT"] else 1)
    return ceil_div(defines["HEAD_DIM"], unit) * unit


def _row_bytes(head_dim: int) -> int:
    return ceil_div(head_dim, 64) * 128
