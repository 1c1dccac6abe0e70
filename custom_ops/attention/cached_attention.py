"""Attention over a paged KV cache."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from autodeploy.custom_ops.attention import attention_kernels
from autodeploy.custom_ops.attention.cpu_decode import attend_decodes
from autodeploy.custom_ops.attention.kv_cache import fp8_obstacle
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path

_MOST_QUERIES = 256  # at a time: smaller pieces skip more of the masked scores, larger ones cost fewer calls
_MOST_SCORES = 1 << 25


def unsupported(
    dtype: torch.dtype, head_dim: int, tokens_per_block: int, value_dim: int = 0, stored: torch.dtype | None = None
) -> str | None:
    """Why the kernels do not cover this case on the current GPU, or None if they do. Any block size is covered."""
    if kernel.current_gpu().capability < 80:
        return "the attention kernels need compute capability 8.0 or newer"
    if dtype not in kernel.HALF_DTYPES:
        return f"the attention kernels take bfloat16 and float16, not {str(dtype).removeprefix('torch.')}"
    if value_dim and (head_dim % 8 or value_dim % 8 or head_dim > 576 or value_dim > 512):
        return (
            "the attention kernels take latents up to 512 and their keys up to 576, in multiples of 8, "
            f"not {value_dim} and {head_dim}"
        )
    if not value_dim and (head_dim % 8 or head_dim > 256):
        return f"the attention kernels take head sizes that are multiples of 8 up to 256, not {head_dim}"
    return fp8_obstacle(dtype, head_dim, stored)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    causal: bool = True,
) -> Tensor:
    """Attention in float32 for one sequence whose last tokens are the queries.

    All are [tokens, heads, head_dim]. The queries go in pieces, so that memory grows only linearly with the length.
    """
    count, heads, _ = query.shape
    length, past = len(key), len(key) - count
    ahead = 0 if causal else (window or length) - 1  # how many later tokens a query sees
    key, value = key.float().transpose(0, 1), value.float().transpose(0, 1)
    result = query.new_empty((count, heads, value.shape[-1]))
    step = max(1, min(_MOST_QUERIES, _MOST_SCORES // (heads * length)))
    for start in range(0, count, step):
        piece = query[start : start + step].float()
        first, end = _first_visible(past + start, window), min(length, past + start + len(piece) + ahead)
        visible = None
        if len(piece) > 1 and (causal or window):
            own = past + start - first  # the first query's own column
            visible = query.new_ones((len(piece), end - first), dtype=torch.bool).tril_(own + ahead)
            if window:
                visible.triu_(own - window + 1)
        seen = key[:, first:end], value[:, first:end]
        result[start : start + step] = _attend_piece(piece, *seen, visible, sinks, scale, softcap)
    return result


def _attend_piece(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    """`key` and `value` are [kv_heads, tokens, head_dim], and hold only tokens that some query sees."""
    count, heads, _ = query.shape
    kv_heads, length, _ = key.shape
    if not softcap and sinks is None:
        # One token's heads can stand in for tokens, which reads each KV head once.
        rows = query.reshape(kv_heads, heads // kv_heads, -1) if count == 1 else query.transpose(0, 1)
        out = scaled_dot_product_attention(rows[None], key[None], value[None], visible, scale=scale, enable_gqa=True)
        return out.reshape(heads, count, -1).transpose(0, 1)

    scores = torch.einsum("qhgd,hkd->hgqk", query.unflatten(1, (kv_heads, -1)), key) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if visible is not None:
        scores.masked_fill_(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)], dim=-1)
    return torch.einsum("hgqk,hkd->qhgd", scores.softmax(-1)[..., :length], value).flatten(1, 2)


def _first_visible(position: int, window: int) -> int:
    return max(0, position - window + 1) if window else 0


def _read(cache: Tensor, blocks: Tensor, first: int, end: int) -> Tensor:
    """Keys and any values [1 or 2, tokens, kv_heads, head_dim] from position `first` up to `end`."""
    column, offset = divmod(first, cache.shape[2])
    blocks = blocks[column : (end - 1) // cache.shape[2] + 1]
    # One block may be a whole contiguous sequence, and needs no copy.
    tokens = cache[:, int(blocks)] if len(blocks) == 1 else cache.index_select(1, blocks).flatten(1, 2)
    return tokens[:, offset : offset + end - first]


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
    causal: bool = True,
    value_dim: int = 0,
) -> Tensor:
    """Attend to a cache that already holds this step's keys and values (see write_kv for its layout).

    query: [tokens, heads, head_dim]. Rows that no span covers are padding, and their result is unspecified.
    decodes, prefills: int32 [spans, 4], the spans of one token and of more. A row is (slot, first row of `query`,
        tokens in this step, tokens in all). Rows of zeros may follow the real ones.
    max_kv_len: may shape the launch, but never changes the result.
    backend: "torch" runs this reference on a GPU too. It reads the spans on the host, so no CUDA graph can hold it.
    causal: if not, the window reaches as far ahead as back, and every span is a whole sequence.
    value_dim: for a latent cache, which holds only keys, how many of a key's first columns are its value.
    """
    result = query.new_zeros(*query.shape[:2], value_dim or query.shape[2])
    spans = prefills.tolist()
    if query.is_cpu and not softcap and sinks is None:
        attend_decodes(result, query, cache, table, decodes, scale, window)
    else:
        spans += decodes.tolist()
    for slot, row, count, length in spans:
        if count:
            rows = slice(row, row + count)
            seen = _read(cache, table[slot], _first_visible(length - count, window), length)
            attended = attend(query[rows], seen[0], seen[-1], sinks, scale, window, softcap, causal)
            result[rows] = attended[..., : result.shape[2]]
    return result


@fake(cached_attention)
def _(query: Tensor, *args: object, value_dim: int = 0, **kwargs: object) -> Tensor:
    return query.new_empty(*query.shape[:2], value_dim or query.shape[2])


@cuda(cached_attention)
def _(
    query: Tensor, cache: Tensor, table: Tensor, decodes: Tensor, prefills: Tensor, sinks: Tensor | None, **options: Any
) -> Tensor:
    tensors, value_dim = (query, cache, table, decodes, prefills, sinks), options.get("value_dim", 0)
    if options["backend"] == "torch":
        return references[cached_attention](*tensors, **options)
    if reason := unsupported(query.dtype, query.shape[2], cache.shape[2], value_dim, cache.dtype):
        return torch_path(cached_attention, reason)(*tensors, **options)
    shaping = options["scale"], options["window"], options["softcap"], options.get("causal", True)
    return attention_kernels.run(kernel.current_gpu(), *tensors, *shaping, value_dim)
