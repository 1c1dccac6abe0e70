"""Attention for a vision tower whose pictures, or their windows, lie end to end."""

from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from autodeploy.custom_ops.attention.attention_kernels import Launcher, Scoring
from autodeploy.custom_ops.attention.layer import Layer
from autodeploy.custom_ops.launch.kernel import current_gpu
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, obstacle

_WIDEST_HEAD = 256
# On Hopper the decoder's kernel is faster than torch's, which pays for its slower launch from this many patches on.
_MANY_PATCHES = 5000
_HOPPER_HEAD_DIMS = range(64, 129)


@op()
def packed_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float) -> Tensor:
    """Each patch sees all of its own part. The first three are [patches, heads, head_dim].

    bounds: where each part starts, and where the last one ends.
    longest: no part has more patches.
    """
    queries, keys, values = (each.transpose(0, 1)[None] for each in (query, key, value))
    options: dict[str, Any] = {"scale": scale, "enable_gqa": key.shape != query.shape}
    results = []
    for start, end in pairwise(bounds.tolist()):
        part = slice(start, end)
        result = scaled_dot_product_attention(queries[:, :, part], keys[:, :, part], values[:, :, part], **options)
        results.append(result[0].transpose(0, 1))
    return torch.cat(results)


@fake(packed_attention)
def _(query: Tensor, *args: object) -> Tensor:
    return query.new_empty(query.shape)


@cuda(packed_attention)
def _(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float) -> Tensor:
    if reason := obstacle(query, query.shape[2], _WIDEST_HEAD):
        return torch_path(packed_attention, reason)(query, key, value, bounds, longest, scale)
    bounds = bounds.to(query.device, torch.int32)
    if current_gpu().capability == 90 and query.shape[2] in _HOPPER_HEAD_DIMS:
        _warm_up(query.shape[1:], key.shape[1:], query.dtype, query.device)
        if len(bounds) == 2 and len(query) >= _MANY_PATCHES:
            return _attend_whole(query, key, value, bounds, scale)
    inputs = [aligned(each) for each in (query, key, value)]
    options = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False, "scale": scale}
    result, *_ = torch.ops.aten._flash_attention_forward(*inputs, bounds, bounds, longest, longest, **options)
    return result


def _attend_whole(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> Tensor:
    keys_and_values = torch.stack([key, value])[:, None]
    span = bounds[:, None].expand(2, 2).reshape(1, 4)  # This is (first key, first query, queries, keys).
    layer = Layer.of(query, keys_and_values, window=0, chunk=0, causal=False)._replace(tokens_per_block=0)
    launcher = Launcher(current_gpu(), layer, query, keys_and_values, None, Scoring(None, scale, softcap=0.0))
    launcher.prefill(span)
    return launcher.result


@cache
def _warm_up(query_shape: torch.Size, key_shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
    """The self-test's picture is small, and the first large one must find its kernel compiled."""
    patches = 256
    query = torch.zeros(patches, *query_shape, dtype=dtype, device=device)
    key = query.new_zeros(patches, *key_shape)
    _attend_whole(query, key, key, torch.tensor([0, patches], dtype=torch.int32, device=device), scale=1.0)
