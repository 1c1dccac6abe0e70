"""GPU memory that can be given back and taken again at the same addresses, so that captured graphs stay valid.

CUDA's virtual memory API keeps an address range reserved while no physical memory is mapped to it.
"""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import checked
from autodeploy.errors import ConfigError

_PAGE = 2 << 20  # The driver maps whole pages of this size, so smaller tensors stay where they are.


@dataclass
class _Range:
    address: int
    size: int
    device: int
    is_mapped: bool = False

    def map(self) -> None:
        from cuda.bindings import driver

        kind = driver.CUmemAllocationProp()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        kind.location.id = self.device
        status, handle = driver.cuMemCreate(self.size, kind, 0)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise ConfigError(f"cuda:{self.device} has too little free memory for the model. Free some, and try again.")
        checked((status, handle))
        checked(driver.cuMemMap(self.address, self.size, 0, handle, 0))
        checked(driver.cuMemRelease(handle))  # The mapping now holds the only reference.
        access = driver.CUmemAccessDesc()
        access.location = kind.location
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(driver.cuMemSetAccess(self.address, self.size, [access], 1))
        self.is_mapped = True

    def unmap(self) -> None:
        from cuda.bindings import driver

        if self.is_mapped:
            torch.cuda.synchronize(self.device)
            checked(driver.cuMemUnmap(self.address, self.size))
            self.is_mapped = False

    def free(self) -> None:
        from cuda.bindings import driver

        self.unmap()
        checked(driver.cuMemAddressFree(self.address, self.size))


class _Exported:
    """torch holds this for as long as any tensor lies in the range."""

    def __init__(self, memory: _Range) -> None:
        self.__cuda_array_interface__: dict[str, Any] = {
            "shape": (memory.size,),
            "typestr": "|u1",
            "data": (memory.address, False),
            "version": 2,
        }
        weakref.finalize(self, memory.free).atexit = False


class SleepingMemory:
    """One kind of a model's memory, such as its weights."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ranges: list[tuple[_Range, Tensor]] = []
        self._on_the_host: list[Tensor] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        return self._allocate(size)[:size].view(dtype).view(*shape)

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Move tensors here in place, one storage at a time, so that only one is ever held twice."""
        by_storage: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            if tensor.is_cuda and tensor.untyped_storage().nbytes() >= _PAGE:
                by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        for views in by_storage.values():
            size = views[0].untyped_storage().nbytes()
            moved = self._allocate(size)
            moved[:size] = moved.new_empty(0).set_(views[0].untyped_storage())
            for view in views:
                view.set_(moved.untyped_storage(), view.storage_offset(), view.shape, view.stride())
        torch.cuda.empty_cache()

    def release(self, keep_contents: bool) -> None:
        """Releasing what is released already changes nothing, except that kept contents may be dropped."""
        if not keep_contents:
            self._on_the_host = []
        elif not self._on_the_host and all(memory.is_mapped for memory, _ in self._ranges):
            copies = [torch.empty_like(content, device="cpu", pin_memory=True) for _, content in self._ranges]
            for copy, (_, content) in zip(copies, self._ranges, strict=True):
                copy.copy_(content, non_blocking=True)
            self._on_the_host = copies
        for memory, _ in self._ranges:
            memory.unmap()

    def restore(self) -> None:
        """What was not kept comes back as zeros. If the GPU has no room, the kept contents are still safe."""
        torch.cuda.empty_cache()  # A trainer in this process may have left its memory in torch's cache.
        for index, (memory, content) in enumerate(self._ranges):
            if memory.is_mapped:
                continue
            memory.map()
            if self._on_the_host:
                content.copy_(self._on_the_host[index], non_blocking=True)
            else:
                content.zero_()
        torch.cuda.synchronize(self._device)
        self._on_the_host = []

    def _allocate(self, size: int) -> Tensor:
        from cuda.bindings import driver

        torch.cuda.empty_cache()  # The driver cannot use what torch keeps for later.
        size = max(1, math.ceil(size / _PAGE)) * _PAGE
        memory = _Range(int(checked(driver.cuMemAddressReserve(size, _PAGE, 0, 0))), size, self._device.index)
        exported = _Exported(memory)
        memory.map()
        content = torch.as_tensor(exported, device=self._device)
        self._ranges.append((memory, content))
        return content
