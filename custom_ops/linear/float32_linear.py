"""The narrow linear layers that a half-precision model keeps in float32: routers, and gates of residual streams."""

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op
from autodeploy.custom_ops.launch.vectors import VECTOR, as_rows, dense_weight

# Every token reads all the weights, so larger cases are left to cuBLAS.
_MOST_TOKENS = 16
_MOST_OUTPUTS = 1088  # It holds `route`'s 1,024 experts and the gate of the shared ones.
_THREAD_INPUTS = 64  # A thread keeps at most so many weights in its registers.
_THREADS = 256, 512


@op()
def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` and the result are float32, whatever `x` is."""
    return F.linear(x.float(), weight)


@fake(float32_linear)
def _empty_result(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], len(weight)), dtype=torch.float32)


@cuda(float32_linear)
def _(x: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    threads = next((count for count in _THREADS if inputs <= count * _THREAD_INPUTS), None)
    small = 0 < x.numel() <= _MOST_TOKENS * inputs and outputs <= _MOST_OUTPUTS
    if not (threads and small) or inputs % VECTOR or x.shape[-1] != inputs or current_gpu().capability < 80:
        return F.linear(x.float(), weight)
    rows = as_rows(x)
    result = _empty_result(x, weight)
    defines = {"BF16": x.dtype == torch.bfloat16, "WIDE": x.dtype == torch.float32, "INPUTS": inputs}
    kernel("float32_linear", THREADS=threads, **defines).launch(
        (outputs, len(rows)), threads, result, rows, rows.stride(0), dense_weight(weight), outputs
    )
    return result
