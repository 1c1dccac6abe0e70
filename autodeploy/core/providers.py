"""Where a graph input's value comes from. A transform that adds an input also names its provider."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from autodeploy.core.step import Step

if TYPE_CHECKING:
    import torch


class Limits(NamedTuple):
    """What a provider needs to size its buffers. Slot `max_batch_size` belongs to the rows that pad a batch."""

    device: "torch.device"
    max_batch_size: int
    max_num_tokens: int


class InputProvider(Protocol):
    def prepare(self, step: Step) -> None:
        """Copy to the device what the step needs. This runs on the host before every step, and must not wait."""

    def inputs(self, batch: Mapping[str, "torch.Tensor"]) -> Mapping[str, "torch.Tensor | int"]:
        """Graph inputs by their names, given the batch's `tokens`, `positions` and `slots`.

        A CUDA graph may record this call and replay it, so it may only read tensors whose addresses are fixed.
        """


ProviderFactory = Callable[[Limits], InputProvider]
