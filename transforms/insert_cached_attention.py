from typing import Any, Literal

import torch
from torch.fx import Node

from autodeploy.core.cache_spec import CacheSpec
from autodeploy.custom_ops.attention.attention import attention
from autodeploy.custom_ops.attention.cached_attention import cached_attention, unsupported
from autodeploy.custom_ops.attention.latent_attention import latent_attention, latent_unsupported
from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.linear.fp8 import FP8
from autodeploy.errors import ConfigError
from autodeploy.transforms.graph import TOKENS, argument, call, replace, value
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten


@transform
def insert_cached_attention(program: Program, backend: Literal["auto", "cuda", "torch"] = "auto") -> int:
    """Each attention writes its keys and values to a cache of its own, then attends to that cache."""
    nodes = program.calls(attention)
    # Caches go by node, not by layer: some models attend twice in one layer.
    for node in nodes:
        query, key, values = (argument(node, name) for name in ("query", "key", "value"))
        # A cache has one head size. Zeros change neither a score nor a weighted sum.
        head_dim = max(value(key).shape[-1], value(values).shape[-1])
        query, key, values = (_fit(node, heads, head_dim, program.dtype) for heads in (query, key, values))
        arguments, options = write_to_cache(program, node, key, values)
        result = call(node, cached_attention, query, *arguments, **node.kwargs | options, value_dim=0)
        replace(node, _fit(node, result, value(node).shape[-1], value(node).dtype))
    _choose_backends(program, backend)
    return len(nodes)


def write_to_cache(program: Program, node: Node, key: Node, values: Node | None) -> tuple[list[Any], dict[str, Any]]:
    """Give the attention `node` a new cache, latent if there are no `values`, and fill it.

    Returns cached_attention's arguments after the query, and the options that `node` does not have.
    """
    _, kv_heads, head_dim = value(key).shape
    stored = FP8 if program.kv_cache_config.dtype == "fp8" else program.dtype
    dtype, index = str(stored).removeprefix("torch."), len(program.caches)
    spec = CacheSpec(kv_heads, head_dim, dtype, argument(node, "window"), latent=values is None)
    program.caches[f"cache_{index}"] = spec
    program.tables[f"table_{index}"] = [f"cache_{index}"]

    shape = spec.shape(2, program.tokens_per_block)
    cache = program.input(f"cache_{index}", torch.empty(shape, dtype=stored, device="meta"))
    table = program.input(f"table_{index}", _integers(2, -(-program.max_seq_len // program.tokens_per_block)))
    slots = program.input("slots", _integers(TOKENS))
    spans = [program.input(name, _integers(TOKENS, 4)) for name in ("decodes", "prefills")]
    if program.kv_cache_config.layout == "paged":
        # Pinned, so that no batch can ask for a kernel or a launch shape that warm-up has not seen.
        max_kv_len: int | Node = min(spec.window or program.max_seq_len, program.max_seq_len)
    else:
        max_kv_len = program.input("max_kv_len", program.max_seq_len)

    call(node, write_kv, key, values or key, cache, table, slots, program.input("positions"))
    return [cache, table, *spans, argument(node, "sinks")], {"max_kv_len": max_kv_len, "backend": "torch"}


def _integers(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int32, device="meta")


def _fit(before: Node, heads: Node, head_dim: int, dtype: torch.dtype) -> Node:
    if extra := head_dim - value(heads).shape[-1]:
        heads = call(before, aten.constant_pad_nd.default, heads, [0, extra])
    return heads if value(heads).dtype == dtype else call(before, aten.to.dtype, heads, dtype)


def _choose_backends(program: Program, backend: str) -> None:
    """With `auto`, an op whose kernels do not cover it takes its torch path by itself, and says why."""
    for node in program.calls(cached_attention, latent_attention):
        if backend == "cuda" and (obstacle := _obstacle(node) if program.gpu else "this is not a GPU"):
            raise ConfigError(f"transforms.insert_cached_attention.backend is cuda, but {obstacle}. Set it to auto.")
        if program.gpu and backend != "torch":
            node.update_kwarg("backend", "cuda")


def _obstacle(node: Node) -> str | None:
    query, cache = value(argument(node, "query")), value(argument(node, "cache"))
    if node.target is latent_attention:
        return latent_unsupported(query, cache, value(argument(node, "weight")))
    return unsupported(query.dtype, query.shape[2], cache.shape[2], stored=cache.dtype)
