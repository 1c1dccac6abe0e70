"""The recurrence of state-space models and of linear attention with the gated delta rule.

Each head has a matrix S of [value_dim, key_dim] as its state. For each token in turn:

    S *= exp(decay * rate)
    S += step * outer(value - S @ key if delta_rule else value, key)
    result = scale * S @ query + skip * value

A state-space model calls query, key, value, step, rate and skip C, B, x, dt, A and D, and its decay is dt too.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.kernel import current_gpu, kernel
from autodeploy.custom_ops.library import cuda, fake, op, references
from autodeploy.custom_ops.state import (
    dense_rows,
    kernel_arguments,
    over_sequences,
    over_spans,
    part,
    scalar_defines,
    with_strides,
)
from autodeploy.custom_ops.vectors import aligned, ceil_div

_THREADS, _ROWS, _MAX_KEY_DIM = 256, 32, 256  # as in csrc/scan.cu
_CHUNK_THREADS, _CHUNK = 128, 64  # as in csrc/scan_chunks.cuh
# Enough to fill a GPU. A block for each span would mostly be blocks for padding.
_SPANS_AT_ONCE, _PROMPTS_AT_ONCE = 64, 16


def state_shape(key: Tensor, value: Tensor) -> tuple[int, ...]:
    return *value.shape[1:], key.shape[2]


def unsupported(key: Tensor, decay: Tensor) -> str | None:
    """Why the kernel does not cover a case, if it does not."""
    _, groups, key_dim = key.shape
    if key_dim % 4 or key_dim > _MAX_KEY_DIM:
        return f"a state size of {key_dim} is not a multiple of 4 up to {_MAX_KEY_DIM}"
    if decay.shape[2] > 1 and decay.shape[1] != groups:
        return "heads that share a key have a decay for each of its values"
    return None


def _advance(inputs: Any, delta_rule: bool, normalize: bool, scale: float, rows: slice, state: Tensor) -> Tensor:
    *per_token, rate, skip = inputs
    query, key, value, step, decay = (tensor[rows].float() for tensor in per_token)
    if normalize:
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(len(state) // x.shape[1], 1)[:, :, None] for x in (query * scale, key))
    kept = (decay if rate is None else decay * rate).exp()[:, :, None]
    result = torch.empty_like(value)
    for token, new in enumerate(value[:, :, None]):
        state *= kept[token]
        change = new - key[token] @ state.mT if delta_rule else new
        state.addcmul_(change.mT * step[token, :, None, None], key[token])
        result[token] = (query[token] @ state.mT)[:, 0]
    return (result if skip is None else result + skip[:, None] * value).to(per_token[2].dtype)


@op()
def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    decay: Tensor,
    rate: Tensor | None,
    skip: Tensor | None,
    positions: Tensor,
    *,
    delta_rule: bool,
    normalize: bool,
    scale: float,
) -> Tensor:
    """Over packed whole sequences, which start where `positions` is 0. `normalize` makes queries and keys unit vectors.

    query, key: [tokens, groups, key_dim], each shared by neighbouring heads
    value: [tokens, heads, value_dim], of the same dtype. The rest are float32.
    step: [tokens, heads]
    decay: [tokens, heads, 1 or key_dim]
    rate: [heads, 1 or key_dim]
    skip: [heads]
    """
    advance = partial(_advance, (query, key, value, step, decay, rate, skip), delta_rule, normalize, scale)
    return over_sequences(advance, positions, state_shape(key, value))


@op(mutates=("states",))
def cached_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    decay: Tensor,
    rate: Tensor | None,
    skip: Tensor | None,
    states: Tensor,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    *,
    delta_rule: bool,
    normalize: bool,
    scale: float,
    offset: int,
    tokens_per_block: int,
    backend: str,
) -> Tensor:
    """The same for spans that continue from `states` (see state.py)."""
    advance = partial(_advance, (query, key, value, step, decay, rate, skip), delta_rule, normalize, scale)
    own, spans = part(states, offset, state_shape(key, value)), torch.cat([decodes, prefills])
    return over_spans(advance, value.new_zeros(value.shape), own, table, spans, tokens_per_block)


@fake(scan)
@fake(cached_scan)
def _(query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object) -> Tensor:
    return value.new_empty(value.shape)


@cuda(cached_scan)
def _(*args: Any, **options: Any) -> Tensor:
    if options["backend"] == "torch":
        return references[cached_scan](*args, **options)
    query, key, value, step, decay, rate, skip, states, table, decodes, prefills = args
    if obstacle := unsupported(key, decay):
        raise ValueError(f"The scan kernel cannot run: {obstacle}.")
    own, result = part(states, options["offset"], state_shape(key, value)), value.new_empty(value.shape)
    _, heads, value_dim, key_dim = own.shape
    defines = {
        **scalar_defines(value.dtype),
        "GROUPS": key.shape[1],
        "HEADS": heads,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "DELTA_RULE": options["delta_rule"],
        "NORMALIZE": options["normalize"],
        "TOKENS_PER_BLOCK": options["tokens_per_block"],
    }
    rate, skip = (None if weight is None else weight.contiguous() for weight in (rate, skip))
    rates, scale = 0 if rate is None else rate.shape[1], float(options["scale"])
    rows = [dense_rows(x) for x in (query, key, value, step, decay)]
    # A state is rounded for the tensor cores, and could overflow float16.
    chunked = value.dtype == torch.bfloat16 and key_dim in (64, 128) and value_dim % _CHUNK == 0
    chunked &= decay.shape[2] == 1 and rates <= 1 and _chunk_memory(defines) <= current_gpu().shared_memory
    if chunked and len(prefills):
        _scan_chunks(
            defines, result, rows, rate, skip, scale, prefills, kernel_arguments(own, table, decodes, prefills)
        )
        prefills = prefills[:0]
    if spans := len(decodes) + len(prefills):
        kernel("scan", **defines, KEY_DECAY=decay.shape[2] > 1, RATES=rates).launch(
            (key.shape[1] * ceil_div(heads // key.shape[1] * value_dim, _ROWS), min(spans, _SPANS_AT_ONCE)),
            _THREADS,
            *(result, *with_strides(*rows), rate, skip, scale),
            *kernel_arguments(own, table, decodes, prefills),
        )
    return result


def _scan_chunks(
    defines: dict[str, int],
    result: Tensor,
    rows: list[Tensor],
    rate: Tensor | None,
    skip: Tensor | None,
    scale: float,
    prefills: Tensor,
    batch: tuple[Any, ...],
) -> None:
    """Fill the rows of `result` that belong to `prefills`, as csrc/scan_chunks.cuh describes."""
    (tokens, heads, value_dim), (query, key, value), (step, decay) = result.shape, map(aligned, rows[:3]), rows[3:]
    triangles = result.new_empty((tokens, heads, (1 + defines["DELTA_RULE"]) * _CHUNK))
    factors = step.new_empty((tokens, heads, 4))
    tile_bytes = 2 * _CHUNK * 2 * defines["KEY_DIM"]  # of a chunk's queries and keys
    kernel("prepare_chunks", **defines).launch(
        (tokens // _CHUNK + len(prefills), heads),
        _CHUNK_THREADS,
        *(
            triangles,
            factors,
            *with_strides(query, key, step, decay),
            rate,
            scale,
            prefills.contiguous(),
            len(prefills),
        ),
        shared=max(tile_bytes, 4 * _CHUNK * (_CHUNK + 4)),
    )
    kernel("scan_chunks", **defines).launch(
        (heads * value_dim // _CHUNK, min(len(prefills), _PROMPTS_AT_ONCE)),
        _CHUNK_THREADS,
        *(result, triangles, factors, *with_strides(query, key, value), skip, *batch),
        shared=_chunk_memory(defines),
    )


def _chunk_memory(defines: dict[str, int]) -> int:
    """Two stages of csrc/scan_chunks.cu: each token's query, key, values, triangles and factors."""
    return 2 * _CHUNK * (2 * (2 * defines["KEY_DIM"] + (2 + defines["DELTA_RULE"]) * _CHUNK) + 16)
