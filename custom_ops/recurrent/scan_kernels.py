"""Choose and launch the kernels of cached_scan: chunks on tensor cores where they can serve, else token by token."""

import ctypes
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
        "KEY_DECAY": decay.shape[2] > 1,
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
    chunked &= rates <= 1 and _chunk_memory(defines) <= current_gpu().shared_memory
    if chunked and len(prefills):
        batch = kernel_arguments(states, table, decodes, prefills)
        _scan_chunks(defines, result, rows, rate, skip, scale, prefills, batch)
        prefills = prefills[:0]
    if spans := len(decodes) + len(prefills):
        # A decay for each value of the key is one more vector to read for each token, which two rows then share.
        own_rows = 2 if defines["KEY_DECAY"] and key_dim <= 128 else 1
        kernel("scan", **defines, RATES=rates, OWN_ROWS=own_rows).launch(
            (key.shape[1] * ceil_div(heads // key.shape[1] * value_dim, _ROWS), min(spans, _SPANS_AT_ONCE)),
            _THREADS // own_rows,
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
    key_dim = defines["KEY_DIM"]
    chunks = tokens // _CHUNK + len(prefills)
    decayed_heads = heads if defines["KEY_DECAY"] else 0
    decayed_rows = result.new_empty((tokens, decayed_heads, 3, key_dim))
    kept = step.new_empty((chunks, decayed_heads, key_dim))
    decayed = (ctypes.c_void_p * 2)(decayed_rows.data_ptr(), kept.data_ptr())  # KeyDecay of scan_chunks.cuh
    tile_bytes = 2 * _CHUNK * 2 * key_dim  # of a chunk's queries and keys
    sum_bytes = 4 * _CHUNK * (key_dim + 8) * defines["KEY_DECAY"]
    kernel("prepare_chunks", **defines).launch(
        (chunks, heads),
        _CHUNK_THREADS,
        *(triangles, factors, decayed, *with_strides(query, key, step, decay), rate, scale),
        *(prefills.contiguous(), len(prefills)),
        shared=max(tile_bytes + sum_bytes, 4 * _CHUNK * (_CHUNK + 4)),
    )
    kernel("scan_chunks", **defines).launch(
        (heads * value_dim // _CHUNK, min(len(prefills), _PROMPTS_AT_ONCE)),
        _CHUNK_THREADS,
        *(result, triangles, factors, decayed, *with_strides(query, key, value, decay), rate, skip, *batch),
        shared=_chunk_memory(defines),
    )


def _chunk_memory(defines: dict[str, int]) -> int:
    """Two stages of scan_chunks.cu: each token's query, key, values, triangles and factors."""
    stage = _CHUNK * (2 * (2 * defines["KEY_DIM"] + (2 + defines["DELTA_RULE"]) * _CHUNK) + 16)
    for_key_decay = _CHUNK * 2 * defines["KEY_DIM"] + 1024  # one more key for each token, and what the state keeps
    return 2 * (stage + for_key_decay * defines["KEY_DECAY"])
