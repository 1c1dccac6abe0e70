"""Let an op describe itself, by taking its CUDA path on meta tensors.

The path is the only description there is, so none can go out of date. What it launches is its coverage, what it
allocates is its scratch memory, and what it tells `torch_path` is why it leaves the kernels.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autodeploy.custom_ops.launch.kernel import recording_launches
from autodeploy.custom_ops.launch.library import cuda_paths, recording_torch_paths


@dataclass(frozen=True)
class Description:
    """What one call of an op does on the current GPU, or on the one that is planned for."""

    kernels: list[str]  # the names of those of ours that it launches
    scratch_bytes: int  # the most memory that it holds at once besides its arguments and results
    obstacle: str | None  # why it takes its torch path, if it does
    waits: bool  # whether it reads a tensor on the host, which no CUDA graph can hold


def describe(target: OpOverload, *args: Any, **kwargs: Any) -> Description:
    """The arguments' tensors are on the meta device. Nothing is compiled."""
    results = None
    waits = False
    with recording_launches() as kernels, recording_torch_paths() as obstacles, _Allocations() as allocations:
        try:
            results = cuda_paths[target](*args, **kwargs)
        except (RuntimeError, TypeError):
            # A meta tensor has no values, so a torch path fails just where it would wait for the GPU.
            if not obstacles:
                raise
            waits = True
    result_bytes = sum(storage.nbytes() for storage in _storages(results) - _storages((args, kwargs)))
    scratch_bytes = max(0, allocations.peak - result_bytes)
    return Description(kernels, scratch_bytes, obstacles[0] if obstacles else None, waits)


class _Allocations(TorchDispatchMode):
    """Follows the memory of the tensors that are made while it is on."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, target: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = target(*args, **kwargs or {})
        self._alive.update(_storages(results) - _storages((args, kwargs)))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return results


def _storages(values: Any) -> set[UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}
