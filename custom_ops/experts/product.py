"""One product of rows and their experts' weights, as the kernels take it."""

import ctypes
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.experts.groups import Groups
from autodeploy.custom_ops.experts.inner import Inner, Shaping
from autodeploy.custom_ops.launch.vectors import aligned
from autodeploy.custom_ops.linear.activation import ACTIVATION_NUMBERS


class Operand(NamedTuple):
    """Rows in half precision, or FP8 codes with a float32 scale for each row. Rows start on 16 bytes."""

    values: Tensor
    scales: Tensor | None = None


@dataclass(frozen=True)
class Matrices(ABC):
    """The experts' weights in one format, and the kernels that multiply by it. Both tensors are contiguous."""

    values: Tensor
    scales: Tensor | None

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """[experts, outputs, inputs]"""

    def takes(self, dtype: torch.dtype) -> bool:
        """Whether rows of this dtype can be multiplied by them."""
        return True

    def operand(self, rows: Tensor) -> Operand:
        """`rows` as the kernels multiply them."""
        return Operand(aligned(rows))

    @abstractmethod
    def tile_rows(self, pairs: int) -> int:
        """How many pairs a tile should hold, if there are so many in all."""

    @abstractmethod
    def multiply(self, product: "Product", groups: Groups) -> Tensor:
        """A row for each pair."""

    @abstractmethod
    def activate_vectors(self, product: "Product", choices: Tensor) -> Tensor:
        """A layer's first product for a few tokens: a row for each pair."""

    @abstractmethod
    def mix_vectors(self, product: "Product", choices: Tensor, weights: Tensor | None) -> Tensor:
        """The product that follows activate_vectors, and each token's sum of its pairs times their `weights`."""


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
