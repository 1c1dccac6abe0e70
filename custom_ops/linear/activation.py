"""The activation and multiply of a gated MLP."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR, as_rows, ceil_div, obstacle

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
ACTIVATION_NUMBERS = {name: number for number, name in enumerate(ACTIVATIONS)}  # for csrc/activation.cuh
THREADS = 128


@op()
def gated_activation(x: Tensor, activation: str) -> Tensor:
    """activation(gate) * up, where `x` is gate and up side by side."""
    gate, up = x.chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


@fake(gated_activation)
def _empty_result(x: Tensor, activation: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


@cuda(gated_activation)
def _(x: Tensor, activation: str) -> Tensor:
    width, odd = divmod(x.shape[-1], 2)
    if odd:
        raise ValueError(f"gated_activation needs gate and up of one size, but got {x.shape[-1]} columns.")
    if reason := obstacle(x, width):
        return torch_path(gated_activation, reason)(x, activation)
    out = _empty_result(x, activation)
    rows = as_rows(x)
    if len(rows):
        variant = kernel("gated_activation", BF16=x.dtype == torch.bfloat16, ACTIVATION=ACTIVATION_NUMBERS[activation])
        variant.launch((len(rows), ceil_div(width, VECTOR * THREADS)), THREADS, out, rows, rows.stride(0), width)
    return out


def activate(
    x: Tensor, activation: str, gated: bool, paths: Mapping[OpOverload, Callable[..., Tensor]] = references
) -> Tensor:
    """gated_activation by one of its `paths` if `gated`, or else the plain activation."""
    return paths[gated_activation](x, activation) if gated else ACTIVATIONS[activation](x)
