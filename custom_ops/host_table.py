"""An embedding table that stays in the host's memory.

The memory is pinned and mapped into the GPU's addresses, and torch takes it for a tensor on that GPU. So every kernel
that looks up rows works unchanged and in CUDA graphs, and only those rows cross the bus. The host could not gather
them itself, since it prepares a step before it knows the tokens that the last one sampled.
"""

import math
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.library import fake, op
from autodeploy.custom_ops.take import Take
from autodeploy.errors import ConfigError

SLAB_BYTES = 256 << 20  # A table is read in parts of this size, since no device has room for all of it.


@op()
def host_table(weight: Tensor, bounds: Sequence[int]) -> Tensor:
    """The rows of `weight` that lie within `bounds`, which are those of a Take. The loader never holds all of it."""
    rows = Take(0, bounds)(weight)
    return empty_on_host(rows.shape, rows.dtype, rows.device).copy_(rows)


@fake(host_table)
def _(weight: Tensor, bounds: Sequence[int]) -> Tensor:
    return Take(0, bounds)(weight)


def slabs(bounds: Sequence[int], row_bytes: int) -> Iterator[Take]:
    """The same rows in order, in parts that a device has room for."""
    most = max(1, SLAB_BYTES // row_bytes)
    for run in Take(0, bounds).runs:
        for start in range(run.start, run.stop, most):
            yield Take(0, [start, min(start + most, run.stop)])


def empty_on_host(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that `device` computes with, in the host's memory."""
    size = math.prod(shape) * dtype.itemsize
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise _no_room(size)
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.as_tensor(_Pinned(size, device), device=device).view(dtype).view(*shape)


class _Pinned:
    """torch holds this for as long as any tensor lies in it. Its own pinned memory is rounded up to a power of two."""

    def __init__(self, size: int, device: torch.device) -> None:
        from cuda.bindings import driver

        torch.cuda.synchronize(device)  # This makes the device's context the current one.
        status, address = driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_DEVICEMAP)
        if int(status):
            raise _no_room(size)
        self.__cuda_array_interface__: dict[str, Any] = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (int(address), False),
            "version": 2,
        }
        weakref.finalize(self, _free, address, device).atexit = False


def _free(address: int, device: torch.device) -> None:
    from cuda.bindings import driver

    torch.cuda.synchronize(device)
    driver.cuMemFreeHost(address)


def _no_room(size: int) -> ConfigError:
    return ConfigError(
        f"An embedding table needs {size / 2**30:.1f} GiB of the host's memory, which it cannot get. "
        "Use a machine with more, or set transforms.keep_tables_on_host to false and raise world_size."
    )
