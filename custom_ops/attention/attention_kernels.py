"""Choose and launch the attention kernels. Only shapes and the GPU decide; the kernels read the real lengths."""

import ctypes
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import attention_tilings as tilings
from autodeploy.custom_ops.attention.kv_cache import check_cache, kept_with, keys_and_values
from autodeploy.custom_ops.attention.layer import NO_WINDOW, Layer, pinned_length
from autodeploy.custom_ops.attention.plan_attention import MOST_TOKENS, Plan, make_plan, needs_plan
from autodeploy.custom_ops.launch import kernel as kernels
from autodeploy.custom_ops.launch.tensor_map import tensor_map
from autodeploy.custom_ops.launch.vectors import VECTOR, aligned, ceil_div

_MERGING_THREADS = 128
_MOST_SELECTED_PARTS = 16  # of one token's selection; more take longer to merge than they save


class Bias(NamedTuple):
    """What each token adds to its scores, by the distance to the key. See cached_attention."""

    by_distance: Tensor
    positions: Tensor

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Bias | None":
        bias = options.get("bias")
        return None if bias is None else Bias(bias.contiguous(), options["positions"].int().contiguous())


class Scoring(NamedTuple):
    """How products become weights. See cached_attention."""

    sinks: Tensor | None
    scale: float
    softcap: float
    bias: Bias | None = None


class Selected(NamedTuple):
    """The keys that each token attends to. See cached_attention."""

    lists: Tensor
    slots: Tensor

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Selected | None":
        selected = options.get("selected")
        return None if selected is None else Selected(selected.contiguous(), options["slots"])


class _Batch(ctypes.Structure):
    """`Batch` of attention.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("query", "keys", "values", "table", "spans", "sinks")),
        *((name, ctypes.c_void_p) for name in ("bias", "positions")),
        *((name, ctypes.c_int) for name in ("span_count", "table_stride", "token_stride", "head_stride", "window")),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
    )


def run(
    gpu: kernels.Gpu,
    layer: Layer,
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    scoring: Scoring,
    plan: Tensor | None = None,
    selection: Selected | None = None,
) -> Tensor:
    """cached_attention for a case that the kernels cover."""
    check_cache(cache, table, decodes, prefills)
    launcher = Launcher(gpu, layer, query, cache, table, scoring)
    if selection:
        launcher.sparse(selection)
    elif needs_plan(layer, len(query), decodes, prefills):
        planned = make_plan(gpu, layer, len(query), table, decodes, prefills, plan)
        launcher.follow(planned, planned.rest)
    elif len(decodes):
        launcher.decode(decodes)
    elif len(prefills):
        launcher.prefill(prefills)
    return launcher.result


class Launcher:
    """Launches the kernels for one call, each of which fills some rows of `result`."""

    def __init__(
        self,
        gpu: kernels.Gpu,
        layer: Layer,
        query: Tensor,
        cache: Tensor,
        table: Tensor | None,
        scoring: Scoring,
        result: Tensor | None = None,
    ) -> None:
        if scoring.scale <= 0:
            raise ValueError(
                f"The attention kernels need a positive scale, not {scoring.scale}. Use the torch backend."
            )
        self._gpu = gpu
        self._layer = layer
        self._query = aligned(query)
        self._cache = cache
        self._table = table
        self._scoring = scoring
        sinks = scoring.sinks
        self._sinks = None if sinks is None else (sinks if sinks.dtype == query.dtype else sinks.float()).contiguous()
        self._defines = layer.defines() | {
            "SOFTCAP": bool(scoring.softcap),
            "SINK_BYTES": 0 if self._sinks is None else self._sinks.itemsize,
        }
        if scoring.bias:
            if scoring.bias.by_distance.dtype != query.dtype:
                raise ValueError(f"The bias must be {query.dtype}, as the queries are.")
            self._defines["BIAS_DISTANCES"] = scoring.bias.by_distance.shape[2]
        self.result = query.new_empty((*query.shape[:2], layer.value_dim)) if result is None else result

    def decode(self, span: Tensor) -> None:
        """For a step of one short span."""
        assert self._table is not None
        layer = self._layer
        tiling = tilings.decode_tiling(self._gpu, layer)
        sharing = tilings.decode_sharing(tiling, layer, len(self._query))
        row_tiles = layer.kv_heads * ceil_div(layer.group, sharing.LIVE_ROWS)
        most_keys = pinned_length(self._table, layer.tokens_per_block, layer.window) + len(self._query) - 1
        workers = min(max(1, tiling.resident_blocks(self._gpu, layer) // row_tiles), ceil_div(most_keys, tiling.KEYS))
        partials = self._partials(row_tiles * workers * sharing.LIVE_ROWS)
        arguments = self.result, partials, arrivals(self._cache, row_tiles), self._batch(span)
        kernels.kernel("decode_attention", **self._defines, **tiling._asdict(), **sharing._asdict()).launch(
            (row_tiles, workers), tiling.threads(layer), *arguments, shared=tiling.shared_memory(layer)
        )

    def follow(self, plan: Plan, long_spans: Tensor) -> None:
        """For a plan's tasks, and for spans that it has left."""
        layer = self._layer
        tiling = tilings.split_tiling(self._gpu, layer)
        partials = self._partials(plan.division.partial_rows * layer.kv_heads)
        arguments = self.result, partials, plan.integers, self._batch(long_spans)
        kernels.kernel("split_attention", **self._defines, **tiling._asdict()).launch(
            (layer.kv_heads, plan.division.split.workers),
            tiling.threads(layer),
            *arguments,
            shared=tiling.shared_memory(layer),
        )
        if len(long_spans):
            self.prefill(long_spans, plan, partials)
        slices = min(len(self._query), MOST_TOKENS) * layer.kv_heads * layer.group * layer.value_dim // VECTOR
        blocks = min(ceil_div(slices, _MERGING_THREADS), 4 * self._gpu.multiprocessors)
        kernels.kernel("merge_attention", **self._defines, KEYS=tiling.KEYS, MERGERS=_MERGING_THREADS).launch(
            (blocks,), _MERGING_THREADS, *arguments
        )

    def prefill(self, spans: Tensor, plan: Plan | None = None, partials: Tensor | None = None) -> None:
        """For spans whose keys are not cut, and on Hopper for a plan's medium spans."""
        gpu = self._gpu
        layer = self._layer
        if tilings.has_wgmma(gpu, layer):
            wgmma = tilings.wgmma_tiling(gpu, layer)
            planned = (plan.integers, plan.division.wgmma.workers) if plan else (None, 0)
            arguments = self.result, partials, *planned, self._batch(spans), *self._cache_maps(wgmma.BOX_KEYS)
            kernels.kernel("prefill_attention_wgmma", **self._defines, **wgmma._asdict()).launch(
                (gpu.multiprocessors,), 128 * (1 + wgmma.CONSUMERS), *arguments, shared=wgmma.shared_memory(layer)
            )
        else:
            tiling = tilings.prefill_tiling(gpu, layer)
            kernels.kernel("prefill_attention", **self._defines, **tiling._asdict()).launch(
                (tiling.resident_blocks(gpu, layer),),
                tiling.threads(layer),
                self.result,
                self._batch(spans),
                shared=tiling.shared_memory(layer),
            )

    def sparse(self, selection: Selected) -> None:
        """For every token, whichever span it is in."""
        assert self._table is not None
        check_cache(self._cache, self._table, *selection)
        layer = self._layer
        _, lists, width = selection.lists.shape
        if lists not in (1, layer.kv_heads):
            raise ValueError(
                f"A selection must have one list, or one for each of {layer.kv_heads} KV heads, not {lists}."
            )
        self.token_by_token("sparse_attention", {}, width, (selection.lists, lists, width, selection.slots))

    def token_by_token(self, name: str, defines: dict[str, int], most_keys: int, own: tuple[object, ...]) -> None:
        """Launch a kernel that finds each token's keys by its `own` arguments. See `part_of_token` in piece.cuh."""
        layer = self._layer
        tokens = len(self._query)
        tiling = tilings.split_tiling(self._gpu, layer)
        row_tiles = layer.kv_heads * ceil_div(layer.group, tiling.rows)
        room = tiling.resident_blocks(self._gpu, layer) // (tokens * row_tiles)
        parts = max(1, min(room, ceil_div(most_keys, tiling.KEYS), _MOST_SELECTED_PARTS))
        partials = self._partials(tokens * parts * layer.kv_heads * layer.group if parts > 1 else 0)
        batch = self._batch(self._query[:0])  # There are no spans.
        arguments = self.result, partials, *own, batch
        kernels.kernel(name, **self._defines, **defines, **tiling._asdict()).launch(
            (tokens, row_tiles, parts), tiling.threads(layer), *arguments, shared=tiling.shared_memory(layer)
        )
        if parts > 1:
            blocks = ceil_div(self.result.numel() // VECTOR, _MERGING_THREADS)
            kernels.kernel("merge_selected", **self._defines, KEYS=tiling.KEYS).launch(
                (blocks,), _MERGING_THREADS, self.result, partials, tokens, parts, batch
            )

    def _cache_maps(self, box_keys: int) -> list[ctypes.Array[ctypes.c_char]]:
        """Of the keys and of the values, as matrices with a row for each token."""
        parts = self._cache.flatten(1, 2).flatten(2)
        if not box_keys:
            parts = torch.empty_like(parts, device="meta")  # gives blank maps, which the kernel does not read
        first_value_column = self._layer.head_stride - self._layer.value_dim
        return [tensor_map(parts[0], box_keys), tensor_map(parts[-1, :, first_value_column:], box_keys)]

    def _partials(self, rows: int) -> Tensor:
        return self.result.new_empty((rows, self._layer.partial_floats), dtype=torch.float32)

    def _batch(self, spans: Tensor) -> _Batch:
        layer = self._layer
        query = self._query
        table = self._table
        keys, values = keys_and_values(self._cache, layer.key_dim, layer.value_dim)
        tensors = query, keys, values, table, spans, self._sinks, *(self._scoring.bias or (None, None))
        return _Batch(
            *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
            span_count=len(spans),
            table_stride=0 if table is None else table.stride(0),
            token_stride=query.stride(0),
            head_stride=query.stride(1),
            window=layer.window or NO_WINDOW,
            scale=self._scoring.scale,
            softcap=self._scoring.softcap,
        )


def arrivals(cache: Tensor, count: int) -> Tensor:
    """Zeroed counters, which the decode kernel leaves zeroed."""
    return kept_with(cache, ("arrivals", count), lambda: cache.new_zeros(count, dtype=torch.int32))
