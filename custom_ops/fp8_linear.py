"""A linear layer in FP8, together with the norm or the activation before it."""

from typing import Any

from torch import Tensor

from autodeploy.custom_ops.fp8 import Quantizer, product
from autodeploy.custom_ops.library import fake, op
from autodeploy.custom_ops.norm import Norms


@op()
def fp8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    activation: str,
    gated: bool,
    residual: Tensor | None,
    inner_weight: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    center: bool,
) -> tuple[Tensor, Tensor]:
    """x through a Quantizer, then a linear layer on the results of quantize_weight.

    Returns the result and add_norm's total. Without a residual the total is empty.
    """
    norms = Norms(residual, inner_weight, norm_weight, norm_bias, eps, center)
    codes, scales, total = Quantizer(activation, gated, norms).reference(x)
    return product(codes, scales, weight, weight_scales, bias).to(x.dtype), total


@fake(fp8_linear)
def _(x: Tensor, weight: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    _, _, _, _, residual, *_ = args
    return x.new_empty((*x.shape[:-1], len(weight))), x.new_empty(0 if residual is None else x.shape)
