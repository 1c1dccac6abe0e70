"""Divide a step's attention among the GPU's blocks, and find the prefixes that its spans share. See plan.cuh."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import attention_tilings as tilings
from autodeploy.custom_ops.attention.kv_cache import check_cache
from autodeploy.custom_ops.attention.layer import NO_WINDOW, Layer, pinned_length
from autodeploy.custom_ops.launch import kernel as kernels
from autodeploy.custom_ops.launch.library import cuda, fake, op
from autodeploy.custom_ops.launch.vectors import ceil_div

MOST_SPANS = 1024  # these three mirror plan.cuh
MOST_TOKENS = 2048
_MOST_WORKERS = 512
_PLAN_INTEGERS = 4 + 2 * _MOST_WORKERS + 5 * MOST_TOKENS + 18 * MOST_SPANS  # of a `Plan`; the kernel checks it

_DRAFTED_TOKENS = 8  # speculation's spans are short spans, whatever the group's size
_MOST_ABSORBED_TOKENS = 128  # a latent span past this is quicker to expand
_MOST_ROWS_ALONE = 16  # of a span that decode_attention takes


class _Rules(ctypes.Structure):
    """`Rules` of plan_attention.cu."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("group", "tokens_per_block", "window", "chunk")),
        *((name, ctypes.c_int) for name in ("short_tokens", "medium_tokens", "medium_line", "shares_prefixes")),
        *((name, ctypes.c_int * 2) for name in ("tile_rows", "tile_keys", "workers")),
    )


class Line(NamedTuple):
    """The tiles of one kernel's tasks, and how many workers share them for each KV head."""

    tile_rows: int
    tile_keys: int
    workers: int


class Division(NamedTuple):
    """All of a plan that shapes alone decide."""

    split: Line
    wgmma: Line
    rest: int  # how many spans it may leave to a prefill kernel
    partial_rows: int  # for each KV head

    @staticmethod
    def of(gpu: kernels.Gpu, layer: Layer, tokens: int, table: Tensor, decodes: int, prefills: int) -> "Division":
        pinned = pinned_length(table, layer.tokens_per_block, layer.window)
        planned_tokens = min(tokens, MOST_TOKENS)

        def line(rows: int, keys: int, blocks: int) -> Line:
            # A token is in at most two tasks, and has at most this many places in the line for each.
            places = ceil_div(layer.group, rows) * (ceil_div(pinned, keys) + 2)
            return Line(rows, keys, min(blocks // layer.kv_heads, 2 * planned_tokens * places, _MOST_WORKERS))

        tiling = tilings.split_tiling(gpu, layer)
        split = line(tiling.rows, tiling.KEYS, max(tiling.resident_blocks(gpu, layer), layer.kv_heads))
        wgmma = Line(0, 0, 0)
        if prefills and tilings.has_wgmma(gpu, layer):
            wgmma_tiling = tilings.wgmma_tiling(gpu, layer)
            wgmma = line(wgmma_tiling.rows(layer), wgmma_tiling.KEYS, gpu.multiprocessors)
        overflows = tokens > MOST_TOKENS or decodes > MOST_SPANS
        partial_rows = 2 * planned_tokens * layer.group + sum(each.workers * each.tile_rows for each in (split, wgmma))
        return Division(split, wgmma, prefills + (decodes if overflows else 0), partial_rows)


class Plan(NamedTuple):
    """The result of plan_attention.cu."""

    division: Division
    integers: Tensor

    @property
    def rest(self) -> Tensor:
        """The spans that have no task."""
        return self.integers[_PLAN_INTEGERS:].view(-1, 4)


def needs_plan(layer: Layer, tokens: int, decodes: Tensor, prefills: Tensor) -> bool:
    """An encoder's step has no earlier keys, so it needs none. Nor does one short span alone."""
    if not layer.causal and not len(decodes):
        return False
    is_alone = len(decodes) == 1 and not len(prefills)
    return not (is_alone and (tokens == 1 or tokens * layer.group <= _MOST_ROWS_ALONE))


def make_plan(
    gpu: kernels.Gpu,
    layer: Layer,
    tokens: int,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    made: Tensor | None = None,
) -> Plan:
    """`made` is the result of plan_attention for an earlier layer of the pool, which saves the launch."""
    division = Division.of(gpu, layer, tokens, table, len(decodes), len(prefills))
    size = _PLAN_INTEGERS + 4 * division.rest
    if made is not None:
        return Plan(division, made.new_empty(size) if made.is_meta else made.view(size))

    lines = division.split, division.wgmma
    medium_line = 1 if division.wgmma.workers else 0
    # A span is cut if its row tiles alone would leave workers idle.
    medium_tokens = lines[medium_line].workers * lines[medium_line].tile_rows // layer.group
    rules = _Rules(
        group=layer.group,
        tokens_per_block=layer.tokens_per_block,
        window=layer.window or NO_WINDOW,
        chunk=layer.chunk,
        short_tokens=max(_DRAFTED_TOKENS, division.split.tile_rows // layer.group),
        medium_tokens=min(medium_tokens, _MOST_ABSORBED_TOKENS if layer.latent else MOST_TOKENS // 2),
        medium_line=medium_line,
        shares_prefixes=not layer.window and not layer.chunk,  # behind a window, the table's entries are stale
        tile_rows=tuple(line.tile_rows for line in lines),
        tile_keys=tuple(line.tile_keys for line in lines),
        workers=tuple(line.workers for line in lines),
    )
    plan = Plan(division, table.new_empty(size))
    spans = decodes, len(decodes), prefills, len(prefills)
    kernels.kernel("plan_attention", PLAN_INTEGERS=_PLAN_INTEGERS).launch(
        (1,), MOST_SPANS, plan.integers, plan.rest, division.rest, *spans, table, table.stride(0), rules
    )
    return plan


@op()
def plan_attention(
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    *,
    window: int,
    chunk: int,
    key_dim: int,
    value_dim: int,
    causal: bool = True,
) -> Tensor:
    """The `plan` of cached_attention or latent_attention, for every layer of a step that has this table and shapes.

    Of `query` and `cache`, only the shapes count. `key_dim` is the size of a key in the cache. Only the kernels read
    a plan, and its size depends on the GPU, so this reference gives an empty one.
    """
    return table.new_empty(0)


@fake(plan_attention)
def _(query: Tensor, cache: Tensor, table: Tensor, *args: object, **kwargs: object) -> Tensor:
    return table.new_empty(0)


@cuda(plan_attention)
def _(
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    *,
    window: int,
    chunk: int,
    key_dim: int,
    value_dim: int,
    causal: bool = True,
) -> Tensor:
    check_cache(cache, table, decodes, prefills)
    as_attended = torch.empty((0, query.shape[1], key_dim), dtype=query.dtype, device="meta")
    layer = Layer.of(as_attended, cache, window, chunk, value_dim, causal)
    if not needs_plan(layer, len(query), decodes, prefills):
        return table.new_empty(0)
    return make_plan(kernels.current_gpu(), layer, len(query), table, decodes, prefills).integers
