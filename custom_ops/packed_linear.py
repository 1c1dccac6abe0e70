"""A float32 linear layer for x86 CPUs whose weights are held in 16 bits.

Decoding on a CPU waits for memory, so half the bytes is nearly twice the speed. FBGEMM widens each weight as it
is used: activations and sums stay float32.
"""

import warnings

import torch
from torch import Tensor

from autodeploy.custom_ops.library import fake, op

# float16 holds a bfloat16 weight exactly down to 2 ** -17, and a smaller one to within this.
_NEGLIGIBLE = 2.0**-25


def available() -> bool:
    has_kernels = "fbgemm" in torch.backends.quantized.supported_engines
    return has_kernels and hasattr(torch, "fbgemm_linear_fp16_weight_fp32_activation")


@op()
def pack_weight(weight: Tensor) -> Tensor:
    """An opaque handle for packed_linear, or else the weight itself if float16 would change it."""
    if not (weight.half().float() - weight).abs().max() <= _NEGLIGIBLE:
        return weight.clone()
    # Both functions warn once that they are deprecated; `available` notices when they are gone.
    with warnings.catch_warnings(action="ignore"):
        packed = torch.fbgemm_pack_gemm_matrix_fp16(weight)
        torch.fbgemm_linear_fp16_weight_fp32_activation(weight[:1], packed, weight.new_zeros(len(weight)))
    return packed


@fake(pack_weight)
def _(weight: Tensor) -> Tensor:
    return weight.new_empty(weight.shape, dtype=torch.float16)  # what the handle stands for


@op()
def packed_linear(x: Tensor, packed: Tensor, bias: Tensor) -> Tensor:
    if packed.is_floating_point():
        return torch.nn.functional.linear(x, packed, bias)
    return torch.fbgemm_linear_fp16_weight_fp32_activation(x, packed, bias)


@fake(packed_linear)
def _(x: Tensor, packed: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(bias))
