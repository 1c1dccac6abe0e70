"""Group pairs by their expert, and add up each token's pairs afterwards.

A pair is a token and one of its chosen experts. Pairs are rows, in token order.
"""

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div

UNSORTED_PAIRS = 32  # One warp groups so many by itself.

_SORT_THREADS = 1024
_SORT_BLOCKS = 32
_MIX_THREADS = 128


class Groups:
    """The pairs, in tiles of up to `rows` that chose one expert, for any number of products.

    `choices` is contiguous int64. There is no `order` and there are no `tiles` for few pairs.
    """

    def __init__(self, choices: Tensor, experts: int, rows: int) -> None:
        self.choices = choices
        self.rows = rows
        self.pairs = choices.numel()
        self.most_tiles = self.pairs
        self.order: Tensor | None = None
        self.tiles: Tensor | None = None
        if self.pairs <= UNSORTED_PAIRS:
            return
        self.most_tiles = min(self.pairs, ceil_div(self.pairs, rows) + experts)
        self.order = choices.new_empty(self.pairs, dtype=torch.int32)
        self.tiles = choices.new_empty((self.most_tiles, 4), dtype=torch.int32)
        kernel("sort_by_expert", EXPERTS=experts).launch(
            (min(ceil_div(self.pairs, _SORT_THREADS), _SORT_BLOCKS),),
            _SORT_THREADS,
            *(self.order, self.tiles, choices, self.pairs, rows, self.most_tiles),
        )


def fills_one_tile(pairs: int, experts: int, rows: int) -> bool:
    """Whether an expert's pairs fit so many rows even at twice its share. Each tile reads all of its weights."""
    return pairs <= UNSORTED_PAIRS or 2 * pairs <= rows * experts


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
