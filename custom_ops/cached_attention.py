"""Causal attention over a paged KV cache."""

import torch
from torch import Tensor

from autodeploy.custom_ops.library import fake, op


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scale: float, window: int, softcap: float
) -> Tensor:
    """Causal attention for one sequence whose last tokens are the queries. All are [tokens, heads, head_dim]."""
    kv_heads, count, length = key.shape[1], len(query), len(key)
    scores = torch.einsum("qhgd,khd->hgqk", query.float().unflatten(1, (kv_heads, -1)), key.float()) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    indices = torch.arange(length, device=query.device)
    distance = indices[length - count :, None] - indices
    scores.masked_fill_((distance < 0) | (distance >= (window or length)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)], dim=-1)
    weights = scores.softmax(-1)[..., :length]
    return torch.einsum("hgqk,khd->qhgd", weights, value.float()).flatten(1, 2).to(query.dtype)


@op()
def cached_attention(
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    sinks: Tensor | None,
    *,
    scale: float,
    window: int,
    softcap: float,
    max_kv_len: int,
    backend: str,
) -> Tensor:
    """Attend to a cache that already holds this step's keys and values (see write_kv for its layout).

    query: [tokens, heads, head_dim]. Rows that no span covers are padding, and their result is unspecified.
    decodes, prefills: int32 [spans, 4], the spans of one token and of more. A row is (slot, first row of `query`,
        tokens in this step, tokens in all). Rows of zeros may follow the real ones.
    max_kv_len: may shape the launch, but never changes the result.
    """
    result = torch.zeros_like(query, memory_format=torch.contiguous_format)
    tokens_per_block = cache.shape[2]
    for slot, row, count, length in decodes.tolist() + prefills.tolist():
        if count:
            first = max(0, length - count - window + 1) if window else 0
            positions = torch.arange(first, length, device=query.device)
            key, value = cache[:, table[slot, positions // tokens_per_block], positions % tokens_per_block]
            result[row : row + count] = attend(query[row : row + count], key, value, sinks, scale, window, softcap)
    return result


@fake(cached_attention)
def _(query: Tensor, *args: object, **kwargs: object) -> Tensor:
    return query.new_empty(query.shape)
