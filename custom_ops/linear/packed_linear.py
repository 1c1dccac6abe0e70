"""A float32 linear layer for x86 CPUs whose weights are held in 16 bits.

Decoding on a CPU waits for memory, so half the bytes is nearly twice the speed. FBGEMM widens each weight as it
is used: activations and sums stay float32.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from autodeploy.custom_ops.launch.library import fake, op

# float16 holds a bfloat16 weight exactly down to 2 ** -17, and a smaller one to within this.
_NEGLIGIBLE = 2.0**-25

_packed = WeakTensorKeyDictionary()  # a graph passes only tensors, so one stands for each of FBGEMM's objects


def available() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(torch.ops.quantized, "linear_dynamic_fp16")


@op()
def pack_weight(weight: Tensor) -> Tensor:
    """An opaque handle for packed_linear, or else the weight itself if float16 would change it."""
    if not (weight.half().float() - weight).abs().max() <= _NEGLIGIBLE:
        return weight.clone()
    handle = torch.empty(0, dtype=torch.uint8)
    _packed[handle] = torch.ops.quantized.linear_prepack_fp16(weight, None)
    return handle


@fake(pack_weight)
def _(weight: Tensor) -> Tensor:
    return weight.new_empty(weight.shape, dtype=torch.float16)  # what the handle stands for


def replace_packed(old: Tensor, new: Tensor) -> None:
    """Have one result of pack_weight stand for another from now on. A copy would not do, since a handle is empty."""
    _packed[old] = _packed.get(new, new)


@op()
def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    matrix = _packed.get(weight, weight)
    if type(matrix) is Tensor or matrix is weight:
        return torch.nn.functional.linear(x, matrix, bias)
    # Looking for __torch_function__ on FBGEMM's object throws a C++ exception, which takes longer than a small matmul.
    with torch._C.DisableTorchFunctionSubclass():
        result = torch.ops.quantized.linear_dynamic_fp16(x, matrix)
    return result if bias is None else result.add_(bias)


@fake(packed_linear)
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))
