"""Choose and launch the attention kernels. Only shapes and the GPU decide; the kernels read the real lengths."""

import ctypes

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import attention_tilings as tilings
from autodeploy.custom_ops.attention.kv_cache import check_cache, kept_with
from autodeploy.custom_ops.launch import kernel as kernels
from autodeploy.custom_ops.launch.vectors import aligned, ceil_div, next_power_of_two
from autodeploy.custom_ops.linear.fp8 import FP8

NO_WINDOW = 1 << 30


class _Batch(ctypes.Structure):
    """`Batch` of attention.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("query", "keys", "values", "table", "spans", "sinks")),
        *((name, ctypes.c_int) for name in ("span_count", "table_stride", "token_stride", "head_stride", "window")),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
    )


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
    """Fill the spans' rows of `result` on Hopper. See EXPANDED in attention.cuh."""
    key_dim, sinks = query.shape[2], _readable(sinks, query.dtype)
    defines = _defines(result, expanded, sinks, softcap) | {"EXPANDED": key_dim}
    batch = _batch(query, expanded, expanded[..., key_dim:], None, spans, sinks, scale, window, softcap)
    _prefill_wgmma(gpu, result, batch, defines)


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


def _decode(gpu: kernels.Gpu, result: Tensor, batch: _Batch, defines: dict[str, int], arrivals: Tensor) -> None:
    tiling, group = tilings.decode_tiling(gpu, defines), defines["GROUP"]
    sharing = tilings.decode_sharing(tiling, defines, next_power_of_two(batch.span_count))
    rows, partial_floats = sharing.LIVE_ROWS, tilings.padded_dim(defines) + 4  # see `Partial`
    shared = max(tiling.shared_memory(defines), tiling.KEY_WARPS * rows * partial_floats * 4)

    row_tiles = defines["KV_HEADS"] * ceil_div(group, rows)
    workers = max(1, tilings.resident_blocks(gpu, shared) // row_tiles)
    partials = result.new_empty((row_tiles, workers + batch.span_count, rows, partial_floats), dtype=torch.float32)
    kernels.kernel("decode_attention", **defines, **tiling._asdict(), **sharing._asdict()).launch(
        (row_tiles, workers), tiling.threads(defines), result, partials, arrivals, batch, shared=shared
    )


def _prefill(gpu: kernels.Gpu, result: Tensor, batch: _Batch, defines: dict[str, int]) -> None:
    tiling = tilings.prefill_tiling(defines)
    shared = tiling.shared_memory(defines)
    kernels.kernel("prefill_attention", **defines, **tiling._asdict()).launch(
        (tilings.resident_blocks(gpu, shared),), tiling.threads(defines), result, batch, shared=shared
    )


def _prefill_wgmma(gpu: kernels.Gpu, result: Tensor, batch: _Batch, defines: dict[str, int]) -> None:
    tiling = tilings.wgmma_tiling(gpu, defines)
    kernels.kernel("prefill_attention_wgmma", **defines, **tiling._asdict()).launch(
        (gpu.multiprocessors,), 128 * (1 + tiling.CONSUMERS), result, batch, shared=tiling.shared_memory(defines)
    )


def _arrivals(gpu: kernels.Gpu, cache: Tensor) -> Tensor:
    """Zeroed counters, which the decode kernel leaves zeroed."""
    count = tilings.BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors
    return kept_with(cache, "arrivals", lambda: cache.new_zeros(count, dtype=torch.int32))
