"""Describe a matrix to Hopper's copy engine. See csrc/tma.cuh."""

import ctypes
from functools import lru_cache
from typing import Any

from torch import Tensor

from autodeploy.custom_ops.kernel import checked

PANEL = 128  # bytes of each row in a box

_TensorMap = ctypes.c_char * 128


def tensor_map(matrix: Tensor, height: int) -> Any:
    """A kernel's argument, for boxes of `height` rows. The matrix's rows must be dense, and start on 16 bytes."""
    if matrix.is_meta:
        return _TensorMap()
    (rows, columns), size = matrix.shape, matrix.itemsize
    return _encode(matrix.data_ptr(), rows, columns * size, matrix.stride(0) * size, height)


@lru_cache(1024)
def _encode(address: int, rows: int, row_bytes: int, stride: int, height: int) -> Any:
    from cuda.bindings import driver

    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    described = checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            *(2, address, [wide(row_bytes), wide(rows)], [wide(stride)]),
            *([narrow(PANEL), narrow(height)], [narrow(1), narrow(1)]),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return _TensorMap.from_buffer_copy(ctypes.string_at(described.getPtr(), ctypes.sizeof(_TensorMap)))
