"""Choose and launch the attention kernels. Only shapes and the GPU decide; the kernels read the real lengths."""

import ctypes
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from autodeploy.custom_ops import kernel as kernels
from autodeploy.custom_ops.vectors import aligned, ceil_div

FP8 = torch.float8_e4m3fn  # of a cache

_NO_WINDOW = 1 << 30
_BLOCKS_PER_MULTIPROCESSOR = 2
_DECODE_BYTES = 128 * 1024  # of keys and values in flight for one block; more gains nothing
_COLUMN_WARPS = 4  # that share a latent head

_arrival_counters: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()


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
        if not defines["LATENT"]:
            return 2 * self.STAGES * self.KEYS * _row_bytes(defines["HEAD_DIM"])
        scores = _COLUMN_WARPS * 16 * self.ROW_WARPS * 4
        return self.KEYS * (self.STAGES * _row_bytes(max(defines["LATENT"], _padded_dim(defines))) + scores)


def check_cache(cache: Tensor, table: Tensor, *indices: Tensor) -> None:
    """Refuse what a kernel would misread. A copy is no remedy: kernels read metadata before earlier ones finish."""
    if not all(part.is_contiguous() and part.storage_offset() * part.itemsize % 16 == 0 for part in cache):
        raise ValueError("The cache's keys and values must each be contiguous and start on a multiple of 16 bytes.")
    packed = table[0].is_contiguous() and all(index.is_contiguous() for index in indices)
    if not packed or any(index.dtype != torch.int32 or index.device != cache.device for index in (table, *indices)):
        raise ValueError("Block tables, spans, slots and positions must be contiguous int32 on the cache's device.")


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
    if query.dtype != cache.dtype or query.shape[1] % kv_heads or query.shape[2] != head_dim:
        raise ValueError(
            f"Queries of {query.dtype} {tuple(query.shape)} do not fit a cache of {cache.dtype} {tuple(cache.shape)}."
        )
    if len(cache) != (1 if value_dim else 2) or not 0 <= value_dim <= head_dim:
        raise ValueError(f"A value_dim of {value_dim} does not fit a cache of {tuple(cache.shape)}.")
    if scale <= 0:
        raise ValueError(f"The attention kernels need a positive scale, not {scale}. Use the torch backend.")
    query = aligned(query)
    if sinks is not None:
        sinks = (sinks if sinks.dtype == query.dtype else sinks.float()).contiguous()
    defines = {
        "BF16": query.dtype == torch.bfloat16,
        "HEAD_DIM": value_dim or head_dim,
        "LATENT": head_dim if value_dim else 0,
        "KV_HEADS": kv_heads,
        "GROUP": query.shape[1] // kv_heads,
        "TOKENS_PER_BLOCK": tokens_per_block,
        "SOFTCAP": bool(softcap),
        "CAUSAL": causal,
        "SINK_BYTES": 0 if sinks is None else sinks.itemsize,
    }

    def batch(spans: Tensor) -> _Batch:
        tensors = query, cache[0], cache[-1], table, spans, sinks
        pointers = [None if part is None else part.data_ptr() for part in tensors]
        return _Batch(*pointers, len(spans), table.stride(0), *query.stride()[:2], window or _NO_WINDOW, scale, softcap)

    result = query.new_empty((*query.shape[:2], defines["HEAD_DIM"]))
    if len(decodes):
        _decode(gpu, result, batch(decodes), defines, _arrivals(gpu, cache))
    if len(prefills):
        (_prefill_wgmma if gpu.capability == 90 and not value_dim else _prefill)(gpu, result, batch(prefills), defines)
    return result


def _decode_tiling(gpu: kernels.Gpu, defines: dict[str, int]) -> _Tiling:
    head_dim, group = defines["HEAD_DIM"], defines["GROUP"]
    if defines["LATENT"]:
        deep = _Tiling(64, 2, 1, 2)
        fits = group <= 16 and deep.shared_memory(defines) < gpu.shared_memory
        return deep if fits else _Tiling(32, 2, min(ceil_div(group, 16), 2), 1)
    wide = head_dim > 128  # such a head takes most of a thread's registers
    row_warps = min(ceil_div(group, 16), 4 if wide else 8)
    key_warps = max(1, 4 // row_warps)
    keys = min(128 if head_dim <= 64 else 64, key_warps * (32 if wide else 64))
    stages = min(3, min(gpu.shared_memory, _DECODE_BYTES) // (2 * keys * _row_bytes(head_dim)))
    return _Tiling(keys, stages, row_warps, key_warps)


def _decode(gpu: kernels.Gpu, result: Tensor, batch: _Batch, defines: dict[str, int], arrivals: Tensor) -> None:
    tiling, group = _decode_tiling(gpu, defines), defines["GROUP"]
    rows, partial_floats = min(group, 16 * tiling.ROW_WARPS), _padded_dim(defines) + 4  # see `Partial`
    shared = max(tiling.shared_memory(defines), tiling.KEY_WARPS * rows * partial_floats * 4)

    row_tiles = defines["KV_HEADS"] * ceil_div(group, rows)
    workers = max(1, _resident_blocks(gpu, shared) // row_tiles)
    partials = result.new_empty((row_tiles, workers + batch.span_count, rows, partial_floats), dtype=torch.float32)
    kernels.kernel("decode_attention", **defines, **tiling._asdict()).launch(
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
    head_dim = defines["HEAD_DIM"]
    # Narrow heads spend most of their time on the softmax, and leave the registers for a third consumer.
    consumers, stages = (3, 4) if head_dim <= 64 else (2, 2)
    keys, query_stages = 64 if head_dim > 128 else 128, 1 if head_dim > 192 else 2
    rows, barriers = 64 * consumers * query_stages + 2 * keys * stages, 2 * (query_stages + 2 * stages)
    tiling = {"KEYS": keys, "STAGES": stages, "QUERY_STAGES": query_stages, "CONSUMERS": consumers}
    kernels.kernel("prefill_attention_wgmma", **defines, **tiling).launch(
        (gpu.multiprocessors,), 128 * (1 + consumers), result, batch, shared=rows * _row_bytes(head_dim) + 8 * barriers
    )


def _resident_blocks(gpu: kernels.Gpu, shared: int) -> int:
    return min(_BLOCKS_PER_MULTIPROCESSOR, gpu.shared_memory // shared) * gpu.multiprocessors


def _arrivals(gpu: kernels.Gpu, cache: Tensor) -> Tensor:
    """Zeroed counters, which the decode kernel leaves zeroed. They live as long as `cache`."""
    counters = _arrival_counters.get(cache.untyped_storage())
    if counters is None:
        counters = cache.new_zeros(_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors, dtype=torch.int32)
        # Other graphs may overwrite a graph's memory, so one captured before any eager call zeroes its own each time.
        if not (cache.is_cuda and torch.cuda.is_current_stream_capturing()):
            _arrival_counters[cache.untyped_storage()] = counters
    return counters


def _padded_dim(defines: dict[str, int]) -> int:
    """`DIM` of csrc/attention.cuh."""
    unit = 32 * (_COLUMN_WARPS if defines["LATENT"] else 1)
    return ceil_div(defines["HEAD_DIM"], unit) * unit


def _row_bytes(head_dim: int) -> int:
    return ceil_div(head_dim, 64) * 128
