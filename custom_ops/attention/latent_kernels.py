"""Choose and launch the kernels of latent attention. See docs/latent-attention.md for its two forms."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.attention_kernels import Launcher, Scoring, Selected
from autodeploy.custom_ops.attention.kv_cache import check_cache, kept_with
from autodeploy.custom_ops.attention.layer import NO_WINDOW, Layer
from autodeploy.custom_ops.attention.plan_attention import Plan, make_plan, needs_plan
from autodeploy.custom_ops.launch import kernel as kernels
from autodeploy.custom_ops.launch.vectors import VECTOR, aligned, ceil_div
from autodeploy.custom_ops.linear.fp8 import FP8

EXPANDED_TOKENS = 65_536  # the most that one step expands, earlier tokens included


class Sizes(NamedTuple):
    """Definitions of latent_linear.cu."""

    HEADS: int
    RANK: int
    OWN: int
    SHARED: int
    VALUE: int

    @staticmethod
    def of(query: Tensor, cache: Tensor, weight: Tensor) -> "Sizes":
        heads, outputs, rank = weight.shape
        shared = cache.shape[-1] - rank
        own = query.shape[2] - shared
        return Sizes(heads, rank, own, shared, outputs - own)

    @property
    def expanded_dim(self) -> int:
        return self.OWN + self.SHARED + self.VALUE


class _Job(NamedTuple):
    """Definitions of latent_linear.cu and head_linear.cuh."""

    JOB: int
    COLUMNS: int
    WARPS: int
    WARP_ROWS: int


_ABSORB = _Job(0, 64, 4, 16)
_PROJECT = _Job(1, 32, 4, 16)
_EXPAND = _Job(2, 128, 8, 32)


def absorbed_example(query: Tensor, cache: Tensor) -> Tensor:
    """A meta tensor like the queries once the key projection has moved to them, with no tokens."""
    return torch.empty((0, query.shape[1], cache.shape[-1]), dtype=query.dtype, device="meta")


def run(
    gpu: kernels.Gpu,
    layer: Layer,
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    weight: Tensor,
    scoring: Scoring,
    made_plan: Tensor | None = None,
    selection: Selected | None = None,
) -> Tensor:
    """latent_attention for a case that the kernels cover. `layer` is that of the absorbed form."""
    check_cache(cache, table, decodes, prefills)
    sizes = Sizes.of(query, cache, weight)
    query = aligned(query)
    if min(sizes) < 0 or (weight.dtype, len(weight), cache.shape[3]) != (query.dtype, query.shape[1], 1):
        raise ValueError(
            f"A weight of {weight.dtype} {tuple(weight.shape)} does not fit queries of {query.dtype} "
            f"{tuple(query.shape)} and a cache of {tuple(cache.shape)}."
        )
    if not weight.is_contiguous() or weight.storage_offset() % VECTOR:
        raise ValueError("The weight of latent attention must be contiguous and start on a multiple of 16 bytes.")

    def linear(job: _Job, out: Tensor, x: Tensor, count: Tensor | None, sources: Tensor | None = None) -> Tensor:
        inputs = sizes.OWN if job is _ABSORB else sizes.RANK
        tiles = ceil_div(out.shape[2] - (0 if job is _PROJECT else sizes.SHARED), job.COLUMNS)
        shared = job.COLUMNS * 64 * (ceil_div(inputs, 32) | 1)
        room = min(4, gpu.shared_memory // shared) * gpu.multiprocessors // (tiles * sizes.HEADS)
        groups = max(1, min(room, ceil_div(len(out), job.WARPS * job.WARP_ROWS)))
        defines = {"BF16": out.dtype == torch.bfloat16, "FP8_CACHE": x.dtype == FP8, **sizes._asdict(), **job._asdict()}
        kernels.kernel("latent_linear", **defines).launch(
            (tiles, sizes.HEADS, groups),
            32 * job.WARPS,
            *(out, x, weight, sources, count, len(out), *x.stride()[:2]),
            shared=shared,
        )
        return out

    plan = None
    split = None
    if not selection and needs_plan(layer, len(query), decodes, prefills):
        plan = make_plan(gpu, layer, len(query), table, decodes, prefills, made_plan)
        # An expanded span's keys are numbered from its first, so its chunks would begin in the wrong places.
        if len(prefills) and gpu.capability == 90 and not layer.chunk:
            split = _split(cache, table, plan, layer.window)
    tokens = split.tokens if split else None
    absorbed = linear(_ABSORB, query.new_empty((*query.shape[:2], cache.shape[-1])), query, tokens)
    launcher = Launcher(gpu, layer, absorbed, cache, table, scoring)
    if selection:
        launcher.sparse(selection)
    elif plan:
        launcher.follow(plan, split.absorbed if split else plan.rest)
    else:
        launcher.decode(decodes)
    result = linear(_PROJECT, query.new_empty((*query.shape[:2], sizes.VALUE)), launcher.result, tokens)
    if split:  # last, as the projection may have filled these spans' rows with anything
        shape = len(split.sources), sizes.HEADS, sizes.expanded_dim
        expanded = kept_with(cache, (shape, query.dtype), lambda: query.new_empty(shape))
        linear(_EXPAND, expanded, cache[0].flatten(0, 1).expand(-1, sizes.HEADS, -1), split.rows, split.sources)
        as_cache = expanded[None, None]
        unpaged = Layer.of(query, as_cache, layer.window, 0, sizes.VALUE)._replace(tokens_per_block=0)
        Launcher(gpu, unpaged, query, as_cache, None, scoring, result).prefill(split.expanded)
    return result


class _Split(NamedTuple):
    """The results of split_prefills.cu."""

    expanded: Tensor
    absorbed: Tensor
    sources: Tensor
    rows: Tensor
    tokens: Tensor


def _split(cache: Tensor, table: Tensor, plan: Plan, window: int) -> _Split:
    _, blocks, tokens_per_block, _, _ = cache.shape
    spans = plan.rest
    capacity = min(EXPANDED_TOKENS, tokens_per_block * min(blocks, table.numel()))
    split = _Split(*(table.new_empty(shape) for shape in (spans.shape, spans.shape, capacity, 1, 1)))
    paging = table, table.stride(0), tokens_per_block
    kernels.kernel("split_prefills").launch(
        (len(spans),), 512, *split, spans, plan.integers, *paging, window or NO_WINDOW, capacity
    )
    return split
