"""What kernels that move eight values at a time (csrc/vector.cuh) need of their tensors."""

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import HALF_DTYPES, current_gpu

VECTOR = 8


def obstacle(x: Tensor, width: int, max_width: int | None = None) -> str | None:
    """Why such a kernel cannot take `x` in runs of `width` values, if it cannot."""
    if current_gpu().capability < 80:
        return "the kernel needs compute capability 8.0"
    if x.dtype not in HALF_DTYPES:
        return f"the kernel needs bfloat16 or float16, not {x.dtype}"
    if width % VECTOR:
        return f"a size of {width} is not a multiple of {VECTOR}"
    if max_width and width > max_width:
        return f"a size of {width} is more than {max_width}"
    return None


def aligned(x: Tensor) -> Tensor:
    """`x` with dense rows that start on 16 bytes. Views such as a slice of a merged projection need no copy."""
    *strides, last = x.stride()
    if last == 1 and not any(offset % VECTOR for offset in (x.storage_offset(), *strides)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def dense_weight(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`weight`, contiguous and starting on 16 bytes, for a kernel that may read it before wait_for_inputs()."""
    if dtype in (None, weight.dtype) and weight.is_contiguous() and weight.storage_offset() * weight.itemsize % 16 == 0:
        return weight
    copy = weight.to(dtype or weight.dtype, memory_format=torch.contiguous_format, copy=True)
    # Our kernel may start while the one before it still runs. So one of torch's goes between, which waits for the copy.
    copy.new_zeros(1)
    return copy


def as_rows(x: Tensor) -> Tensor:
    return aligned(x.reshape(-1, x.shape[-1]))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
