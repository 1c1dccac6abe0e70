"""Choose and launch the kernels that multiply pairs by their experts' weights.

A pair is a token and one of its chosen experts. Pairs are rows, in token order.
"""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.tensor_map import tensor_map
from autodeploy.custom_ops.launch.vectors import ceil_div
from autodeploy.custom_ops.linear.activation import ACTIVATION_NUMBERS

_UNSORTED_PAIRS = 32  # one warp groups so many by itself
_SORT_THREADS, _SORT_BLOCKS = 1024, 32
_VECTOR_WARPS = 4
_WGMMA_ROWS, _WGMMA_THREADS, _WGMMA_SHARED = 128, 384, 224 * 1024 + 64  # as in expert_linear_wgmma.cu


class Tiling(NamedTuple):
    """The definitions of expert_linear.cu."""

    ROWS: int
    COLUMNS: int
    DEPTH: int
    STAGES: int
    COLUMN_WARPS: int


# From few pairs for each expert, where the time goes into streaming the weights, to many.
_TILINGS = Tiling(16, 64, 128, 4, 4), Tiling(64, 128, 64, 4, 1), Tiling(128, 128, 64, 3, 1)


class Operand(NamedTuple):
    """Values in half precision, or FP8 codes with a float32 scale for each row. Rows start on 16 bytes."""

    values: Tensor
    scales: Tensor | None = None


class Product(NamedTuple):
    """Rows, one for each token or each pair, times contiguous weights [experts, outputs, inputs].

    With an `activation` the outputs are a gate and an up projection, and the result is their gated_activation.
    """

    x: Operand
    weight: Operand
    dtype: torch.dtype
    bias: Tensor | None = None
    activation: str | None = None

    @property
    def outputs(self) -> int:
        return self.weight.values.shape[1] // (2 if self.activation else 1)

    @property
    def inputs(self) -> int:
        """In units of two bytes, as the kernels count."""
        return self.weight.values.shape[2] * self.weight.values.itemsize // 2

    def defines(self) -> dict[str, int]:
        """The settings of expert_product.cuh."""
        return {
            "BF16": self.dtype == torch.bfloat16,
            "FP8": self.weight.scales is not None,
            "BIAS": self.bias is not None,
            "ACTIVATION": ACTIVATION_NUMBERS[self.activation] if self.activation else -1,
        }

    def arguments(self, rows: int, pairs: int) -> tuple[Tensor, "_Arguments"]:
        """An empty result with so many rows, and the kernels' struct."""
        (x, x_scales), (weight, weight_scales) = self.x, self.weight
        result = x.new_empty((rows, self.outputs), dtype=self.dtype)
        pointers = (
            None if t is None else t.data_ptr() for t in (result, x, weight, self.bias, x_scales, weight_scales)
        )
        sizes = pairs // len(x), x.stride(0) * x.itemsize // 2, len(weight), self.outputs, self.inputs
        return result, _Arguments(*pointers, *sizes)


class _Arguments(ctypes.Structure):
    """The struct Product of expert_product.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("result", "x", "weight", "bias", "x_scales", "weight_scales")),
        *((name, ctypes.c_int) for name in ("repeats", "x_stride", "experts", "outputs", "inputs")),
    )


class Groups:
    """The pairs, sorted into tiles of one expert each for any number of products. `choices` is contiguous int64."""

    def __init__(self, choices: Tensor, experts: int) -> None:
        self._choices, pairs = choices, choices.numel()
        self._tiling, self._wgmma, self._most_tiles = _TILINGS[0], False, pairs
        self._order = self._tiles = None
        if pairs <= _UNSORTED_PAIRS:
            return
        # An expert's pairs should fill one tile even if it gets twice its share, since each tile reads all its weights.
        self._tiling = next((tiling for tiling in _TILINGS if 2 * pairs <= tiling.ROWS * experts), _TILINGS[-1])
        self._wgmma = current_gpu().capability == 90 and self._tiling != _TILINGS[0]
        rows = _WGMMA_ROWS if self._wgmma else self._tiling.ROWS
        self._most_tiles = min(pairs, ceil_div(pairs, rows) + experts)
        self._order = choices.new_empty(pairs, dtype=torch.int32)
        self._tiles = choices.new_empty((self._most_tiles, 4), dtype=torch.int32)
        kernel("sort_by_expert", EXPERTS=experts).launch(
            (min(ceil_div(pairs, _SORT_THREADS), _SORT_BLOCKS),),
            _SORT_THREADS,
            *(self._order, self._tiles, choices, pairs, rows, self._most_tiles),
        )

    def multiply(self, product: Product) -> Tensor:
        """A row for each pair."""
        tiling, pairs, weight = self._tiling, self._choices.numel(), product.weight.values
        result, arguments = product.arguments(pairs, pairs)
        if self._wgmma:
            kernel("expert_linear_wgmma", **product.defines()).launch(
                (current_gpu().multiprocessors,),
                _WGMMA_THREADS,
                *(tensor_map(weight.flatten(0, 1), _WGMMA_ROWS), arguments, self._order, self._tiles, self._most_tiles),
                shared=_WGMMA_SHARED,
            )
        else:
            kernel("expert_linear", **product.defines(), **tiling._asdict()).launch(
                (ceil_div(weight.shape[1], tiling.COLUMNS), self._most_tiles),
                2 * tiling.ROWS * tiling.COLUMN_WARPS,
                *(arguments, self._choices, self._order, self._tiles, pairs),
                shared=2 * tiling.STAGES * tiling.DEPTH * (tiling.ROWS + tiling.COLUMNS) + 4 * tiling.ROWS,
            )
        return result


def multiply_vectors(product: Product, choices: Tensor, weights: Tensor) -> Tensor:
    """A gated product gives a row for each pair. The plain one, which must follow it, mixes them by `weights`."""
    tokens, top_k = choices.shape
    if product.activation:
        rows, warps, columns = tokens * top_k, _VECTOR_WARPS, _VECTOR_WARPS
    else:
        rows, warps, columns = tokens, top_k, 4 if product.inputs <= 1024 else 2  # at most 16 loads for a lane
    result, arguments = product.arguments(rows, tokens * top_k)
    kernel("expert_vector", **product.defines(), INPUTS=product.inputs, WARPS=warps, COLUMNS=columns).launch(
        (ceil_div(product.outputs, columns), rows), 32 * warps, arguments, choices, weights
    )
    return result
