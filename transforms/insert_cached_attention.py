from typing import Literal

import torch
from torch.fx import Node
from torch.fx.node import Argument

from autodeploy.core.cache_spec import CacheSpec
from autodeploy.custom_ops.attention.attention import attention
from autodeploy.custom_ops.attention.cached_attention import cached_attention, unsupported
from autodeploy.custom_ops.attention.latent_attention import latent_attention, latent_unsupported
from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.compressed.compressed_attention import cached_compressed_attention, compressed_attention
from autodeploy.custom_ops.compressed.group_cache import columns_per_token, write_groups
from autodeploy.custom_ops.compressed.pool_groups import cached_pool_groups, pool_groups, pooled_tokens
from autodeploy.custom_ops.indexer.select_keys import cached_select_keys, select_keys
from autodeploy.custom_ops.linear.fp8 import FP8
from autodeploy.errors import ConfigError
from autodeploy.transforms.graph import TOKENS, argument, call, replace, reshape, value
from autodeploy.transforms.patterns import Capture, as_one_head, match, packed_heads
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten


@transform
def insert_cached_attention(program: Program, backend: Literal["auto", "cuda", "torch"] = "auto") -> int:
    """Each attention writes its keys and values to a cache, then attends to that cache.

    Caches go by keys and values, not by layer: some models attend twice in one layer, and in others, later layers
    attend to an earlier one's keys and values. The indexers of sparse attention get caches too.
    """
    _cache_indexers(program)
    nodes = program.calls(attention)
    caches: dict[tuple[Node, Node, int], list[Node]] = {}
    for node in nodes:
        # The query is cast first, so that the attention follows the write directly.
        query = _cast(node, argument(node, "query"), program.dtype)
        key = argument(node, "key")
        values = argument(node, "value")
        contents = _unpacked(key), _unpacked(values), argument(node, "window")
        if contents not in caches:
            caches[contents] = write_to_cache(program, node, *(_cast(node, x, program.dtype) for x in (key, values)))
        arguments = query, *caches[contents], argument(node, "sinks")
        value_dim = _own_value_dim(key, values)
        result = call(node, cached_attention, *arguments, **cached_options(program, node), value_dim=value_dim)
        replace(node, _cast(node, result, value(node).dtype))
    compressed = _cache_compressed_attention(program)
    _choose_backends(program, backend)
    return len(nodes) + compressed


def write_to_cache(program: Program, node: Node, key: Node, values: Node | None) -> list[Node]:
    """Give the attention `node` a new cache, latent if there are no `values`, and fill it.

    Returns cached_attention's arguments from the cache to the spans.
    """
    _, kv_heads, head_dim = value(key).shape
    stored = FP8 if program.kv_cache_config.dtype == "fp8" else program.dtype
    spec = CacheSpec(
        kv_heads,
        head_dim,
        str(stored).removeprefix("torch."),
        argument(node, "window"),
        latent=values is None,
        value_dim=_own_value_dim(key, values or key),
    )
    cache, table = _fill_new_cache(program, node, spec, key, values or key)
    return [cache, table, *(program.input(name, _integers(TOKENS, 4)) for name in ("decodes", "prefills"))]


def cached_options(program: Program, node: Node) -> dict[str, Argument]:
    """The options of the attention `node`, as the ops that attend to a cache take them."""
    options = {**node.kwargs, "backend": "torch"}
    if bias := argument(node, "bias"):
        options |= {"bias": _cast(node, bias, program.dtype), "positions": program.input("positions")}
    if argument(node, "selected") is None:
        return options
    if argument(node, "window"):
        raise ConfigError(
            "This model's indexer may select any earlier token, so its attention cannot have a window. "
            "Unset kv_cache_config.max_attention_window."
        )
    return options | {"slots": program.input("slots")}


def _cache_indexers(program: Program) -> None:
    """An indexer's keys stay in the model's dtype. They are few, and FP8 would change what is selected."""
    for node in program.calls(select_keys):
        query, key = (_cast(node, argument(node, name), program.dtype) for name in ("query", "key"))
        dim = value(key).shape[-1]
        spec = CacheSpec(1, dim, str(program.dtype).removeprefix("torch."), latent=True, indexer=True)
        key = reshape(node, key, (TOKENS, 1, dim))
        places = *_fill_new_cache(program, node, spec, key, key), program.input("slots"), program.input("positions")
        replace(node, call(node, cached_select_keys, query, argument(node, "weights"), *places, **node.kwargs))


def _cache_compressed_attention(program: Program) -> int:
    """The window's keys, the groups' entries and the latest rows that those are pooled from each get a cache."""
    nodes = program.calls(compressed_attention)
    kv = program.kv_cache_config
    if nodes and (kv.dtype == "fp8" or kv.max_attention_window):
        raise ConfigError(
            "This model attends to compressed groups of tokens, whose caches take neither FP8 nor another window. "
            "Set kv_cache_config.dtype to auto, and unset kv_cache_config.max_attention_window."
        )
    dtype = str(program.dtype).removeprefix("torch.")
    for node in program.calls(pool_groups):
        bias = argument(node, "bias")
        rows = as_one_head(node, _cast(node, argument(node, "rows"), program.dtype))
        window = pooled_tokens(value(bias), argument(node, "overlap"))
        spec = CacheSpec(1, value(rows).shape[2], dtype, window, latent=True, compressed=True)
        places = *_fill_new_cache(program, node, spec, rows, rows), program.input("slots"), program.input("positions")
        replace(node, _cast(node, call(node, cached_pool_groups, *places, bias, **node.kwargs), value(node).dtype))
    for node in nodes:
        query, key, entries = (_cast(node, argument(node, name), program.dtype) for name in ("query", "key", "entries"))
        dim = value(key).shape[1]
        key = as_one_head(node, key)
        keys = _fill_new_cache(program, node, CacheSpec(1, dim, dtype, argument(node, "window"), latent=True), key, key)
        group_size = argument(node, "group_size")
        columns = columns_per_token(dim, group_size, program.tokens_per_block)
        groups = _new_cache(program, CacheSpec(1, columns, dtype, latent=True, compressed=True))
        tokens = program.input("slots"), program.input("positions")
        call(node, write_groups, entries, *groups, *tokens, group_size=group_size)
        arguments = query, *keys, *groups, *tokens, argument(node, "sinks"), argument(node, "selected")
        result = call(node, cached_compressed_attention, *arguments, **node.kwargs, backend="torch")
        replace(node, _cast(node, result, value(node).dtype))
    return len(nodes)


def _fill_new_cache(program: Program, before: Node, spec: CacheSpec, key: Node, values: Node) -> tuple[Node, Node]:
    """A new cache, to which the keys and values are written ahead of `before`."""
    cache, table = _new_cache(program, spec)
    slots = program.input("slots", _integers(TOKENS))
    call(before, write_kv, key, values, cache, table, slots, program.input("positions"))
    return cache, table


def _new_cache(program: Program, spec: CacheSpec) -> tuple[Node, Node]:
    """The inputs for a new cache and its block table."""
    index = len(program.caches)
    program.caches[f"cache_{index}"] = spec
    program.tables[f"table_{index}"] = [f"cache_{index}"]
    example = torch.empty(spec.shape(2, program.tokens_per_block), dtype=getattr(torch, spec.dtype), device="meta")
    cache = program.input(f"cache_{index}", example)
    table = program.input(f"table_{index}", _integers(2, -(-program.max_seq_len // program.tokens_per_block)))
    return cache, table


def _unpacked(heads: Node) -> Node:
    """The model's own keys or values. The tracer packs them anew for each attention."""
    found = match(packed_heads(Capture("heads")), heads)
    return found["heads"] if found else heads


def _own_value_dim(key: Node, values: Node) -> int:
    """The size of a value, or 0 if it is that of a key."""
    value_dim = value(values).shape[-1]
    return 0 if value_dim == value(key).shape[-1] else value_dim


def _integers(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int32, device="meta")


def _cast(before: Node, heads: Node, dtype: torch.dtype) -> Node:
    return heads if value(heads).dtype == dtype else call(before, aten.to.dtype, heads, dtype)


def _choose_backends(program: Program, backend: str) -> None:
    """With `auto`, an op whose kernels do not cover it takes its torch path by itself, and says why."""
    for node in program.calls(cached_attention, latent_attention, cached_compressed_attention):
        if backend == "cuda":
            reason = obstacle(node) if program.gpu else "this is not a GPU"
            if reason:
                raise ConfigError(f"transforms.insert_cached_attention.backend is cuda, but {reason}. Set it to auto.")
        if program.gpu and backend != "torch":
            node.update_kwarg("backend", "cuda")


def obstacle(node: Node) -> str | None:
    """Why the kernels do not cover an attention to a cache, or None if they do."""
    query = value(argument(node, "query"))
    cache = value(argument(node, "cache"))
    if node.target is latent_attention:
        return latent_unsupported(query, cache, value(argument(node, "weight")))
    if node.target is cached_compressed_attention:
        return unsupported(query, cache, query.shape[2])
    return unsupported(query, cache, argument(node, "value_dim"))
