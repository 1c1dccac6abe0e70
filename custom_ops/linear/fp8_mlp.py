"""Two linear layers in FP8 with an activation between them. Which kernel applies that depends on the batch."""

from typing import Any

from torch import Tensor

from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path
from autodeploy.custom_ops.linear.fp8 import PLAIN, Quantizer
from autodeploy.custom_ops.linear.fp8_linear import Layer, fp8_linear
from autodeploy.custom_ops.linear.fused_linear import NO_NORMS
from autodeploy.custom_ops.linear.norm import Norms


@op()
def fp8_mlp(
    x: Tensor,
    up: Tensor,
    up_scales: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_scales: Tensor,
    down_bias: Tensor | None,
    activation: str,
    gated: bool,
    residual: Tensor | None,
    inner_weight: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    center: bool,
) -> tuple[Tensor, Tensor]:
    """fp8_linear with the norms, then fp8_linear with the activation. Returns the result and add_norm's total."""
    linear = references[fp8_linear]
    norms = Norms(residual, inner_weight, norm_weight, norm_bias, eps, center)
    inner, total = linear(x, up, up_scales, up_bias, "identity", False, *norms)
    return linear(inner, down, down_scales, down_bias, activation, gated, *NO_NORMS)[0], total


@fake(fp8_mlp)
def _(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    _, down, _, before = _parts(*args)
    return x.new_empty((*x.shape[:-1], len(down.weight))), x.new_empty(0 if before.norms.residual is None else x.shape)


@cuda(fp8_mlp)
def _(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    up, down, between, before = _parts(*args)
    if reason := up.obstacle(x, before) or down.obstacle(x.new_empty((0, len(up.weight))), between):
        return torch_path(fp8_mlp, reason)(x, *args)
    inner, total, between = up.launch(x, before, between)
    ours = between == PLAIN  # then the batch is small, and `inner` still lies in L2
    return down.launch(inner, between, discard=ours)[0], total


def _parts(*args: Any) -> tuple[Layer, Layer, Quantizer, Quantizer]:
    return Layer(*args[:3]), Layer(*args[3:6]), Quantizer(*args[6:8]), Quantizer(norms=Norms(*args[8:]))
