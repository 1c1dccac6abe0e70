"""Attention as the tracer records it: over packed whole sequences, with no cache."""

from itertools import pairwise

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.cached_attention import attend
from autodeploy.custom_ops.launch.library import fake, op


@op()
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    sinks: Tensor | None,
    *,
    scale: float,
    window: int,
    softcap: float,
    causal: bool = True,
    chunk: int = 0,
    selected: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Attention on [tokens, heads, head_dim]. A sequence starts wherever `positions` is 0.

    See cached_attention for the options.
    """
    starts = (positions == 0).nonzero().flatten().tolist()
    spans = [slice(*bounds) for bounds in pairwise([*starts, len(positions)])]
    options = sinks, scale, window, softcap, causal, chunk
    results = []
    for span in spans:
        lists = None if selected is None else selected[span]
        own_bias = None if bias is None else bias[span]
        results.append(attend(query[span], key[span], value[span], *options, selected=lists, bias=own_bias))
    return torch.cat(results)


@fake(attention)
def _(query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])
