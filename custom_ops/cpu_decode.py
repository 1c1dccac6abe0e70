"""Attention for many one-token spans at once on a CPU, where a loop over them would mostly time Python."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def attend_decodes(
    result: Tensor, query: Tensor, cache: Tensor, table: Tensor, decodes: Tensor, scale: float, window: int
) -> None:
    """Fill the spans' rows of `result`. See cached_attention for the arguments."""
    parts, _, tokens_per_block, kv_heads, head_dim = cache.shape
    spans = sorted(
        (min(length, window or length), length, slot, row) for slot, row, count, length in decodes.tolist() if count
    )
    # Spans are padded to the longest of their group, so each group's lengths are within a factor of two.
    for _, group in groupby(spans, key=lambda span: span[0].bit_length()):
        seen, lengths, slots, rows = np.array(list(group)).T[:, :, None]
        columns = np.arange(seen.max())
        # Padding repeats the last key and is masked, because other cache slots may hold NaN.
        positions = np.minimum(lengths - seen + columns, lengths - 1)
        blocks = table.numpy()[slots, positions // tokens_per_block].astype(np.int64)
        places = torch.from_numpy((blocks * tokens_per_block + positions % tokens_per_block).ravel())
        stored = cache.flatten(1, 2).index_select(1, places).view(parts, len(rows), -1, kv_heads, head_dim)
        stored = stored.float().transpose(2, 3)
        visible = None if len(rows) == 1 else torch.from_numpy(columns < seen)[:, None, None]
        # One token's heads stand in for tokens, which reads each KV head once.
        index = torch.from_numpy(rows.ravel())
        heads = query.index_select(0, index).float().view(len(rows), kv_heads, -1, head_dim)
        attended = scaled_dot_product_attention(heads, stored[0], stored[-1], visible, scale=scale)
        result.index_copy_(0, index, attended.flatten(1, 2)[..., : result.shape[2]].to(result.dtype))
