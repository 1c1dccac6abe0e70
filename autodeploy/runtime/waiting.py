"""Find the ops that wait for the GPU, which no CUDA graph can hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autodeploy.runtime.cuda_graphs import outside_graphs

aten = torch.ops.aten

WAITS = "waits_for_gpu"  # a key of a node's `meta`: if it is true, the CUDA graphs are split around the node

_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_MASK_DTYPES = (torch.bool, torch.uint8)


def torch_op_waits(target: object, args: Any) -> bool:
    """Whether torch says so of this call. Its tensors may be on the meta device."""
    family = getattr(target, "overloadpacket", None)
    if family in _INDEXING:
        # A mask becomes indices first, and the host must learn how many.
        return any(index is not None and index.dtype in _MASK_DTYPES for index in args[1])
    if family is aten.one_hot:
        return len(args) < 2 or args[1] < 0  # it counts the classes
    return not _WAITING_TAGS.isdisjoint(getattr(target, "tags", ()))


def uncaptured(op: Callable[..., Any]) -> Callable[..., Any]:
    def call_outside_graphs(*args: Any, **kwargs: Any) -> Any:
        return outside_graphs(op, *args, **kwargs)

    return call_outside_graphs


def watched(op: OpOverload, device: torch.device, on_waiting: Callable[[OpOverload], None]) -> Callable[..., Any]:
    """A plugin's op does not describe itself, so its first call shows whether it waits. Warm-up makes that call."""
    chosen: Callable[..., Any] | None = None

    def call_watched(*args: Any, **kwargs: Any) -> Any:
        nonlocal chosen
        if chosen:
            return chosen(*args, **kwargs)
        # Straight to its kernel, or the watcher would see the op itself and nothing inside it.
        backend = torch.DispatchKeySet(getattr(torch.DispatchKey, device.type.upper()))
        with _Watcher(device) as watcher:
            result = op.redispatch(backend, *args, **kwargs)
        chosen = uncaptured(op) if watcher.waited else op
        if watcher.waited:
            on_waiting(op)
        return result

    return call_watched


class _Watcher(TorchDispatchMode):
    """It sees only this thread's ops, unlike torch's own debug mode for synchronisation."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type = device.type
        self.waited = False

    def __torch_dispatch__(self, target: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = target(*args, **kwargs or {})
        inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        # A number on the host is passed to a kernel by value, and is not copied.
        copied = [tensor for tensor in inputs if tensor.ndim or not tensor.is_cpu] + results
        device_types = {tensor.device.type for tensor in copied}
        if any(tensor.device.type == self._device_type for tensor in (*inputs, *results)):
            self.waited |= len(device_types) > 1 or isinstance(result, int | float) or torch_op_waits(target, args)
        return result
