"""A short convolution of each channel over a sequence's latest tokens. Its state is those tokens' inputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path
from autodeploy.custom_ops.launch.vectors import ceil_div, dense_weight
from autodeploy.custom_ops.recurrent.state import (
    dense_rows,
    kernel_arguments,
    over_sequences,
    over_spans,
    part,
    scalar_defines,
)

_THREADS = 256
_TILE = 16
_MAX_HISTORY = 32


def state_shape(weight: Tensor, dilation: int) -> tuple[int, int]:
    channels, taps = weight.shape
    return (taps - 1) * dilation, channels


def unsupported(weight: Tensor, dilation: int) -> str | None:
    """Why the kernel does not cover a case, if it does not."""
    history, _ = state_shape(weight, dilation)
    return None if 0 < history <= _MAX_HISTORY else f"a convolution reads {history} tokens, not 1 to {_MAX_HISTORY}"


def _advance(
    x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, silu: bool, rows: slice, state: Tensor
) -> Tensor:
    inputs = torch.cat([state, x[rows].float()])
    count = len(inputs) - len(state)
    state.copy_(inputs[count:])
    result = inputs.new_zeros(count, len(weight)) + (0 if bias is None else bias)
    for index, tap in enumerate(weight.unbind(1)):
        result += inputs[index * dilation :][:count] * tap
    return (torch.nn.functional.silu(result) if silu else result).to(x.dtype)


@op()
def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, *, dilation: int, silu: bool
) -> Tensor:
    """x: [tokens, channels], weight: [channels, taps]. A sequence starts where `positions` is 0.

    The result has x's dtype, and so have the weight and the bias, unless they are float32.
    """
    return over_sequences(partial(_advance, x, weight, bias, dilation, silu), positions, state_shape(weight, dilation))


@op(mutates=("states",))
def cached_causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slots: Tensor,
    states: Tensor,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    *,
    dilation: int,
    silu: bool,
    offset: int,
    tokens_per_block: int,
    backend: str,
) -> Tensor:
    """The same for spans that continue from `states` (see state.py). `slots` has each token's slot."""
    advance = partial(_advance, x, weight, bias, dilation, silu)
    own = part(states, offset, state_shape(weight, dilation))
    return over_spans(advance, x.new_zeros(x.shape), own, table, torch.cat([decodes, prefills]), tokens_per_block)


@fake(causal_conv)
@fake(cached_causal_conv)
def _(x: Tensor, *args: object, **kwargs: object) -> Tensor:
    return x.new_empty(x.shape)


@cuda(cached_causal_conv)
def _(*args: Any, **options: Any) -> Tensor:
    if options["backend"] == "torch":
        return references[cached_causal_conv](*args, **options)
    x, weight, bias, slots, states, table, decodes, prefills = args
    if obstacle := unsupported(weight, options["dilation"]):
        return torch_path(cached_causal_conv, obstacle)(*args, **options)
    dtypes = {each.dtype for each in (weight, bias) if each is not None}
    if x.shape[1] != len(weight) or dtypes not in ({x.dtype}, {torch.float32}):
        raise ValueError(
            f"The convolution kernel needs a weight and bias of {x.dtype} or float32 for {x.shape[1]} channels."
        )
    weight = dense_weight(weight)
    bias = None if bias is None else dense_weight(bias)
    result = x.new_empty(x.shape)
    x = dense_rows(x)
    own = part(states, options["offset"], state_shape(weight, options["dilation"]))
    tiles = ceil_div(len(x), _TILE) if len(prefills) else 0
    kernel(
        "causal_conv",
        **scalar_defines(x.dtype),
        WIDE=weight.dtype == torch.float32,
        CHANNELS=len(weight),
        TAPS=weight.shape[1],
        DILATION=options["dilation"],
        SILU=options["silu"],
        TOKENS_PER_BLOCK=options["tokens_per_block"],
        THREADS=_THREADS,
        TILE=_TILE,
    ).launch(
        (ceil_div(len(weight), _THREADS), len(decodes) + len(prefills) + tiles),
        _THREADS,
        *(result, x, x.stride(0), len(x), weight, bias, slots),
        *kernel_arguments(own, table, decodes, prefills),
    )
    return result
