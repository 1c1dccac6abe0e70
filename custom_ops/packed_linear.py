"""A float32 linear layer for x86 CPUs whose weights are laid out once, as its kernel reads them.

Decoding on a CPU waits for memory, so half the bytes is nearly twice the speed. FBGEMM holds a weight in 16 bits and
widens it as it is used: activations and sums stay float32. oneDNN holds the weights that need all 32.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from autodeploy.custom_ops.library import fake, op

# float16 holds a bfloat16 weight exactly down to 2 ** -17, and a smaller one to within this.
_NEGLIGIBLE = 2.0**-25

_packed = WeakTensorKeyDictionary()  # a graph passes only tensors, so one stands for each library's object


def available() -> bool:
    ops = (torch.ops.quantized, "linear_dynamic_fp16"), (torch.ops.mkldnn, "_reorder_linear_weight")
    return torch.backends.quantized.engine in ("x86", "fbgemm") and all(hasattr(*each) for each in ops)


@op()
def pack_weight(weight: Tensor, narrow: bool) -> Tensor:
    """An opaque handle for packed_linear. If `narrow`, the weight is held in float16 unless that would change it."""
    handle = torch.empty(0, dtype=torch.uint8)
    if narrow and (weight.half().float() - weight).abs().max() <= _NEGLIGIBLE:
        _packed[handle] = torch.ops.quantized.linear_prepack_fp16(weight, None)
    else:
        _packed[handle] = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
    return handle


@fake(pack_weight)
def _(weight: Tensor, narrow: bool) -> Tensor:
    return weight.new_empty(weight.shape, dtype=torch.float16 if narrow else None)  # what the handle stands for


@op()
def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Looking for __torch_function__ on FBGEMM's object throws a C++ exception, which takes longer than a small matmul.
    with torch._C.DisableTorchFunctionSubclass():
        if type(packed := _packed[weight]) is Tensor:
            result = torch.ops.mkldnn._linear_pointwise(x.contiguous(), packed, None, "none", [], "")
        else:
            result = torch.ops.quantized.linear_dynamic_fp16(x, packed)
    return result if bias is None else result.add_(bias)


@fake(packed_linear)
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))
