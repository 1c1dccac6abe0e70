"""All of a gated delta layer that lies between its projections."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from autodeploy.custom_ops.launch.kernel import HALF_DTYPES, kernel
from autodeploy.custom_ops.launch.library import cuda, cuda_paths, fake, op, references
from autodeploy.custom_ops.launch.vectors import VECTOR, aligned, ceil_div, dense_weight
from autodeploy.custom_ops.linear.norm import rms_norm
from autodeploy.custom_ops.recurrent.causal_conv import cached_causal_conv
from autodeploy.custom_ops.recurrent.scan import cached_scan
from autodeploy.custom_ops.recurrent.state import dense_rows, kernel_arguments, part, scalar_defines, with_strides

_THREADS = 512
_NORM_THREADS = 128
_HEAD_SIZES = 64, 128, 256


class Options(NamedTuple):
    groups: int
    key_dim: int
    eps: float
    scale: float
    conv_offset: int
    scan_offset: int
    tokens_per_block: int
    backend: str


def supported(dtype: torch.dtype, key_dim: int, value_dim: int) -> bool:
    """Whether the kernels cover a layer."""
    return dtype in HALF_DTYPES and key_dim in _HEAD_SIZES and value_dim in _HEAD_SIZES


@op(mutates=("states",))
def cached_gated_delta(
    x: Tensor,
    gate: Tensor,
    b: Tensor,
    a: Tensor,
    taps: Tensor,
    decay_bias: Tensor,
    rate: Tensor,
    norm_weight: Tensor,
    slots: Tensor,
    states: Tensor,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    *,
    groups: int,
    key_dim: int,
    eps: float,
    scale: float,
    conv_offset: int,
    scan_offset: int,
    tokens_per_block: int,
    backend: str,
) -> Tensor:
    """cached_causal_conv with SiLU, cached_scan by the delta rule, and each head's RMSNorm times the SiLU of `gate`.

    x: [tokens, channels], which become the queries, keys and values, side by side
    gate: [tokens, heads * value_dim], like the result
    b, a: [tokens, heads]. The scan's step is sigmoid(b), and its decay softplus(a + decay_bias) * rate.
    decay_bias, rate: float32 [heads]. norm_weight: float32 [value_dim].
    """
    options = Options(groups, key_dim, eps, scale, conv_offset, scan_offset, tokens_per_block, backend)
    heads = _scan(references, (x, b, a, taps, decay_bias, rate, slots), (states, table, decodes, prefills), options)
    return (rms_norm(heads, norm_weight.to(x.dtype), eps).flatten(1) * F.silu(gate.float())).to(x.dtype)


def _scan(
    paths: Mapping[OpOverload, Callable[..., Tensor]],
    inputs: Sequence[Tensor],
    batch: Sequence[Tensor],
    options: Options,
) -> Tensor:
    """Everything before the norm, from the two ops that it consists of."""
    x, b, a, taps, decay_bias, rate, slots = inputs
    convolve = paths[cached_causal_conv]
    scan = paths[cached_scan]
    keys = options.groups * options.key_dim
    common = {"tokens_per_block": options.tokens_per_block, "backend": options.backend}
    mixed = convolve(x, taps, None, slots, *batch, dilation=1, silu=True, offset=options.conv_offset, **common)
    query, key = mixed[:, : 2 * keys].view(len(x), 2, options.groups, -1).unbind(1)
    value = mixed[:, 2 * keys :].view(*b.shape, -1)
    decay = F.softplus(a + decay_bias)[..., None]
    rule = {"delta_rule": True, "normalize": True, "scale": options.scale, "offset": options.scan_offset}
    return scan(query, key, value, b.sigmoid().float(), decay, rate[:, None], None, *batch, **rule, **common)


@fake(cached_gated_delta)
def _(x: Tensor, gate: Tensor, *args: object, **kwargs: object) -> Tensor:
    return gate.new_empty(gate.shape)


@cuda(cached_gated_delta)
def _(*args: Any, **given: Any) -> Tensor:
    options = Options(**given)
    if options.backend == "torch":
        return references[cached_gated_delta](*args, **given)
    _check(args, options)
    x, gate, b, a = map(dense_rows, args[:4])
    taps, decay_bias, rate, norm_weight = map(dense_weight, args[4:8])
    slots, states, table, decodes, prefills = args[8:]
    heads = len(rate)
    value_dim = len(norm_weight)
    eps = float(options.eps)

    if len(prefills):  # these go first, because their norm also runs over the rows of decodes
        batch = states, table, decodes[:0], prefills
        result = _scan(cuda_paths, (x, b, a, taps, decay_bias, rate, slots), batch, options).flatten(1)
        kernel("gated_norm", BF16=x.dtype == torch.bfloat16, VALUE_DIM=value_dim).launch(
            (len(x), ceil_div(heads * value_dim, VECTOR * _NORM_THREADS)),
            _NORM_THREADS,
            *(*with_strides(result, aligned(gate)), norm_weight, eps),
        )
    else:
        result = gate.new_empty(gate.shape)
    if not len(decodes):
        return result
    own = part(states, options.scan_offset, (heads, value_dim, options.key_dim))
    kernel(
        "gated_delta_step",
        **scalar_defines(x.dtype),
        GROUPS=options.groups,
        HEADS=heads,
        KEY_DIM=options.key_dim,
        VALUE_DIM=value_dim,
        TAPS=taps.shape[1],
        THREADS=_THREADS,
        TOKENS_PER_BLOCK=options.tokens_per_block,
    ).launch(
        (options.groups, len(decodes)),
        _THREADS,
        *(result, *with_strides(x, gate, b, a), taps, decay_bias, rate, norm_weight, eps, float(options.scale)),
        options.conv_offset - options.scan_offset,
        *kernel_arguments(own, table, decodes, prefills),
    )
    return result


def _check(args: Sequence[Tensor], options: Options) -> None:
    x, gate, b, a, taps, decay_bias, rate, norm_weight = tensors = args[:8]
    heads = len(rate)
    values = len(rate) * len(norm_weight)
    channels = 2 * options.groups * options.key_dim + values
    sizes = [rows.shape[1] for rows in (x, gate, b, a)], len(taps), len(decay_bias), heads % options.groups
    dtypes = [tensor.dtype for tensor in tensors] == [x.dtype] * 5 + [torch.float32] * 3
    fits = dtypes and sizes == ([channels, values, heads, heads], channels, heads, 0)
    if not fits or not supported(x.dtype, options.key_dim, len(norm_weight)):
        given = ", ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in tensors)
        raise ValueError(f"The gated delta kernels cannot take {given} with keys of {options.key_dim}.")
