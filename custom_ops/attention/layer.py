"""What the attention kernels must know of a layer to be compiled for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.vectors import ceil_div
from autodeploy.custom_ops.linear.fp8 import FP8

NO_WINDOW = 1 << 30  # as a kernel's window: longer than any sequence


def pinned_length(table: Tensor, tokens_per_block: int, window: int) -> int:
    """The one KV length that attention is launched for: the table's capacity, or the window if that is smaller.

    It bounds the grids and the workspaces. The kernels divide their work by the true lengths, on the device.
    """
    return min(table.shape[1] * tokens_per_block, window or NO_WINDOW)


class Layer(NamedTuple):
    """A layer's heads, how its cache holds them, and which keys a token sees."""

    dtype: torch.dtype
    fp8_cache: bool
    kv_heads: int
    group: int  # query heads for each KV head
    key_dim: int  # also of a query
    value_dim: int
    head_stride: int  # in the cache
    latent: bool  # a key's first columns are its value
    tokens_per_block: int  # 0 if the keys are not paged: then a span's slot is the row of its first key
    window: int
    chunk: int
    causal: bool
    sees_span: bool = False  # without `causal`: the window reaches only back, and all that is ahead is seen

    @staticmethod
    def of(query: Tensor, cache: Tensor, window: int, chunk: int, value_dim: int = 0, causal: bool = True) -> "Layer":
        """Of cached_attention's arguments."""
        parts, _, tokens_per_block, kv_heads, head_stride = cache.shape
        _, heads, key_dim = query.shape
        if (
            cache.dtype not in (query.dtype, FP8)
            or heads % kv_heads
            or head_stride not in (key_dim, key_dim + value_dim)
        ):
            raise ValueError(
                f"Queries of {query.dtype} {tuple(query.shape)} do not fit a cache of {cache.dtype} "
                f"{tuple(cache.shape)}."
            )
        if parts != (1 if value_dim else 2) or not 0 <= value_dim <= head_stride:
            raise ValueError(f"A value_dim of {value_dim} does not fit a cache of {tuple(cache.shape)}.")
        return Layer(
            dtype=query.dtype,
            fp8_cache=cache.dtype == FP8,
            kv_heads=kv_heads,
            group=heads // kv_heads,
            key_dim=key_dim,
            value_dim=value_dim or key_dim,
            head_stride=head_stride,
            latent=parts == 1 and head_stride == key_dim,
            tokens_per_block=tokens_per_block,
            window=window,
            chunk=chunk,
            causal=causal,
        )

    @property
    def widest_dim(self) -> int:
        return max(self.key_dim, self.value_dim)

    # The next four mirror attention.cuh.

    @property
    def column_warps(self) -> int:
        return 4 if self.latent or self.widest_dim > 256 else 1

    @property
    def padded_dim(self) -> int:
        unit = 32 * self.column_warps
        return ceil_div(self.value_dim, unit) * unit

    @property
    def key_panels(self) -> int:
        return ceil_div(max(self.key_dim, self.padded_dim if self.latent else 0), 64)

    @property
    def value_panels(self) -> int:
        return ceil_div(self.padded_dim, 64)

    @property
    def partial_floats(self) -> int:
        """Of a `PartialRow` (partials.cuh)."""
        return self.padded_dim + 8

    def defines(self) -> dict[str, int]:
        return {
            "BF16": self.dtype == torch.bfloat16,
            "FP8_CACHE": self.fp8_cache,
            "KV_HEADS": self.kv_heads,
            "GROUP": self.group,
            "KEY_DIM": self.key_dim,
            "VALUE_DIM": self.value_dim,
            "HEAD_STRIDE": self.head_stride,
            "LATENT": self.latent,
            "PAGED": self.tokens_per_block > 0,
            "TOKENS_PER_BLOCK": self.tokens_per_block or 1,
            "CHUNK": self.chunk,
            "CAUSAL": self.causal,
            "SEES_SPAN": self.sees_span,
        }
