"""Choose and launch the kernels that multiply pairs by their experts' weights.

A pair is a token and one of its chosen experts. Pairs are rows, in token order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.experts.product import Matrices, Product
from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.tensor_map import tensor_map
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div

_UNSORTED_PAIRS = 32  # one warp groups so many by itself
_SORT_THREADS, _SORT_BLOCKS = 1024, 32
_VECTOR_WARPS = 4
_MIX_THREADS = 128
_WGMMA_ROWS, _WGMMA_THREADS, _WGMMA_SHARED = 128, 384, 225 * 1024  # as in expert_linear_wgmma.cu


class Tiling(NamedTuple):
    """The definitions of expert_linear.cu."""

    ROWS: int
    COLUMNS: int
    DEPTH: int
    STAGES: int
    COLUMN_WARPS: int


# From few pairs for each expert, where the time goes into streaming the weights, to many.
_TILINGS = Tiling(16, 64, 128, 4, 4), Tiling(64, 128, 64, 4, 1), Tiling(128, 128, 64, 3, 1)


class Groups:
    """The pairs, sorted into tiles of one expert each for any number of products. `choices` is contiguous int64."""

    def __init__(self, choices: Tensor, matrices: Matrices) -> None:
        experts = matrices.shape[0]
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
        tiling, pairs, weight = self._tiling, self._choices.numel(), product.matrices.values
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


def activate_vectors(product: Product, choices: Tensor) -> Tensor:
    """A layer's first product for a few tokens: a row for each pair."""
    pairs = choices.numel()
    columns = 1 if product.inner.gated else 2  # A warp multiplies two rows at a time.
    result, arguments = product.arguments(pairs, pairs)
    defines = {"MIXES": False, "INPUTS": product.inputs, "WARPS": _VECTOR_WARPS, "COLUMNS": columns}
    kernel("expert_vector", **product.defines(), **defines).launch(
        (ceil_div(product.outputs, _VECTOR_WARPS * columns), pairs), 32 * _VECTOR_WARPS, arguments, choices, None
    )
    return result


def mix_vectors(product: Product, choices: Tensor, weights: Tensor | None) -> Tensor:
    """The product that follows activate_vectors, and each token's sum of its pairs times their `weights`."""
    tokens, top_k = choices.shape
    columns = 4 if product.inputs <= 1024 else 2  # A lane has at most 16 loads in flight.
    result, arguments = product.arguments(tokens, tokens * top_k)
    defines = {"MIXES": True, "INPUTS": product.inputs, "WARPS": top_k, "COLUMNS": columns}
    kernel("expert_vector", **product.defines(), **defines).launch(
        (ceil_div(product.outputs, columns), tokens), 32 * top_k, arguments, choices, weights
    )
    return result


def mix(rows: Tensor, top_k: int, weights: Tensor | None) -> Tensor:
    """Each token's sum of its `rows`, times their contiguous `weights` if there are any."""
    tokens = len(rows) // top_k
    width = rows.shape[1]
    result = rows.new_empty((tokens, width))
    weight_bytes = 0 if weights is None else weights.itemsize
    kernel("mix_experts", BF16=rows.dtype == torch.bfloat16, TOP_K=top_k, WEIGHT_BYTES=weight_bytes).launch(
        (tokens, ceil_div(width, VECTOR * _MIX_THREADS)), _MIX_THREADS, result, rows, weights, rows.stride(0), width
    )
    return result
