"""Quicker paths for a few float32 tokens on a CPU.

Between two matmuls the weights have flushed the processor's caches, so a small op costs what it takes to fetch its
code. NumPy's is a fraction of torch's.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._ops import OpOverload

from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.custom_ops.attention.rope_write_kv import rope_write_kv
from autodeploy.custom_ops.launch.library import references
from autodeploy.custom_ops.linear.activation import activate
from autodeploy.custom_ops.linear.fused_linear import fused_linear
from autodeploy.custom_ops.linear.norm import Norms, add_norm

aten = torch.ops.aten
Array = NDArray[np.float32]

_SMALL = 1 << 15  # values; past this torch's threads win
_FEW_ROWS = 64


def cpu_path(target: Any) -> Callable[..., Any]:
    """What to call in place of `target`. A trip through torch's dispatcher and back can cost more than the op."""
    return _PATHS.get(target) or references.get(target, target)


def _small(x: Tensor, *others: Tensor | None) -> bool:
    return x.numel() <= _SMALL and all(y is None or y.dtype == torch.float32 for y in (x, *others))


def _rms_norm(x: Array, weight: Tensor, eps: float) -> Array:
    squares = float(np.vdot(x, x)) if x.size == x.shape[-1] else np.einsum("...i,...i", x, x)[..., None]
    return x * (squares / x.shape[-1] + eps) ** -0.5 * weight.numpy()


def _add_norm(
    x: Tensor, residual: Tensor, inner: Tensor | None, weight: Tensor | None, bias: Any, eps: float, center: bool
) -> tuple[Tensor, Tensor]:
    if center or weight is None or not _small(x, residual, inner, weight):
        return references[add_norm](x, residual, inner, weight, bias, eps, center)
    total = residual.numpy() + (x.numpy() if inner is None else _rms_norm(x.numpy(), inner, eps))
    return torch.from_numpy(_rms_norm(total, weight, eps)), torch.from_numpy(total)


def _rope_write_kv(*args: Any, **options: Any) -> Tensor:
    query, key, value, cos, sin, query_weight, key_weight, eps, cache, table, slots, positions = args
    if options or len(cache) == 1 or not _small(query, cos, query_weight, cache):
        return references[rope_write_kv](*args, **options)
    heads = query.shape[1]
    half = cos.shape[-1] // 2
    query = query.numpy()
    key = key.numpy()
    if query_weight is not None:
        query = _rms_norm(query, query_weight, eps)
        key = _rms_norm(key, key_weight, eps)
    both = np.concatenate([query, key], 1)
    turning = both[..., : 2 * half]
    turned = np.concatenate([-turning[..., half:], turning[..., :half]], -1) * sin.numpy()
    np.add(turning * cos.numpy(), turned, out=turning)

    stored = cache.numpy()
    columns, offsets = np.divmod(positions.numpy(), stored.shape[2])
    blocks = table.numpy()[slots.numpy(), columns]
    stored[0, blocks, offsets] = both[:, heads:]
    stored[1, blocks, offsets] = value.numpy()
    return torch.from_numpy(np.ascontiguousarray(both[:, :heads]))


def _cached_attention(*args: Any, **options: Any) -> Tensor:
    """For a step of one token. cpu_decode is quicker for more."""
    query, cache, table, decodes, _, sinks = args
    plain = sinks is None and not options["softcap"] and not options.get("value_dim") and not options.get("chunk")
    plain = plain and options.get("selected") is None and options.get("bias") is None
    if not (plain and len(query) == len(decodes) == 1 and _small(query, cache)):
        return references[cached_attention](*args, **options)
    [[slot, _, _, length]] = decodes.tolist()
    seen = min(length, options["window"] or length)
    _, _, tokens_per_block, kv_heads, head_dim = cache.shape
    column, offset = divmod(length - seen, tokens_per_block)
    blocks = table.numpy()[slot, column : (length - 1) // tokens_per_block + 1]
    # One block may be a whole contiguous sequence, and needs no copy.
    stored = cache.numpy()[:, blocks[0]] if len(blocks) == 1 else cache.numpy().take(blocks, 1)
    keys, values = stored.reshape(2, -1, kv_heads, head_dim)[:, offset : offset + seen]
    scores = (query.numpy().reshape(kv_heads, -1, head_dim) * options["scale"]) @ keys.transpose(1, 2, 0)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return torch.from_numpy((weights @ values.swapaxes(0, 1) / weights.sum(-1, keepdims=True)).reshape(query.shape))


def _fused_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gated: bool, *norms: Any
) -> tuple[Tensor, Tensor]:
    """BLAS multiplies a few rows sooner with the weight on the left.

    oneDNN is quicker still, but keeps 0.6 MB of code for each shape that it meets, so memory grows under traffic.
    """
    if not (1 < x.numel() // x.shape[-1] <= _FEW_ROWS and _small(x, weight, bias)):
        return references[fused_linear](x, weight, bias, activation, gated, *norms)
    x, total = Norms(*norms).reference(x)
    y = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
    y = activate(y if bias is None else y.add_(bias), activation, gated)
    return y, y.new_empty(0) if norms[0] is None else total


_PATHS: dict[OpOverload, Callable[..., Any]] = {
    cached_attention: _cached_attention,
    add_norm: _add_norm,
    fused_linear: _fused_linear,
    rope_write_kv: _rope_write_kv,
    aten.reshape.default: torch.reshape,
    aten.unsqueeze.default: torch.unsqueeze,
    aten.split_with_sizes.default: torch.split_with_sizes,
}
