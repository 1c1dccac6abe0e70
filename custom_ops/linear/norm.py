"""RMSNorm and LayerNorm over the last axis, alone or around a residual add."""

import ctypes
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR, as_rows, ceil_div, dense_weight, obstacle

THREADS = 256  # at most
MAX_WIDTH = 16384  # a row stays in registers


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise in float32 and multiply in the weight's dtype, which is half for Llama and float32 for Gemma."""
    if x.dtype == weight.dtype == torch.float32:
        return torch.rms_norm(x, weight.shape, weight, eps)
    return (torch.rms_norm(x.float(), weight.shape, None, eps).to(weight.dtype) * weight).to(x.dtype)


class Norms(NamedTuple):
    """total = residual + rms_norm(x, inner_weight), then the norm of total. Any of the three steps may be left out."""

    residual: Tensor | None
    inner_weight: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    center: bool  # the last norm is a LayerNorm, and only then has a bias

    @property
    def present(self) -> bool:
        return self.residual is not None or bool(self._weights())

    def reference(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The result of the last step that is there, and the total."""
        if self.inner_weight is not None:
            x = rms_norm(x, self.inner_weight, self.eps)
        total = x if self.residual is None else self.residual + x
        if self.weight is None:
            return total, total
        if self.center:
            return F.layer_norm(total, self.weight.shape, self.weight, self.bias, self.eps), total
        return rms_norm(total, self.weight, self.eps), total

    def obstacle(self, x: Tensor) -> str | None:
        if self.residual is None and self.inner_weight is not None:
            return "the kernel needs a residual after an inner norm"
        if self.residual is not None and (self.residual.shape, self.residual.dtype) != (x.shape, x.dtype):
            return "the residual's shape or dtype is not the input's"
        kinds = {(weight.shape, weight.dtype) for weight in self._weights()}
        if kinds not in (set(), {(x.shape[-1:], x.dtype)}, {(x.shape[-1:], torch.float32)}):
            return "the norms' weights must be as wide as the input, and all of its dtype or all float32"
        return obstacle(x, x.shape[-1], MAX_WIDTH)

    def defines(self, x: Tensor, threads: int) -> dict[str, int]:
        """The settings of norm.cuh."""
        return {
            "BF16": x.dtype == torch.bfloat16,
            "VECTORS": ceil_div(x.shape[-1], VECTOR * threads),
            "INNER": self.inner_weight is not None,
            "OUTER": self.weight is not None,
            "CENTER": self.center,
            "BIAS": self.bias is not None,
            "WIDE": any(weight.dtype == torch.float32 for weight in self._weights()),
        }

    def arguments(self, x: Tensor, total: Tensor) -> "NormArguments":
        x = as_rows(x)
        residual = None if self.residual is None else as_rows(self.residual)
        weights = (None if w is None else dense_weight(w) for w in (self.inner_weight, self.weight, self.bias))
        tensors = (x, residual, *weights, total)
        pointers = (None if tensor is None else tensor.data_ptr() for tensor in tensors)
        strides = x.stride(0), 0 if residual is None else residual.stride(0)
        arguments = NormArguments(*pointers, *strides, x.shape[1], self.eps)
        arguments.tensors = tensors  # any copies must live until the launch
        return arguments

    def _weights(self) -> list[Tensor]:
        return [weight for weight in (self.inner_weight, self.weight, self.bias) if weight is not None]

    def launch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`reference` in one kernel."""
        total = x if self.residual is None else x.new_empty(x.shape)
        normed = total if self.weight is None else x.new_empty(x.shape)
        if x.numel():
            width = x.shape[-1]
            defines = self.defines(x, THREADS)
            threads = 32 * ceil_div(width, 32 * VECTOR * defines["VECTORS"])
            kernel("add_norm", **defines).launch((x.numel() // width,), threads, normed, self.arguments(x, total))
        return normed, total


class NormArguments(ctypes.Structure):
    """The struct of the same name in norm.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "residual", "inner_weight", "weight", "bias", "total")),
        ("x_stride", ctypes.c_int64),
        ("residual_stride", ctypes.c_int64),
        ("width", ctypes.c_int),
        ("eps", ctypes.c_float),
    )


@op()
def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    """A LayerNorm if `center`, else an RMSNorm, which has no bias."""
    return Norms(None, None, weight, bias, eps, center).reference(x)[0]


@fake(norm)
def _(x: Tensor, *args: object) -> Tensor:
    return x.new_empty(x.shape)


@cuda(norm)
def _(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    norms = Norms(None, None, weight, bias, eps, center)
    if reason := norms.obstacle(x):
        return torch_path(norm, reason)(x, weight, bias, eps, center)
    return norms.launch(x)[0]


@op()
def add_norm(
    x: Tensor,
    residual: Tensor,
    inner_weight: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool,
) -> tuple[Tensor, Tensor]:
    """The norm of the total, and the total (see Norms). Without a `weight` both are the total."""
    return Norms(residual, inner_weight, weight, bias, eps, center).reference(x)


@fake(add_norm)
def _(x: Tensor, *args: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


@cuda(add_norm)
def _(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    norms = Norms(*args)
    if reason := norms.obstacle(x):
        return torch_path(add_norm, reason)(x, *args)
    return norms.launch(x)
