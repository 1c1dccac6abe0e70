"""One softmax over a window of tokens and the entries of earlier groups, each of which is both key and value."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.attention_kernels import Launcher, Scoring
from autodeploy.custom_ops.attention.cached_attention import unsupported
from autodeploy.custom_ops.attention.kv_cache import check_cache
from autodeploy.custom_ops.attention.layer import Layer, pinned_length
from autodeploy.custom_ops.compressed.group_cache import entries_of, group_defines, places
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path

_MOST_SCORES = 1 << 25  # that the reference holds at once


class _Options(NamedTuple):
    scale: float
    window: int
    group_size: int


@op()
def compressed_attention(
    query: Tensor,
    key: Tensor,
    entries: Tensor,
    positions: Tensor,
    sinks: Tensor | None,
    selected: Tensor | None,
    *,
    scale: float,
    window: int,
    group_size: int,
) -> Tensor:
    """A token sees the last `window` keys, its own included, and the entries of the groups that are complete.

    query: [tokens, heads, dim]. A sequence starts wherever `positions` is 0.
    key, entries: [tokens, dim]. A group's entry is in the row of its last token.
    selected: select_keys' lists [tokens, 1, width], for groups of this size. Only the listed groups are then seen.
    """
    starts = (positions == 0).nonzero().flatten().tolist()
    options = _Options(scale, window, group_size)
    result = torch.empty_like(query, memory_format=torch.contiguous_format)
    for start, end in pairwise([*starts, len(positions)]):
        rows = torch.arange(start, end, device=query.device)
        own_entries = entries[start:end][group_size - 1 :: group_size]
        _attend(result, rows, query, key[start:end].__getitem__, own_entries, positions, sinks, selected, options)
    return result


@op()
def cached_compressed_attention(
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    group_cache: Tensor,
    group_table: Tensor,
    slots: Tensor,
    positions: Tensor,
    sinks: Tensor | None,
    selected: Tensor | None,
    *,
    scale: float,
    window: int,
    group_size: int,
    backend: str,
) -> Tensor:
    """The same for a latent cache of keys and a cache of groups, which already hold this step's."""
    options = _Options(scale, window, group_size)
    result = torch.empty_like(query, memory_format=torch.contiguous_format)
    tokens_per_block = cache.shape[2]
    for slot in slots.unique().tolist():
        rows = (slots == slot).nonzero().flatten()
        ends = torch.arange(1, (int(positions[rows].max()) + 1) // group_size + 1, device=rows.device) * group_size - 1
        index = places(group_cache, group_table, slot, ends, group_size)
        entries = entries_of(group_cache, query.shape[2], group_size)[index]

        def keys_at(wanted: Tensor, blocks: Tensor = table[slot]) -> Tensor:
            return cache[0, blocks[wanted // tokens_per_block], wanted % tokens_per_block, 0]

        _attend(result, rows, query, keys_at, entries, positions, sinks, selected, options)
    return result


def _attend(
    result: Tensor,
    rows: Tensor,
    query: Tensor,
    keys_at: Callable[[Tensor], Tensor],
    entries: Tensor,
    positions: Tensor,
    sinks: Tensor | None,
    selected: Tensor | None,
    options: _Options,
) -> None:
    """Fill these rows of `result`, which are tokens of one sequence. `entries` has a row for each of its groups."""
    heads = query.shape[1]
    groups = torch.arange(len(entries), device=query.device)
    for some in rows.split(max(1, min(256, _MOST_SCORES // (heads * (len(entries) + options.window + 256))))):
        own = positions[some, None]
        near = torch.arange(max(0, int(own.min()) - options.window + 1), int(own.max()) + 1, device=query.device)
        sees_key = (near <= own) & (near > own - options.window)
        sees_entry = groups < (own + 1) // options.group_size
        if selected is not None:
            # A list has the tokens of its groups in order. A -1 and the unfinished group go to an extra column.
            listed = selected[some, 0, :: options.group_size].long() // options.group_size
            columns = listed.where((listed >= 0) & (listed < len(entries)), len(entries))
            sees_entry &= sees_entry.new_zeros(len(some), len(entries) + 1).scatter_(1, columns, True)[:, :-1]
        keys = torch.cat([keys_at(near), entries]).float()
        scores = query[some].float() @ keys.T * options.scale
        scores.masked_fill_(~torch.cat([sees_key, sees_entry], 1)[:, None], -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None].expand(len(some), -1, -1)], 2)
        result[some] = (scores.softmax(2)[..., : len(keys)] @ keys).to(result.dtype)


@fake(compressed_attention)
@fake(cached_compressed_attention)
def _(query: Tensor, *args: object, **options: object) -> Tensor:
    return query.new_empty(query.shape)


@cuda(cached_compressed_attention)
def _(*tensors: Any, **options: Any) -> Tensor:
    query, cache, table, group_cache, group_table, slots, positions, sinks, selected = tensors
    dim = query.shape[2]
    if options["backend"] == "torch":
        return references[cached_compressed_attention](*tensors, **options)
    if reason := unsupported(query, cache, dim):
        return torch_path(cached_compressed_attention, reason)(*tensors, **options)
    lists = [] if selected is None else [selected.contiguous()]
    check_cache(cache, table, slots, positions, *lists)
    check_cache(group_cache, group_table)
    if {cache.dtype, group_cache.dtype} != {query.dtype} or cache.shape[2] != group_cache.shape[2]:
        raise ValueError(f"Both caches must be {query.dtype}, and have blocks of equally many tokens.")

    window = options["window"]
    group_size = options["group_size"]
    width = 0 if selected is None else selected.shape[2]
    most_groups = (width or pinned_length(group_table, cache.shape[2], window=0)) // group_size
    layer = Layer.of(query, cache, window=0, chunk=0, value_dim=dim)
    launcher = Launcher(kernel.current_gpu(), layer, query, cache, table, Scoring(sinks, options["scale"], 0.0))
    launcher.token_by_token(
        "compressed_attention",
        {**group_defines(group_cache, dim, group_size), "WINDOW": window, "LIST_WIDTH": width},
        window + most_groups,
        (group_cache, group_table, group_table.stride(0), lists[0] if lists else None, slots, positions),
    )
    return launcher.result
