"""Describe a matrix to Hopper's Tensor Memory Accelerator (TMA). See csrc/tma.cuh."""

import ctypes
from functools import cache, lru_cache
from typing import Any

from torch import Tensor

from autodeploy.custom_ops.launch.kernel import checked

PANEL = 128  # bytes of each row in a box

_TensorMap = ctypes.c_char * 128
_ALIGNMENT = 128  # as CUDA 13 declares it


def tensor_map(matrix: Tensor, height: int, interleaved: bool = False) -> Any:
    """A kernel's argument, for boxes of `height` rows. The matrix's rows must be dense, and start on 16 bytes.

    If `interleaved`, a box takes eight rows from each half of the matrix in turn.
    """
    if matrix.is_meta:
        return _TensorMap()
    rows = len(matrix)
    row_bytes = matrix.shape[1] * matrix.itemsize
    stride = matrix.stride(0) * matrix.itemsize
    if interleaved:
        strides = stride, stride * rows // 2, stride * 8
        return _encode(matrix.data_ptr(), (row_bytes, 8, 2, rows // 16), strides, (PANEL, 8, 2, height // 16))
    return _encode(matrix.data_ptr(), (row_bytes, rows), (stride,), (PANEL, height))


@lru_cache(1024)
def _encode(address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> Any:
    from cuda.bindings import driver

    room = ctypes.create_string_buffer(_ALIGNMENT + ctypes.sizeof(_TensorMap))
    described = _TensorMap.from_buffer(room, -ctypes.addressof(room) % _ALIGNMENT)
    wide = ctypes.c_uint64 * len(sizes)
    narrow = ctypes.c_uint32 * len(sizes)
    status = _encode_tiled()(
        described,
        int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8),
        *(len(sizes), ctypes.c_void_p(address), wide(*sizes), wide(*strides)),
        *(narrow(*box), narrow(*(1 for _ in box))),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    checked((driver.CUresult(status),))
    return described


@cache
def _encode_tiled() -> Any:
    """Straight from the driver: cuda-bindings writes the result where Python allocates, which is not aligned enough."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
