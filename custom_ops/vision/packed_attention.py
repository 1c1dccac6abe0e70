"""Attention for a vision tower whose pictures, or their windows, lie end to end."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, obstacle

_WIDEST_HEAD = 256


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
    inputs = [aligned(each) for each in (query, key, value)]
    options = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False, "scale": scale}
    result, *_ = torch.ops.aten._flash_attention_forward(*inputs, bounds, bounds, longest, longest, **options)
    return result
