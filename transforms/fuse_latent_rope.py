from functools import cache
from typing import NamedTuple

import torch
from torch.fx import Node

from autodeploy.custom_ops.attention.latent_attention import latent_attention
from autodeploy.custom_ops.attention.rope_write_latent import rope_write_latent
from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.linear.norm import norm
from autodeploy.transforms.graph import argument, call, is_call, value
from autodeploy.transforms.patterns import (
    Call,
    Capture,
    Slice,
    add,
    alike,
    as_one_head,
    match,
    matches,
    maybe_cast,
    mul,
    packed_heads,
    part,
)
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.rotations import (
    COS,
    EVEN,
    ODD,
    SIN,
    Rotation,
    are_angles,
    find_rotation,
    joined,
    pack,
    unviewed,
)

aten = torch.ops.aten

# cat([even * cos - odd * sin, odd * cos + even * sin], -1), which turns neighbours and also sorts the even columns
# before the odd ones. Left out for both queries and keys, that sorting changes no score.
SORTED = maybe_cast(joined(Call(aten.sub.Tensor, mul(EVEN, COS), mul(ODD, SIN)), add(mul(ODD, COS), mul(EVEN, SIN))))
# cat([own, turned], -1)[0].transpose(0, 1)
QUERY = packed_heads(joined(Capture("own"), Capture("turned")))
# cat([latent, turned.reshape(-1, 1, width)], 2)
KEY = Call(aten.cat.default, [Capture("latent"), Call(aten.reshape.default, Capture("turned"), ...)], 2)


class Rope(NamedTuple):
    x: Node
    rotation: Rotation
    sorts: bool  # it is SORTED, whose angles have one entry for each pair


@transform(after=("cache_latent_attention", "fuse_norms"), before=("fuse_linears", "tabulate_positions"))
def fuse_latent_rope(program: Program) -> int:
    """A latent's RMSNorm, the rotation of queries and keys, and the cache write become one op."""
    per_column = cache(_per_column)  # once for all layers
    writes = {argument(write, "cache"): write for write in program.calls(write_kv)}
    count = 0
    for attention in program.calls(latent_attention):
        if not (write := writes.get(argument(attention, "cache"))):
            continue
        query = match(QUERY, argument(attention, "query"))
        key = match(KEY, argument(write, "key"))
        if not query or not key:
            continue
        query_rope = _rope(query["turned"])
        key_rope = _rope(key["turned"])
        if not query_rope or not key_rope or query_rope[1:] != key_rope[1:]:
            continue
        heads = part(query_rope.x).source
        own = value(query["own"]).shape[-1]
        parts = Slice(heads, 0, own), Slice(heads, own, value(heads).shape[-1])
        if (part(query["own"]), part(query_rope.x)) != parts:
            continue
        latent, weight, eps = _before_norm(key["latent"])
        rows = [as_one_head(write, unviewed(x)) for x in (latent, key_rope.x)]
        angles = *per_column(key_rope.rotation, key_rope.sorts), key_rope.rotation.interleaved
        fused = call(write, rope_write_latent, pack(write, heads), *rows, *angles, weight, eps, *write.args[2:])
        attention.update_arg(0, fused)
        program.graph.erase_node(write)
        count += 1
    return count


def _rope(result: Node) -> Rope | None:
    if rotated := find_rotation(result):
        return Rope(*rotated, sorts=False)
    for found in matches(SORTED, result):
        x = found["x"]
        cos = found["cos"]
        sin = found["sin"]
        if alike(x, result) and alike(cos, sin) and are_angles(cos, result, value(result).shape[-1] // 2):
            return Rope(x, Rotation(unviewed(cos), unviewed(sin), interleaved=True), sorts=True)
    return None


def _per_column(rotation: Rotation, by_pair: bool) -> list[Node]:
    """cos and sin as rope_write_latent takes them."""
    before = max(rotation.cos, rotation.sin).next
    both = [rotation.cos, rotation.sin]
    if by_pair:
        both = [call(before, aten.repeat_interleave.self_int, each, 2, -1) for each in both]
    return [as_one_head(before, each) for each in both]


def _before_norm(latent: Node) -> tuple[Node, Node | None, float]:
    """The latent before any RMSNorm, and that norm's weight and eps."""
    node = unviewed(latent)
    if is_call(node, norm) and not argument(node, "center") and value(node).shape[-1] == value(latent).shape[-1]:
        return argument(node, "x"), argument(node, "weight"), argument(node, "eps")
    return latent, None, 0.0
