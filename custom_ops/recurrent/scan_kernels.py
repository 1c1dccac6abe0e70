"""Choose and launch the kernels of cached_scan: chunks on tensor cores where they can serve, else token by token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.vectors import aligned, ceil_div, dense_weight
from autodeploy.custom_ops.recurrent.state import dense_rows, kernel_arguments, scalar_defines, with_strides

MAX_KEY_DIM = 256
# These must equal scan.cu's.
_THREADS = 256
_ROWS = 32
# These must equal scan_chunks.cuh's.
_CHUNK_THREADS = 128
_CHUNK = 64
# Enough to fill a GPU. A block for each span would mostly be blocks for padding.
_SPANS_AT_ONCE = 64
_PROMPTS_AT_ONCE = 16


def run(
    inputs: Sequence[Any], states: Tensor, table: Tensor, decodes: Tensor, prefills: Tensor, options: dict[str, Any]
) -> Tensor:
    """`inputs` are cached_scan's arguments up to `skip`, and `states` is the op's own part."""
    query, key, value, step, decay, rate, skip = inputs
    if {query.dtype, key.dtype} != {value.dtype} or {step.dtype, decay.dtype} != {torch.float32}:
        raise ValueError(f"The scan kernels need queries and keys of {value.dtype}, and steps and decays of float32.")
    result = value.new_empty(value.shape)
    _, heads, value_dim, key_dim = states.shape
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
    rate, skip = (None if weight is None else dense_weight(weight, torch.float32) for weight in (rate, skip))
    rates = 0 if rate is None else rate.shape[1]
    scale = float(options["scale"])
    rows = [dense_rows(x) for x in (query, key, value, step, decay)]
    # A state is rounded for the tensor cores, and could overflow float16.
    chunked = value.dtype == torch.bfloat16 and key_dim in (64, 128) and value_dim % _CHUNK == 0
    chunked &= decay.shape[2] == 1 and rates <= 1 and _chunk_memory(defines) <= current_gpu().shared_memory
    if chunked and len(prefills):
        batch = kernel_arguments(states, table, decodes, prefills)
        _scan_chunks(defines, result, rows, rate, skip, scale, prefills, batch)
        prefills = prefills[:0]
    if spans := len(decodes) + len(prefills):
        kernel("scan", **defines, KEY_DECAY=decay.shape[2] > 1, RATES=rates).launch(
            (key.shape[1] * ceil_div(heads // key.shape[1] * value_dim, _ROWS), min(spans, _SPANS_AT_ONCE)),
            _THREADS,
            *(result, *with_strides(*rows), rate, skip, scale),
            *kernel_arguments(states, table, decodes, prefills),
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
    """Fill the rows of `result` that belong to `prefills`, as scan_chunks.cuh describes."""
    (tokens, heads, value_dim) = result.shape
    (query, key, value) = map(aligned, rows[:3])
    (step, decay) = rows[3:]
    triangles = result.new_empty((tokens, heads, (1 + defines["DELTA_RULE"]) * _CHUNK))
    factors = step.new_empty((tokens, heads, 4))
    tile_bytes = 2 * _CHUNK * 2 * defines["KEY_DIM"]  # of a chunk's queries and keys
    kernel("prepare_chunks", **defines).launch(
        (tokens // _CHUNK + len(prefills), heads),
        _CHUNK_THREADS,
        *(triangles, factors, *with_strides(query, key, step, decay), rate, scale),
        *(prefills.contiguous(), len(prefills)),
        shared=max(tile_bytes, 4 * _CHUNK * (_CHUNK + 4)),
    )
    kernel("scan_chunks", **defines).launch(
        (heads * value_dim // _CHUNK, min(len(prefills), _PROMPTS_AT_ONCE)),
        _CHUNK_THREADS,
        *(result, triangles, factors, *with_strides(query, key, value), skip, *batch),
        shared=_chunk_memory(defines),
    )


def _chunk_memory(defines: dict[str, int]) -> int:
    """Two stages of scan_chunks.cu: each token's query, key, values, triangles and factors."""
    return 2 * _CHUNK * (2 * (2 * defines["KEY_DIM"] + (2 + defines["DELTA_RULE"]) * _CHUNK) + 16)
