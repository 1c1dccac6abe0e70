"""What ranks exchange, over torch.distributed's default group. On NCCL a CUDA graph can hold each of them."""

import torch
import torch.distributed as dist
from torch import Tensor

from autodeploy.custom_ops.launch.library import fake, op


@op()
def all_reduce(x: Tensor) -> Tensor:
    """The sum of every rank's `x`. It may overwrite `x`, which nothing else may read."""
    x = x.contiguous()
    dist.all_reduce(x)
    return x


@op()
def broadcast(x: Tensor) -> Tensor:
    """Rank 0's `x`."""
    x = x.clone(memory_format=torch.contiguous_format)
    dist.broadcast(x, 0)
    return x


@fake(all_reduce)
@fake(broadcast)
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@op()
def all_gather(x: Tensor, dim: int, size: int) -> Tensor:
    """Every rank's `x`, joined along `dim`. Where `size` does not divide, the last part overlaps the one before."""
    pieces = x.new_empty(dist.get_world_size(), *x.shape)
    width = x.shape[dim]
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch has renamed it
    gather(pieces.flatten(0, 1), x.contiguous())
    new = [min(max(size - rank * width, 0), width) for rank in range(len(pieces))]
    return torch.cat([piece.narrow(dim, width - count, count) for piece, count in zip(pieces, new, strict=True)], dim)


@fake(all_gather)
def _(x: Tensor, dim: int, size: int) -> Tensor:
    return x.new_empty(*x.shape[:dim], size, *x.shape[dim + 1 :])
