"""The product of FP8 tokens and weights on a GPU: our kernel for a decode step's batches, and torch's for more."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.kernel import current_gpu, kernel
from autodeploy.custom_ops.vectors import ceil_div, next_power_of_two

MAX_ROWS = 256  # beyond this, torch
DEPTH, MAX_STAGES = 128, 16  # see csrc/fp8_matmul.cu
_BYTES, _SWIZZLE_128, _FETCH_256 = 0, 3, 3  # the driver's numbers for a data type, a swizzle and an L2 promotion


class Tiling(NamedTuple):
    tokens: int
    consumers: int
    split: int
    blocks: int  # on each multiprocessor


def matmul(out: Tensor, codes: Tensor, scales: Tensor, weight: Tensor, factors: Tensor, bias: Tensor | None) -> None:
    """fp8.product into `out` [rows, outputs]. `factors` are the weight's scales."""
    if current_gpu().capability == 90 and len(codes) <= MAX_ROWS:
        launch(_tiling(len(codes), *weight.shape), out, codes, scales, weight, factors, bias)
    elif not out.is_meta:
        torch._scaled_mm(
            codes, weight.T, scales[:, None], factors[None], bias, out_dtype=out.dtype, use_fast_accum=True, out=out
        )


def _tiling(rows: int, outputs: int, width: int) -> Tiling:
    tokens = max(16, next_power_of_two(rows))
    split = max(1, min(4, current_gpu().multiprocessors // ceil_div(outputs, 128), width // (4 * DEPTH)))
    return Tiling(tokens, 2, split, 2 if tokens <= 64 else 1)


def launch(
    tiling: Tiling, out: Tensor, codes: Tensor, scales: Tensor, weight: Tensor, factors: Tensor, bias: Tensor | None
) -> None:
    (rows, outputs), channels = out.shape, 64 * tiling.consumers
    stage_bytes = (channels + tiling.tokens) * DEPTH
    stages = min(MAX_STAGES, (current_gpu().shared_memory // tiling.blocks - 3072) // stage_bytes)
    defines = {"TOKENS": tiling.tokens, "CONSUMERS": tiling.consumers, "SPLIT": tiling.split}
    kernel("fp8_matmul", BF16=out.dtype == torch.bfloat16, **defines).launch(
        (tiling.split, ceil_div(rows, tiling.tokens), ceil_div(outputs, channels)),
        128 * tiling.consumers + 32,
        *(_tensor_map(codes, tiling.tokens), _tensor_map(weight, channels), out, scales, factors, bias),
        *(rows, outputs, codes.shape[1], stages),
        shared=max(stages * stage_bytes, 4 * tiling.tokens * (channels + 4)),
    )


def _tensor_map(codes: Tensor, height: int) -> Any:
    """How the copy engine brings tiles of [height, DEPTH] codes into wgmma's layout."""
    memory = ctypes.create_string_buffer(128 + 64)
    described = (ctypes.c_char * 128).from_buffer(memory, -ctypes.addressof(memory) % 64)
    if not codes.is_meta:
        (rows, width), longs, ints = codes.shape, ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
        matrix = _BYTES, 2, ctypes.c_void_p(codes.data_ptr()), longs(width, rows), longs(width)
        tiles = ints(DEPTH, height), ints(1, 1), 0, _SWIZZLE_128, _FETCH_256, 0
        if status := _driver().cuTensorMapEncodeTiled(described, *matrix, *tiles):
            raise RuntimeError(f"cuTensorMapEncodeTiled failed with error {status}")
    return described


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")  # cuda-bindings does not align a tensor map as the driver asks
