"""The recurrence of state-space models and of linear attention with the gated delta rule.

Each head has a matrix S of [value_dim, key_dim] as its state. For each token in turn:

    S *= exp(decay * rate)
    S += step * outer(value - S @ key if delta_rule else value, key)
    result = scale * S @ query + skip * value

A state-space model calls query, key, value, step, rate and skip C, B, x, dt, A and D, and its decay is dt too.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path
from autodeploy.custom_ops.recurrent import scan_kernels
from autodeploy.custom_ops.recurrent.state import over_sequences, over_spans, part


def state_shape(key: Tensor, value: Tensor) -> tuple[int, ...]:
    return *value.shape[1:], key.shape[2]


def unsupported(key: Tensor, decay: Tensor) -> str | None:
    """Why the kernel does not cover a case, if it does not."""
    _, groups, key_dim = key.shape
    if key_dim % 4 or key_dim > scan_kernels.MAX_KEY_DIM:
        return f"a state size of {key_dim} is not a multiple of 4 up to {scan_kernels.MAX_KEY_DIM}"
    if decay.shape[2] > 1 and decay.shape[1] != groups:
        return "heads that share a key have a decay for each of its values"
    return None


def _advance(inputs: Any, delta_rule: bool, normalize: bool, scale: float, rows: slice, state: Tensor) -> Tensor:
    *per_token, rate, skip = inputs
    query, key, value, step, decay = (tensor[rows].float() for tensor in per_token)
    if normalize:
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(len(state) // x.shape[1], 1)[:, :, None] for x in (query * scale, key))
    kept = (decay if rate is None else decay * rate).exp()[:, :, None]
    result = torch.empty_like(value)
    for token, new in enumerate(value[:, :, None]):
        state *= kept[token]
        change = new - key[token] @ state.mT if delta_rule else new
        state.addcmul_(change.mT * step[token, :, None, None], key[token])
        result[token] = (query[token] @ state.mT)[:, 0]
    return (result if skip is None else result + skip[:, None] * value).to(per_token[2].dtype)


@op()
def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    decay: Tensor,
    rate: Tensor | None,
    skip: Tensor | None,
    positions: Tensor,
    *,
    delta_rule: bool,
    normalize: bool,
    scale: float,
) -> Tensor:
    """Over packed whole sequences, which start where `positions` is 0. `normalize` makes queries and keys unit vectors.

    query, key: [tokens, groups, key_dim], each shared by neighbouring heads
    value: [tokens, heads, value_dim], of the same dtype. The rest are float32.
    step: [tokens, heads]
    decay: [tokens, heads, 1 or key_dim]
    rate: [heads, 1 or key_dim]
    skip: [heads]
    """
    advance = partial(_advance, (query, key, value, step, decay, rate, skip), delta_rule, normalize, scale)
    return over_sequences(advance, positions, state_shape(key, value))


@op(mutates=("states",))
def cached_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    decay: Tensor,
    rate: Tensor | None,
    skip: Tensor | None,
    states: Tensor,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    *,
    delta_rule: bool,
    normalize: bool,
    scale: float,
    offset: int,
    tokens_per_block: int,
    backend: str,
) -> Tensor:
    """The same for spans that continue from `states` (see state.py)."""
    advance = partial(_advance, (query, key, value, step, decay, rate, skip), delta_rule, normalize, scale)
    own = part(states, offset, state_shape(key, value))
    spans = torch.cat([decodes, prefills])
    return over_spans(advance, value.new_zeros(value.shape), own, table, spans, tokens_per_block)


@fake(scan)
@fake(cached_scan)
def _(query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object) -> Tensor:
    return value.new_empty(value.shape)


@cuda(cached_scan)
def _(*args: Any, **options: Any) -> Tensor:
    if options["backend"] == "torch":
        return references[cached_scan](*args, **options)
    _, key, value, _, decay, _, _, states, table, decodes, prefills = args
    if obstacle := unsupported(key, decay):
        return torch_path(cached_scan, obstacle)(*args, **options)
    own = part(states, options["offset"], state_shape(key, value))
    return scan_kernels.run(args[:7], own, table, decodes, prefills, options)
