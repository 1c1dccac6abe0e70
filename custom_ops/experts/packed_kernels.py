"""Choose and launch the kernels for weights that stay packed, and are widened in registers."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from autodeploy.custom_ops.experts.groups import Groups, fills_one_tile
from autodeploy.custom_ops.experts.product import Matrices, Product
from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.vectors import ceil_div
from autodeploy.custom_ops.quantized.slabs import SLAB_COLUMNS, SlabLayout

_ROW_BYTES = 2 * SLAB_COLUMNS  # of a pair's inputs in one stage
_MOST_STAGES = 4
# A warp of packed_vector.cu takes about so many slabs, and holds so many bytes of them in its registers at once.
_WARP_SLABS = 4
_WARP_BYTES = 3500
_MOST_WARPS = 16  # of a block
# These are as in packed_tiles_wgmma.cu.
_WGMMA_ROWS = 128
_WGMMA_STRIPS = 16
_WGMMA_THREADS = 384


class PackedTiling(NamedTuple):
    """The definitions of packed_tiles.cu."""

    ROWS: int
    WARPS: int
    STRIPS: int
    STAGES: int


_TILINGS = {16: PackedTiling(16, 4, 2, 3), 32: PackedTiling(32, 4, 2, 3), 64: PackedTiling(64, 4, 2, 2)}


@dataclass(frozen=True)
class PackedMatrices(Matrices):
    """Slabs [experts, strips, slabs, one slab] and their row scales, as `arrange` gives them."""

    layout: SlabLayout

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.values), self.layout.outputs, self.layout.scheme.columns

    @property
    def _slab_bytes(self) -> int:
        return self.values.shape[-1] * self.values.itemsize

    def _defines(self, product: Product) -> dict[str, int]:
        return product.defines() | self.layout.defines(self.values, product.dtype)

    def tile_rows(self, pairs: int) -> int:
        most = _WGMMA_ROWS if current_gpu().capability == 90 else 64
        return next((rows for rows in (16, 32) if fills_one_tile(pairs, len(self.values), rows)), most)

    def multiply(self, product: Product, groups: Groups) -> Tensor:
        result, arguments = product.arguments(groups.pairs, groups.pairs)
        gpu = current_gpu()
        if groups.rows == _WGMMA_ROWS:
            stage_bytes = 1024 * ceil_div(_WGMMA_ROWS * _ROW_BYTES + _WGMMA_STRIPS * self._slab_bytes, 1024)
            stages = min(_MOST_STAGES, gpu.shared_memory // (stage_bytes + 16))  # Each has two barriers.
            kernel("packed_tiles_wgmma", **self._defines(product), STAGES=stages).launch(
                (gpu.multiprocessors,),
                _WGMMA_THREADS,
                *(arguments, groups.order, groups.tiles, groups.most_tiles),
                shared=stages * (stage_bytes + 16),
            )
            return result
        tiling = _TILINGS[groups.rows]
        strips = tiling.WARPS * tiling.STRIPS
        stage_bytes = tiling.ROWS * _ROW_BYTES + strips * self._slab_bytes
        pair_bytes = 4 * tiling.ROWS
        tiling = tiling._replace(STAGES=min(tiling.STAGES, (gpu.shared_memory - pair_bytes) // stage_bytes))
        kernel("packed_tiles", **self._defines(product), **tiling._asdict()).launch(
            (ceil_div(self.layout.strips, strips), groups.most_tiles),
            32 * tiling.WARPS,
            *(arguments, groups.choices, groups.order, groups.tiles, groups.pairs),
            shared=tiling.STAGES * stage_bytes + pair_bytes,
        )
        return result

    def activate_vectors(self, product: Product, choices: Tensor) -> Tensor:
        return self._vectors(product, choices, None, together=1, follows=False)

    def mix_vectors(self, product: Product, choices: Tensor, weights: Tensor | None) -> Tensor:
        return self._vectors(product, choices, weights, together=choices.shape[1], follows=True)

    def _vectors(
        self, product: Product, choices: Tensor, weights: Tensor | None, together: int, follows: bool
    ) -> Tensor:
        """A row for every so many pairs `together`."""
        rows = choices.numel() // together
        result, arguments = product.arguments(rows, choices.numel())
        most = max(1, _WARP_BYTES // self._slab_bytes)
        split = min(ceil_div(self.layout.slabs, _WARP_SLABS), _MOST_WARPS // together)
        each = ceil_div(self.layout.slabs, split)
        batch = ceil_div(each, ceil_div(each, most))
        defines = {"INPUTS": product.inputs, "PAIRS": together, "SPLIT": split, "BATCH": batch, "FOLLOWS": follows}
        kernel("packed_vector", **self._defines(product), **defines).launch(
            (self.layout.strips, rows), 32 * together * split, arguments, choices, weights
        )
        return result
