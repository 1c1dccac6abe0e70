"""One product of rows and their experts' weights, as the kernels take it."""

import ctypes
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.experts.inner import Inner, Shaping
from autodeploy.custom_ops.launch.vectors import aligned
from autodeploy.custom_ops.linear import fp8
from autodeploy.custom_ops.linear.activation import ACTIVATION_NUMBERS


class Operand(NamedTuple):
    """Rows in half precision, or FP8 codes with a float32 scale for each row. Rows start on 16 bytes."""

    values: Tensor
    scales: Tensor | None = None


@dataclass(frozen=True)
class Matrices:
    """The experts' contiguous weights [experts, outputs, inputs], in half precision or as FP8 codes.

    Codes have float32 scales: [experts, outputs] for channels, or [experts, outputs / 8, inputs / 128] for blocks.
    """

    values: Tensor
    scales: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def takes(self, dtype: torch.dtype) -> bool:
        """Whether rows of this dtype can be multiplied by them."""
        return self.values.dtype == (dtype if self.scales is None else fp8.FP8)

    def operand(self, rows: Tensor) -> Operand:
        """`rows` as the kernels multiply them."""
        if self.scales is None:
            return Operand(aligned(rows))
        codes, scales, _ = fp8.PLAIN.launch(rows)
        return Operand(codes, scales)


class Arguments(ctypes.Structure):
    """The struct Product of expert_product.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("result", "x", "weight", "bias")),
        *((name, ctypes.c_void_p) for name in ("x_scales", "weight_scales", "pair_weights")),
        *((name, ctypes.c_int) for name in ("repeats", "x_stride", "experts", "outputs", "inputs")),
        *((name, ctypes.c_float) for name in Shaping._fields),
    )


@dataclass(frozen=True)
class Product:
    """inner(pair_weights * (x @ matrix.T) + bias), where `x` has a row for each token or for each pair."""

    x: Operand
    matrices: Matrices
    dtype: torch.dtype
    bias: Tensor | None = None
    inner: Inner = field(default_factory=Inner)
    pair_weights: Tensor | None = None  # float32

    @property
    def outputs(self) -> int:
        return self.matrices.shape[1] // (1 + self.inner.gated)

    @property
    def inputs(self) -> int:
        """In units of two bytes, as the kernels count."""
        return self.matrices.shape[2] * self.x.values.itemsize // 2

    def defines(self) -> dict[str, int]:
        """The settings of expert_product.cuh."""
        scales = self.matrices.scales
        return {
            "BF16": self.dtype == torch.bfloat16,
            "BIAS": self.bias is not None,
            "FP8": self.x.scales is not None,
            "SCALED_BLOCKS": scales is not None and scales.ndim == 3,
            "ACTIVATION": ACTIVATION_NUMBERS[self.inner.activation],
            "GATED": self.inner.gated,
            "SHAPED": bool(self.inner.shaping),
            "WEIGHED": self.pair_weights is not None,
        }

    def arguments(self, rows: int, pairs: int) -> tuple[Tensor, Arguments]:
        """An empty result with so many rows, and the kernels' struct."""
        x = self.x.values
        result = x.new_empty((rows, self.outputs), dtype=self.dtype)
        tensors = result, x, self.matrices.values, self.bias, self.x.scales, self.matrices.scales, self.pair_weights
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        sizes = pairs // len(x), x.stride(0) * x.itemsize // 2, self.matrices.shape[0], self.outputs, self.inputs
        return result, Arguments(*pointers, *sizes, *(self.inner.shaping or Shaping()))
