"""Attention over a paged KV cache."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from autodeploy.custom_ops.attention import attention_kernels
from autodeploy.custom_ops.attention.cpu_decode import attend_single_tokens
from autodeploy.custom_ops.attention.kv_cache import first_visible, fp8_obstacle, keys_and_values
from autodeploy.custom_ops.attention.layer import Layer
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path

MOST_LATENT = 512  # The kernels take no wider one.
_MOST_QUERIES = 256  # at a time: smaller pieces skip more of the masked scores, larger ones cost fewer calls
_MOST_SCORES = 1 << 25


def unsupported(query: Tensor, cache: Tensor, value_dim: int = 0) -> str | None:
    """Why the kernels do not cover these shapes and dtypes on the current GPU, or None if they do."""
    key_dim = query.shape[2]
    if kernel.current_gpu().capability < 80:
        return "the attention kernels need compute capability 8.0 or newer"
    if query.dtype not in kernel.HALF_DTYPES:
        return f"the attention kernels take bfloat16 and float16, not {str(query.dtype).removeprefix('torch.')}"
    if value_dim and cache.shape[-1] == key_dim:
        if key_dim % 8 or value_dim % 8 or key_dim > 576 or value_dim > MOST_LATENT:
            return (
                "the attention kernels take latents up to 512 and their keys up to 576, in multiples of 8, "
                f"not {value_dim} and {key_dim}"
            )
        return fp8_obstacle(query.dtype, key_dim, cache.dtype)
    for size in (key_dim, value_dim or key_dim):
        if size % 8 or size > 512:
            return f"the attention kernels take head sizes that are multiples of 8 up to 512, not {size}"
        if reason := fp8_obstacle(query.dtype, size, cache.dtype):
            return reason
    return None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    causal: bool = True,
    chunk: int = 0,
    first_position: int = 0,
    selected: Tensor | None = None,
    sees_span: bool = False,
    bias: Tensor | None = None,
) -> Tensor:
    """Attention in float32 for one sequence whose last tokens are the queries. Its keys start at `first_position`.

    All are [tokens, heads, head_dim]. The queries go in pieces, so that memory grows only linearly with the length.
    """
    count, heads, _ = query.shape
    length = first_position + len(key)
    # A query sees this many later tokens.
    if causal:
        ahead = 0
    elif sees_span:
        ahead = length
    else:
        ahead = (window or length) - 1
    key = key.float().transpose(0, 1)
    value = value.float().transpose(0, 1)
    result = query.new_empty((count, heads, value.shape[-1]))
    step = max(1, min(_MOST_QUERIES, _MOST_SCORES // (heads * key.shape[1])))
    for start in range(0, count, step):
        piece = query[start : start + step].float()
        position = length - count + start
        first = first_visible(position, window, chunk)
        end = min(length, position + len(piece) + ahead)
        visible = None
        if len(piece) > 1 and (causal or window):
            own = position - first  # the first query's own column
            visible = query.new_ones((len(piece), end - first), dtype=torch.bool).tril_(own + ahead)
            if window:
                visible.triu_(own - window + 1)
            if chunk:
                chunks = torch.arange(first, end, device=query.device) // chunk
                visible &= chunks[own:, None] == chunks
        if selected is not None:
            # A -1 marks the extra column at the end, which is then cut off.
            lists = selected[start : start + step].transpose(0, 1).long() % (end + 1)
            visible = query.new_zeros((*lists.shape[:2], end + 1), dtype=torch.bool).scatter_(2, lists, True)
            visible = visible[..., first:end].squeeze(0)
        seen = slice(first - first_position, end - first_position)
        added = None if bias is None else _spread(bias[start : start + step], position - first, end - first)
        result[start : start + step] = _attend_piece(
            piece, key[:, seen], value[:, seen], visible, sinks, scale, softcap, added
        )
    return result


def _spread(bias: Tensor, own: int, keys: int) -> Tensor:
    """From [queries, heads, distances] to [heads, queries, keys]. The first query's own key is in column `own`."""
    count, heads, extent = bias.shape
    distance = torch.arange(own, own + count, device=bias.device)[:, None] - torch.arange(keys, device=bias.device)
    entries = bias.transpose(0, 1).gather(2, distance.clamp(0, extent - 1).expand(heads, -1, -1))
    return entries.masked_fill((distance < 0) | (distance >= extent), 0)


def _attend_piece(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    bias: Tensor | None,
) -> Tensor:
    """`key` and `value` are [kv_heads, tokens, head_dim], and hold only tokens that some query sees.

    `visible` is [queries, tokens], or has a first axis for the KV heads.
    """
    count, heads, _ = query.shape
    kv_heads, length, _ = key.shape
    if not softcap and sinks is None and bias is None:
        # One token's heads can stand in for tokens, which reads each KV head once.
        rows = query.reshape(kv_heads, heads // kv_heads, -1) if count == 1 else query.transpose(0, 1)
        if visible is not None and visible.ndim == 3 and count > 1:
            visible = visible.repeat_interleave(heads // kv_heads, 0)
        out = scaled_dot_product_attention(rows[None], key[None], value[None], visible, scale=scale, enable_gqa=True)
        return out.reshape(heads, count, -1).transpose(0, 1)

    scores = torch.einsum("qhgd,hkd->hgqk", query.unflatten(1, (kv_heads, -1)), key) * scale
    if bias is not None:
        scores += bias.unflatten(0, (kv_heads, -1))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if visible is not None:
        scores.masked_fill_(~visible.unsqueeze(-3), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)], dim=-1)
    return torch.einsum("hgqk,hkd->qhgd", scores.softmax(-1)[..., :length], value).flatten(1, 2)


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
    backend: str,
    causal: bool = True,
    chunk: int = 0,
    value_dim: int = 0,
    plan: Tensor | None = None,
    selected: Tensor | None = None,
    slots: Tensor | None = None,
    blocks: Tensor | None = None,
    bias: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Attend to a cache that already holds this step's keys and values (see write_kv for its layout).

    query: [tokens, heads, head_dim]. Rows that no span covers are padding, and their result is unspecified.
    decodes, prefills: int32 [spans, 4]. A row is (slot, first row of `query`, tokens in this step, tokens in all).
        Rows of zeros may follow the real ones. Spans of one token are in `decodes`, and a few drafted tokens may
        follow that one. All others are in `prefills`.
    window: a token sees so many, its own included. 0 is all.
    backend: "torch" runs this reference on a GPU too. It reads the spans on the host, so no CUDA graph can hold it.
    causal: if not, the window reaches as far ahead as back, up to the end of the span.
    chunk: if not 0, the sequence is cut into chunks of this size, and a token sees only its own. Needs `causal`.
    value_dim: the size of a value, for a cache that has only one part.
    plan: the result of plan_attention, which never changes the result. Without it the kernels make their own.
    selected: for sparse attention, select_keys' lists of the positions that each token sees: one, or one for each KV
        head. There is then no window or chunk, and `slots` must give each token's row of the table.
    blocks: parts of `prefills`, in the same form, whose tokens also see the later ones of their part. A picture is one.
    bias: [tokens, heads, distances]. Entry d is added to the scaled score of the key d places back, and other keys get
        nothing. There is then no selection, and `positions` must give each token's position.
    """
    key_dim = query.shape[2]
    result = query.new_zeros(*query.shape[:2], value_dim or key_dim)
    spans = prefills.tolist() + decodes.tolist()
    if query.is_cpu and not softcap and sinks is None and selected is None and bias is None:
        attend_single_tokens(result, query, cache, table, decodes, scale, window, chunk)
        spans = spans[: len(prefills)] + [span for span in spans[len(prefills) :] if span[2] > 1]
    # A block's results replace those that its rows got as part of their span.
    for index, (slot, row, count, length) in enumerate(spans + ([] if blocks is None else blocks.tolist())):
        if count:
            is_block = index >= len(spans)
            rows = slice(row, row + count)
            first = first_visible(length - count, window, chunk)
            key, value = keys_and_values(_read(cache, table[slot], first, length), key_dim, result.shape[2])
            masking = causal and not is_block, chunk, first, None if selected is None else selected[rows], is_block
            own_bias = None if bias is None else bias[rows]
            result[rows] = attend(query[rows], key, value, sinks, scale, window, softcap, *masking, bias=own_bias)
    return result


@fake(cached_attention)
def _(query: Tensor, *args: object, value_dim: int = 0, **kwargs: object) -> Tensor:
    return query.new_empty(*query.shape[:2], value_dim or query.shape[2])


@cuda(cached_attention)
def _(
    query: Tensor, cache: Tensor, table: Tensor, decodes: Tensor, prefills: Tensor, sinks: Tensor | None, **options: Any
) -> Tensor:
    tensors = (query, cache, table, decodes, prefills, sinks)
    value_dim = options.get("value_dim", 0)
    if options["backend"] == "torch":
        return references[cached_attention](*tensors, **options)
    if reason := unsupported(query, cache, value_dim):
        return torch_path(cached_attention, reason)(*tensors, **options)
    layer = Layer.of(query, cache, options["window"], options.get("chunk", 0), value_dim, options.get("causal", True))
    scoring = attention_kernels.Scoring(sinks, options["scale"], options["softcap"], attention_kernels.Bias.of(options))
    division = options.get("plan"), attention_kernels.Selected.of(options)
    gpu = kernel.current_gpu()
    result = attention_kernels.run(gpu, layer, query, cache, table, decodes, prefills, scoring, *division)
    if (blocks := options.get("blocks")) is not None and len(prefills):
        in_blocks = layer._replace(causal=False, sees_span=True)
        attention_kernels.Launcher(gpu, in_blocks, query, cache, table, scoring, result).prefill(blocks)
    return result
