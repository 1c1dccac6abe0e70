"""Attention for many one-token spans at once on a CPU, where a loop over them would mostly time Python."""

from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from autodeploy.custom_ops.attention.kv_cache import first_visible, keys_and_values


class _Group(NamedTuple):
    """Spans that are padded to one length, and where each of their keys is."""

    rows: Tensor
    slots: NDArray[np.int64]
    columns: NDArray[np.int64]  # of the block table
    offsets: NDArray[np.int64]  # in the block
    mask: Tensor


def attend_single_tokens(
    result: Tensor, query: Tensor, cache: Tensor, table: Tensor, decodes: Tensor, scale: float, window: int, chunk: int
) -> None:
    """Fill the rows of `result` for the spans that have one token. See cached_attention for the arguments."""
    parts, blocks, tokens_per_block, kv_heads, _ = cache.shape
    key_dim = query.shape[2]
    tokens = cache.flatten(0, 2)
    first_blocks = blocks * np.arange(parts)[:, None, None]
    for rows, slots, columns, offsets, mask in _groups(decodes.numpy().tobytes(), window, chunk, tokens_per_block):
        places = (first_blocks + table.numpy()[slots, columns]) * tokens_per_block + offsets
        # Only along the first axis does index_select use every core.
        stored = tokens.index_select(0, torch.from_numpy(places.ravel())).view(*places.shape, kv_heads, -1)
        # Torch's quick kernel wants values as wide as the keys, and a latent's surplus columns are dropped below.
        value_dim = key_dim if cache.shape[4] == key_dim else result.shape[2]
        keys, values = keys_and_values(stored.float().transpose(2, 3), key_dim, value_dim)
        # One token's heads stand in for tokens, which reads each KV head once.
        heads = query.index_select(0, rows).float().view(len(slots), kv_heads, -1, key_dim)
        attended = scaled_dot_product_attention(heads, keys, values, mask, scale=scale)
        result.index_copy_(0, rows, attended.flatten(1, 2)[..., : result.shape[2]].to(result.dtype))


@lru_cache(maxsize=4)  # every layer of a step asks again
def _groups(decodes: bytes, window: int, chunk: int, tokens_per_block: int) -> list[_Group]:
    """Each group's lengths are within a factor of two."""
    given = np.frombuffer(decodes, np.int32).reshape(-1, 4).tolist()
    spans = sorted(
        (length - first_visible(length - 1, window, chunk), length, slot, row)
        for slot, row, count, length in given
        if count == 1
    )
    groups = []
    for _, group in groupby(spans, key=lambda span: span[0].bit_length()):
        seen, lengths, slots, rows = np.array(list(group)).T[:, :, None]
        keys = np.arange(seen.max())
        # Padding repeats the last key and is masked, because other cache slots may hold NaN.
        columns, offsets = np.divmod(np.minimum(lengths - seen + keys, lengths - 1), tokens_per_block)
        mask = torch.from_numpy(np.where(keys < seen, 0, -np.inf).astype(np.float32))[:, None, None]
        groups.append(_Group(torch.from_numpy(rows.ravel()), slots, columns, offsets, mask))
    return groups
