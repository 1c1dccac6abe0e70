"""An adapter as plain arithmetic, with nothing left of PEFT's names and options."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.transforms.lora.sites import Kind


class Target(NamedTuple):
    """An embedding and a head may share a weight, and still have an adapter each."""

    kind: Kind
    weight: str  # as the graph names it


@dataclass
class Change:
    """A layer's result y becomes (y + x @ a.T @ b.T) * scale + offset. For experts, `a` and `b` have one more axis."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: Tensor | None = None
    offset: Tensor | None = None


@dataclass
class AdapterWeights:
    changes: dict[Target, Change]
    reads_base: bool  # whether it holds only for the base's present weights, as DoRA's scales do

    def digest(self) -> str:
        """Adapters that compute the same have the same."""
        digest = hashlib.sha256()
        for target, change in sorted(self.changes.items()):
            for part, tensor in vars(change).items():
                if tensor is not None:
                    digest.update(repr((target, part, tensor.shape)).encode())
                    digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()
