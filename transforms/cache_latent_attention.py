from typing import NamedTuple

import torch
from torch.fx import Node

from autodeploy.custom_ops.attention import attention
from autodeploy.transforms.graph import TOKENS, argument, call, constants, replace, reshape, value
from autodeploy.transforms.insert_cached_attention import attend_to_cache
from autodeploy.transforms.patterns import Call, Capture, Either, Part, match, packed_heads, part
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten


def _filled(target: object, source: object, start: object, end: object) -> Call:
    """target[..., start:end].copy_(source)"""
    return Call(aten.slice_scatter.default, target, Call(aten.copy.default, ..., source), 3, start, end)


# A head's key is a part of its own and then one that all heads share.
OWN, SHARED = Capture("own"), Call(aten.expand.default, Capture("shared"), ...)
JOINED = Call(aten.cat.default, [OWN, SHARED], Either(-1, 3))
COPIED = _filled(_filled(..., OWN, 0, Capture("seam")), SHARED, Capture("seam"), torch.iinfo(torch.int64).max)
KEY_AND_VALUE = [packed_heads(Either(JOINED, COPIED)), packed_heads(Capture("value"))]
UP_PROJECTION = Call(aten.linear.default, Capture("latent"), Capture("weight"))
HEADS = Call(aten.transpose.int, Call(aten.reshape.default, UP_PROJECTION, ...), 1, 2)


class Compressed(NamedTuple):
    """What an attention's keys and values are made from."""

    latent: Node
    shared_key: Node
    weight: Node  # for each head, the rows of its own key and then those of its value


@transform(after="normalize_sliding_window", before="insert_cached_attention")
def cache_latent_attention(program: Program) -> int:
    """Where keys and values are projections of one latent, cache that, and project the queries and results instead."""
    constant, count = constants(program.graph), 0
    for node in program.calls(attention):
        if (compressed := _compressed(node)) and compressed.weight in constant and argument(node, "causal"):
            replace(node, _absorb(program, node, *compressed))
            count += 1
    return count


def _compressed(node: Node) -> Compressed | None:
    found = match(KEY_AND_VALUE, [argument(node, "key"), argument(node, "value")])
    if not found or not (projection := match(HEADS, source := part(found["own"]).source)):
        return None
    _, heads, value_dim = value(node).shape
    key_dim, own_dim = value(argument(node, "key")).shape[-1], value(found["own"]).shape[-1]
    width, latent = own_dim + value_dim, value(projection["latent"])
    if (
        (part(found["own"]), part(found["value"])) == (Part(source, 0, own_dim), Part(source, own_dim, width))
        and found.get("seam", own_dim) == own_dim
        and value(source).shape == (1, heads, TOKENS, width)
        and value(found["shared"]).shape == (1, 1, TOKENS, key_dim - own_dim)
        and latent.numel() == TOKENS * latent.shape[-1]
        and latent.dtype == value(node).dtype
    ):
        return Compressed(projection["latent"], found["shared"], projection["weight"])
    return None


def _absorb(program: Program, node: Node, latent: Node, shared_key: Node, weight: Node) -> Node:
    """q . (K c) is (K^T q) . c, and a weighted sum of V c is V times the weighted sum of c."""
    (_, heads, value_dim), rank = value(node).shape, value(latent).shape[-1]
    own_dim, shared_dim = len(value(weight)) // heads - value_dim, value(shared_key).shape[-1]

    def halves(whole: Node, axis: int) -> list[Node]:
        return [call(node, aten.slice.Tensor, whole, axis, *bounds) for bounds in ((0, own_dim), (own_dim, None))]

    def by_head(rows: Node, matrices: Node) -> Node:
        product = call(node, aten.bmm.default, call(node, aten.transpose.int, rows, 0, 1), matrices)
        return call(node, aten.transpose.int, product, 0, 1)

    to_key, to_value = halves(reshape(node, weight, (heads, own_dim + value_dim, rank)), 1)
    own_query, shared_query = halves(argument(node, "query"), 2)
    query = call(node, aten.cat.default, [by_head(own_query, to_key), shared_query], 2)
    stored = [reshape(node, latent, (TOKENS, 1, rank)), reshape(node, shared_key, (TOKENS, 1, shared_dim))]
    key = call(node, aten.cat.default, stored, 2)
    mixed = attend_to_cache(program, node, query, key, key, value_dim=rank)
    return by_head(mixed, call(node, aten.transpose.int, to_value, 1, 2))
