"""Choose and launch the attention kernels. Only shapes and the GPU decide; the kernels read the real lengths."""

import ctypes
from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from autodeploy.custom_ops import kernel as kernels
from autodeploy.custom_ops.fp8 import FP8
from autodeploy.custom_ops.kv_cache import check_cache
from autodeploy.custom_ops.vectors import aligned, ceil_div, next_power_of_two

NO_WINDOW = 1 << 30
_BLOCKS_PER_MULTIPROCESSOR = 2
_DECODE_BYTES = 132 * 1024  # of keys and values in flight for one block; more gains nothing
_COLUMN_WARPS = 4  # that share a latent head

_kept: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Tensor]] = WeakKeyDictionary()


class _Batch(ctypes.Structure):
    """`Batch` of csrc/attention.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("query", "keys", "values", "table", "spans", "sinks")),
        *((name, ctypes.c_int) for name in ("span_count", "table_stride", "token_stride", "head_stride", "window")),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
    )


class _Tiling(NamedTuple):
    """The definitions of csrc/attention_mma.cuh."""

    KEYS: int
    STAGES: int
    ROW_WARPS: int
    KEY_WARPS: int

    def threads(self, defines: dict[str, int]) -> int:
        return 32 * self.ROW_WARPS * self.KEY_WARPS * (_COLUMN_WARPS if defines["LATENT"] else 1)

    def shared_memory(self, defines: dict[str, int]) -> int:
        scores = _COLUMN_WARPS * 16 * self.ROW_WARPS * 4 if defines["LATENT"] else 0
        return self.KEYS * (self.STAGES * _staged_bytes(defines) + scores)


class _Sharing(NamedTuple):
    """The definitions of csrc/decode_attention.cu."""

    LIVE_ROWS: int
    UNSPLIT_TILES: int = 3
    MERGES_PER_TILE: int = 8


def run(
    gpu: kernels.Gpu,
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    causal: bool = True,
    value_dim: int = 0,
) -> Tensor:
    """cached_attention for a case that the kernels cover."""
    check_cache(cache, table, decodes, prefills)
    _, _, tokens_per_block, kv_heads, head_dim = cache.shape
    if cache.dtype not in (query.dtype, FP8) or query.shape[1] % kv_heads or query.shape[2] != head_dim:
        raise ValueError(
            f"Queries of {query.dtype} {tuple(query.shape)} do not fit a cache of {cache.dtype} {tuple(cache.shape)}."
        )
    if len(cache) != (1 if value_dim else 2) or not 0 <= value_dim <= head_dim:
        raise ValueError(f"A value_dim of {value_dim} does not fit a cache of {tuple(cache.shape)}.")
    query, sinks = aligned(query), _readable(sinks, query.dtype)
    result = query.new_empty((*query.shape[:2], value_dim or head_dim))
    defines = _defines(result, cache, sinks, softcap) | {
        "LATENT": head_dim if value_dim else 0,
        "TOKENS_PER_BLOCK": tokens_per_block,
        "CAUSAL": causal,
    }

    def batch(spans: Tensor) -> _Batch:
        return _batch(query, cache[0], cache[-1], table, spans, sinks, scale, window, softcap)

    if len(decodes):
        _decode(gpu, result, batch(decodes), defines, _arrivals(gpu, cache))
    if len(prefills):
        (_prefill_wgmma if gpu.capability == 90 and not value_dim else _prefill)(gpu, result, batch(prefills), defines)
    return result


def run_expanded(
    gpu: kernels.Gpu,
    result: Tensor,
    query: Tensor,
    expanded: Tensor,
    spans: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
) -> None:
    """Fill the spans' rows of `result` on Hopper. See EXPANDED in csrc/attention.cuh."""
    key_dim, sinks = query.shape[2], _readable(sinks, query.dtype)
    defines = _defines(result, expanded, sinks, softcap) | {"EXPANDED": key_dim}
    batch = _batch(query, expanded, expanded[..., key_dim:], None, spans, sinks, scale, window, softcap)
    _prefill_wgmma(gpu, result, batch, defines)


def kept_with(cache: Tensor, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """A buffer that is made once for all caches in one allocation, and lives as long as they do."""
    buffers = _kept.setdefault(cache.untyped_storage(), {})
    if name in buffers:
        return buffers[name]
    # Other graphs may overwrite a graph's memory, so one captured before any eager call makes its own each time.
    if cache.is_cuda and torch.cuda.is_current_stream_capturing():
        return make()
    return buffers.setdefault(name, make())


def _readable(sinks: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if sinks is None else (sinks if sinks.dtype == dtype else sinks.float()).contiguous()


def _defines(result: Tensor, keys: Tensor, sinks: Tensor | None, softcap: float) -> dict[str, int]:
    return {
        "BF16": result.dtype == torch.bfloat16,
        "FP8_CACHE": keys.dtype == FP8,
        "HEAD_DIM": result.shape[2],
        "LATENT": 0,
        "EXPANDED": 0,
        "KV_HEADS": keys.shape[-2],
        "GROUP": result.shape[1] // keys.shape[-2],
        "TOKENS_PER_BLOCK": 1,
        "SOFTCAP": bool(softcap),
        "CAUSAL": True,
        "SINK_BYTES": 0 if sinks is None else sinks.itemsize,
    }


def _batch(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor | None,
    spans: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
) -> _Batch:
    if scale <= 0:
        raise ValueError(f"The attention kernels need a positive scale, not {scale}. Use the torch backend.")
    pointers = [None if part is None else part.data_ptr() for part in (query, keys, values, table, spans, sinks)]
    strides = 0 if table is None else table.stride(0), *query.stride()[:2]
    return _Batch(*pointers, len(spans), *strides, window or NO_WINDOW, scale, softcap)


def _decode_tiling(gpu: kernels.Gpu, defines: dict[str, int]) -> _Tiling:
    head_dim, group = defines["HEAD_DIM"], defines["GROUP"]
    if defines["LATENT"]:
        deep = _Tiling(64, 2, 1, 1 if defines["FP8_CACHE"] else 2)  # FP8 leaves room for two blocks of half the size
        fits = group <= 16 and deep.shared_memory(defines) < gpu.shared_memory
        return deep if fits else _Tiling(32, 2, min(ceil_div(group, 16), 2), 1)
    wide = head_dim > 128  # such a head takes most of a thread's registers
    row_warps = min(ceil_div(group, 16), 4 if wide else 8)
    key_warps = max(1, 4 // row_warps)
    keys = min(128 if head_dim <= 64 else 64, key_warps * (32 if wide else 64))
    if defines["FP8_CACHE"]:
        keys = max(keys, 32 * key_warps)
    stages = min(3, min(gpu.shared_memory, _DECODE_BYTES) // (keys * _staged_bytes(defines)))
    return _Tiling(keys, stages, row_warps, key_warps)


def _decode_sharing(tiling: _Tiling, defines: dict[str, int], spans: int) -> _Sharing:
    rows = min(defines["GROUP"], 16 * tiling.ROW_WARPS)
    if not defines["LATENT"]:
        return _Sharing(rows)
    # Latent heads are slow to merge. A few spans leave enough blocks idle for each to take fewer heads.
    return _Sharing(min(rows, 4), 2) if spans * defines["GROUP"] <= 64 else _Sharing(rows, MERGES_PER_TILE=2)


def _decode(gpu: kernels.Gpu, result: Tensor, batch: _Batch, defines: dict[str, int], arrivals: Tensor) -> None:
    tiling, group = _decode_tiling(gpu, defines), defines["GROUP"]
    sharing = _decode_sharing(tiling, defines, next_power_of_two(batch.span_count))
    rows, partial_floats = sharing.LIVE_ROWS, _padded_dim(defines) + 4  # see `Partial`
    shared = max(tiling.shared_memory(defines), tiling.KEY_WARPS * rows * partial_floats * 4)

    row_tiles = defines["KV_HEADS"] * ceil_div(group, rows)
    workers = max(1, _resident_blocks(gpu, shared) // row_tiles)
    partials = result.new_empty((row_tiles, workers + batch.span_count, rows, partial_floats), dtype=torch.float32)
    kernels.kernel("decode_attention", **defines, **tiling._asdict(), **sharing._asdict()).launch(
        (row_tiles, workers), tiling.threads(defines), result, partials, arrivals, batch, shared=shared
    )


def _prefill_tiling(defines: dict[str, int]) -> _Tiling:
    if defines["LATENT"]:
        return _Tiling(32, 2, 2, 1)
    return _Tiling(32 if defines["HEAD_DIM"] > 128 else 64, 2, 4, 1)


def _prefill(gpu: kernels.Gpu, result: Tensor, batch: _Batch, defines: dict[str, int]) -> None:
    tiling = _prefill_tiling(defines)
    shared = tiling.shared_memory(defines)
    kernels.kernel("prefill_attention", **defines, **tiling._asdict()).launch(
        (_resident_blocks(gpu, shared),), tiling.threads(defines), result, batch, shared=shared
    )


def _prefill_wgmma(gpu: kernels.Gpu, result: Tensor, batch: _Batch, defines: dict[str, int]) -> None:
    key_bytes, value_bytes = _row_bytes(defines["EXPANDED"] or defines["HEAD_DIM"]), _row_bytes(defines["HEAD_DIM"])
    key_bytes = max(key_bytes, value_bytes)
    # Narrow heads spend most of their time on the softmax, and leave the registers for a third consumer, unless the
    # producer needs them to widen FP8.
    consumers = 3 if key_bytes == 128 and not defines["FP8_CACHE"] else 2
    keys, stages = 64 if value_bytes > 256 or key_bytes > 384 else 128, 4 if key_bytes == 128 else 2

    def shared(query_stages: int) -> int:
        tiles = 64 * consumers * query_stages * key_bytes + keys * stages * (key_bytes + value_bytes)
        return tiles + 16 * (query_stages + 2 * stages)  # and their barriers

    query_stages = 2 if shared(2) <= gpu.shared_memory else 1
    tiling = {"KEYS": keys, "STAGES": stages, "QUERY_STAGES": query_stages, "CONSUMERS": consumers}
    kernels.kernel("prefill_attention_wgmma", **defines, **tiling).launch(
        (gpu.multiprocessors,), 128 * (1 + consumers), result, batch, shared=shared(query_stages)
    )


def _resident_blocks(gpu: kernels.Gpu, shared: int) -> int:
    return min(_BLOCKS_PER_MULTIPROCESSOR, gpu.shared_memory // shared) * gpu.multiprocessors


def _arrivals(gpu: kernels.Gpu, cache: Tensor) -> Tensor:
    """Zeroed counters, which the decode kernel leaves zeroed."""
    count = _BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors
    return kept_with(cache, "arrivals", lambda: cache.new_zeros(count, dtype=torch.int32))


def _staged_bytes(defines: dict[str, int]) -> int:
    """Of one token's key and value in the shared memory of csrc/attention_tiles.cuh or its FP8 twin."""
    if defines["LATENT"]:
        half = _row_bytes(max(defines["LATENT"], _padded_dim(defines)))
    else:
        half = 2 * (2 * _padded_dim(defines) if defines["FP8_CACHE"] else _row_bytes(defines["HEAD_DIM"]))
    return half // 2 + 16 if defines["FP8_CACHE"] else half


def _padded_dim(defines: dict[str, int]) -> int:
    """`DIM` of csrc/attention.cuh."""
    unit = 32 * (_COLUMN_WARPS if defines["LATENT"] else 1)
    return ceil_div(defines["HEAD_DIM"], unit) * unit


def _row_bytes(head_dim: int) -> int:
    return ceil_div(head_dim, 64) * 128
