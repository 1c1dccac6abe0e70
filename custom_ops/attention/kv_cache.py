"""What the ops that read and write a KV cache ask of it, and keep with it."""

from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.linear.fp8 import CAPABILITY, FP8

_FP8_MAX = torch.finfo(FP8).max

_kept: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Tensor]] = WeakKeyDictionary()


def as_stored(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as a cache of `dtype` holds it. FP8 has no scale, and saturates where a plain cast might give NaN."""
    return x.clamp(-_FP8_MAX, _FP8_MAX).to(FP8) if dtype == FP8 else x


def first_visible(position: int, window: int, chunk: int = 0) -> int:
    """The earliest position that the token at `position` attends to."""
    return max(0, position - window + 1 if window else 0, position - position % chunk if chunk else 0)


def keys_and_values(cache: Tensor, key_dim: int, value_dim: int) -> tuple[Tensor, Tensor]:
    """Views of the keys and of the values in a cache, or in some of its tokens. See write_kv for the layouts."""
    first_value_column = key_dim if cache.shape[-1] > key_dim else 0
    return cache[0, ..., :key_dim], cache[-1, ..., first_value_column : first_value_column + value_dim]


def fp8_obstacle(dtype: torch.dtype, head_dim: int, stored: torch.dtype | None) -> str | None:
    """Why no kernel can move heads of `dtype` to and from a cache of `stored`, if that is FP8 and none can."""
    if stored != FP8:
        return None
    if kernel.current_gpu().capability < CAPABILITY:
        return "the kernels for an FP8 cache need compute capability 8.9 or newer"
    if dtype not in kernel.HALF_DTYPES:
        return f"the kernels for an FP8 cache take bfloat16 and float16, not {str(dtype).removeprefix('torch.')}"
    if head_dim % 16:
        return f"the kernels for an FP8 cache take head sizes that are multiples of 16, not {head_dim}"
    return None


def check_cache(cache: Tensor, table: Tensor, *indices: Tensor) -> None:
    """Refuse what a kernel would misread. A copy is no remedy: kernels read metadata before earlier ones finish."""
    if not all(part.is_contiguous() and part.storage_offset() * part.itemsize % 16 == 0 for part in cache):
        raise ValueError("The cache's keys and values must each be contiguous and start on a multiple of 16 bytes.")
    packed = table[0].is_contiguous() and all(index.is_contiguous() for index in indices)
    if not packed or any(index.dtype != torch.int32 or index.device != cache.device for index in (table, *indices)):
        raise ValueError("Block tables, spans, slots and positions must be contiguous int32 on the cache's device.")


def kept_with(cache: Tensor, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """A buffer that is made once for all caches in one allocation, and lives as long as they do."""
    buffers = _kept.setdefault(cache.untyped_storage(), {})
    if name in buffers:
        return buffers[name]
    # Other graphs may overwrite a graph's memory, so one captured before any eager call makes its own each time.
    if cache.is_cuda and torch.cuda.is_current_stream_capturing():
        return make()
    return buffers.setdefault(name, make())
