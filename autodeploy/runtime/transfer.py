"""Copy arrays from the host to the device without waiting for it."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """`array` in host memory that `device` can copy from without blocking. torch keeps it until the copy has run."""
    host = torch.from_numpy(array)
    return host.pin_memory() if device.type == "cuda" else host


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)
