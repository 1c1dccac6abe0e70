"""Choose and launch the kernels for weights that the tensor cores take as they are: half precision and FP8."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.experts.groups import Groups, fills_one_tile
from autodeploy.custom_ops.experts.product import Matrices, Operand, Product
from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.tensor_map import tensor_map
from autodeploy.custom_ops.launch.vectors import ceil_div
from autodeploy.custom_ops.linear import fp8

_VECTOR_WARPS = 4
# These are as in expert_linear_wgmma.cu.
_WGMMA_ROWS = 128
_WGMMA_THREADS = 384
_WGMMA_SHARED = 225 * 1024


class ExpertTiling(NamedTuple):
    """The definitions of expert_linear.cu."""

    ROWS: int
    COLUMNS: int
    DEPTH: int
    STAGES: int
    COLUMN_WARPS: int


# From few pairs for each expert, where the time goes into streaming the weights, to many.
_TILINGS = {
    16: ExpertTiling(16, 64, 128, 4, 4),
    64: ExpertTiling(64, 128, 64, 4, 1),
    128: ExpertTiling(128, 128, 64, 3, 1),
}


class PlainMatrices(Matrices):
    """Weights [experts, outputs, inputs] in half precision, or FP8 codes with scales as fp8_experts.py describes."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def takes(self, dtype: torch.dtype) -> bool:
        return self.values.dtype == (dtype if self.scales is None else fp8.FP8)

    def operand(self, rows: Tensor) -> Operand:
        if self.scales is None:
            return super().operand(rows)
        codes, scales, _ = fp8.PLAIN.launch(rows)
        return Operand(codes, scales)

    def tile_rows(self, pairs: int) -> int:
        heights = (16,) if current_gpu().capability == 90 else (16, 64)
        return next((rows for rows in heights if fills_one_tile(pairs, len(self.values), rows)), 128)

    def multiply(self, product: Product, groups: Groups) -> Tensor:
        result, arguments = product.arguments(groups.pairs, groups.pairs)
        gpu = current_gpu()
        if gpu.capability == 90 and groups.rows == _WGMMA_ROWS:
            weights = tensor_map(self.values.flatten(0, 1), _WGMMA_ROWS)
            kernel("expert_linear_wgmma", **product.defines()).launch(
                (gpu.multiprocessors,),
                _WGMMA_THREADS,
                *(weights, arguments, groups.order, groups.tiles, groups.most_tiles),
                shared=_WGMMA_SHARED,
            )
            return result
        tiling = _TILINGS[groups.rows]
        kernel("expert_linear", **product.defines(), **tiling._asdict()).launch(
            (ceil_div(self.shape[1], tiling.COLUMNS), groups.most_tiles),
            2 * tiling.ROWS * tiling.COLUMN_WARPS,
            *(arguments, groups.choices, groups.order, groups.tiles, groups.pairs),
            shared=2 * tiling.STAGES * tiling.DEPTH * (tiling.ROWS + tiling.COLUMNS) + 4 * tiling.ROWS,
        )
        return result

    def activate_vectors(self, product: Product, choices: Tensor) -> Tensor:
        pairs = choices.numel()
        columns = 1 if product.inner.gated else 2  # A warp multiplies two rows at a time.
        result, arguments = product.arguments(pairs, pairs)
        defines = {"MIXES": False, "INPUTS": product.inputs, "WARPS": _VECTOR_WARPS, "COLUMNS": columns}
        kernel("expert_vector", **product.defines(), **defines).launch(
            (ceil_div(product.outputs, _VECTOR_WARPS * columns), pairs), 32 * _VECTOR_WARPS, arguments, choices, None
        )
        return result

    def mix_vectors(self, product: Product, choices: Tensor, weights: Tensor | None) -> Tensor:
        tokens, top_k = choices.shape
        columns = 4 if product.inputs <= 1024 else 2  # A lane has at most 16 loads in flight.
        result, arguments = product.arguments(tokens, tokens * top_k)
        defines = {"MIXES": True, "INPUTS": product.inputs, "WARPS": top_k, "COLUMNS": columns}
        kernel("expert_vector", **product.defines(), **defines).launch(
            (ceil_div(product.outputs, columns), tokens), 32 * top_k, arguments, choices, weights
        )
        return result
