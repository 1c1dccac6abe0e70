"""Some stretches of one axis of a tensor. Where the tensor is a weight, the loader reads no more than those."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.library import op


class Take(NamedTuple):
    dim: int
    bounds: Sequence[int]  # start, stop, start, stop, ...

    @property
    def runs(self) -> list[range]:
        return list(map(range, self.bounds[::2], self.bounds[1::2]))

    def __call__(self, x: Tensor) -> Tensor:
        """Always a copy, since a view would keep all of `x` alive."""
        return torch.cat([x.narrow(self.dim, run.start, len(run)) for run in self.runs], self.dim)


def cut(x: Tensor, part: Take | None) -> Tensor:
    return part(x) if part else x


@op()
def take(x: Tensor, dim: int, bounds: Sequence[int]) -> Tensor:
    return Take(dim, bounds)(x)


@op()
def embedding_part(weight: Tensor, ids: Tensor, first: int, skipped: int) -> Tensor:
    """`weight` holds a table's rows from `first` on. Any other id gives zeros, and so do the first `skipped`."""
    rows = ids - first
    foreign = (rows < skipped) | (rows >= len(weight))
    return torch.nn.functional.embedding(rows.clamp(0, len(weight) - 1), weight).masked_fill_(foreign[..., None], 0)
