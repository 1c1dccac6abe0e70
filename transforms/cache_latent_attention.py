from typing import NamedTuple

import torch
from torch.fx import Node

from autodeploy.custom_ops.attention.attention import attention
from autodeploy.custom_ops.attention.cached_attention import MOST_LATENT
from autodeploy.custom_ops.attention.latent_attention import latent_attention
from autodeploy.transforms.graph import TOKENS, argument, call, constants, replace, reshape, value
from autodeploy.transforms.insert_cached_attention import cached_options, write_to_cache
from autodeploy.transforms.patterns import Call, Capture, Either, Slice, as_one_head, match, packed_heads, part
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten

_FEW_KEYS = 2048  # Caching so many keys and values costs less than a latent that the kernels do not take.


def _filled(target: object, source: object, start: object, end: object) -> Call:
    """target[..., start:end].copy_(source)"""
    return Call(aten.slice_scatter.default, target, Call(aten.copy.default, ..., source), 3, start, end)


# A head's key is a part of its own and then one that all heads share.
OWN = Capture("own")
SHARED = Call(aten.expand.default, Capture("shared"), ...)
JOINED = Call(aten.cat.default, [OWN, SHARED], Either(-1, 3))
COPIED = _filled(_filled(..., OWN, 0, Capture("seam")), SHARED, Capture("seam"), torch.iinfo(torch.int64).max)
# Without a rotary part, the first copy fills the whole key, and the second nothing.
UNSHARED = _filled(Call(aten.copy.default, ..., OWN), ..., Capture("seam"), torch.iinfo(torch.int64).max)
KEY_AND_VALUE = [packed_heads(Either(JOINED, COPIED, UNSHARED)), packed_heads(Capture("value"))]
UP_PROJECTION = Call(aten.linear.default, Capture("latent"), Capture("weight"))
HEADS = Call(aten.transpose.int, Call(aten.reshape.default, UP_PROJECTION, ...), 1, 2)


class Compressed(NamedTuple):
    """What an attention's keys and values are made from."""

    latent: Node
    shared_key: Node | None
    weight: Node  # for each head, the rows of its own key and then those of its value


@transform(after="normalize_sliding_window", before="insert_cached_attention")
def cache_latent_attention(program: Program) -> int:
    """Where keys and values are projections of one latent, cache that in their place."""
    constant = constants(program.graph)
    count = 0
    for node in program.calls(attention):
        compressed = _compressed(node) if argument(node, "causal") and not argument(node, "bias") else None
        if not compressed or compressed.weight not in constant or value(node).dtype != program.dtype:
            continue
        sees_few = (argument(node, "window") or program.max_seq_len) <= _FEW_KEYS
        if program.gpu and sees_few and value(compressed.latent).shape[-1] > MOST_LATENT:
            continue
        replace(node, _attend(program, node, *compressed))
        count += 1
    return count


def _compressed(node: Node) -> Compressed | None:
    found = match(KEY_AND_VALUE, [argument(node, "key"), argument(node, "value")])
    if not found or not (projection := match(HEADS, source := part(found["own"]).source)):
        return None
    _, heads, value_dim = value(node).shape
    key_dim = value(argument(node, "key")).shape[-1]
    own_dim = value(found["own"]).shape[-1]
    shared = found.get("shared")
    width = own_dim + value_dim
    latent = value(projection["latent"])
    if (
        (part(found["own"]), part(found["value"])) == (Slice(source, 0, own_dim), Slice(source, own_dim, width))
        and found.get("seam", own_dim) == own_dim
        and value(source).shape == (1, heads, TOKENS, width)
        and (value(shared).shape == (1, 1, TOKENS, key_dim - own_dim) if shared else key_dim == own_dim)
        and latent.numel() == TOKENS * latent.shape[-1]
        and latent.dtype == value(node).dtype
    ):
        return Compressed(projection["latent"], shared, projection["weight"])
    return None


def _attend(program: Program, node: Node, latent: Node, shared_key: Node | None, weight: Node) -> Node:
    heads = value(node).shape[1]
    (outputs, rank) = value(weight).shape
    stored = as_one_head(node, latent)
    if shared_key:
        stored = call(node, aten.cat.default, [stored, as_one_head(node, shared_key)], 2)
    cache = write_to_cache(program, node, stored, None)
    by_head = call(node, aten.contiguous.default, reshape(node, weight, (heads, outputs // heads, rank)))
    arguments = argument(node, "query"), *cache, argument(node, "sinks"), by_head
    return call(node, latent_attention, *arguments, **cached_options(program, node))
