from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autodeploy.custom_ops.attention.latent_attention import latent_attention
from autodeploy.custom_ops.attention.rope_write_latent import rope_write_latent
from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.linear.norm import norm
from autodeploy.transforms.fuse_rope import SWAPPED, joined, pack, unviewed
from autodeploy.transforms.graph import TOKENS, argument, call, is_call, value
from autodeploy.transforms.patterns import (
    Call,
    Capture,
    Part,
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

aten = torch.ops.aten
END = torch.iinfo(torch.int64).max


def _reshaped(pattern: Any) -> Call:
    return Call(aten.reshape.default, pattern, ...)


# Three spellings of the rotation.
X, COS, SIN = Capture("x"), Capture("cos"), Capture("sin")
HALVES = maybe_cast(add(mul(X, COS), mul(SWAPPED, SIN)))
EVEN, ODD = (Call(aten.slice.Tensor, X, 3, start, END, 2) for start in (0, 1))
NEIGHBOURS = maybe_cast(
    joined(Call(aten.sub.Tensor, mul(EVEN, COS), mul(ODD, SIN)), add(mul(ODD, COS), mul(EVEN, SIN)))
)
PAIRS = Capture("pairs", Call(aten.view_as_complex.default, _reshaped(maybe_cast(X))))
COMPLEX = maybe_cast(_reshaped(Call(aten.view_as_real.default, mul(PAIRS, COS))))
SPELLINGS = {"halves": HALVES, "neighbours": NEIGHBOURS, "complex": COMPLEX}

QUERY = packed_heads(joined(Capture("own"), Capture("turned")))
KEY = Call(aten.cat.default, [Capture("latent"), _reshaped(Capture("turned"))], 2)


class Rotation(NamedTuple):
    spelling: str
    cos: Node  # complex, if there is no `sin`
    sin: Node | None

    @property
    def interleaved(self) -> bool:
        """NEIGHBOURS also sorts even columns before odd ones. Left out for queries and keys, that changes no score."""
        return self.spelling != "halves"


@transform(after=("cache_latent_attention", "fuse_norms"), before=("fuse_linears", "tabulate_positions"))
def fuse_latent_rope(program: Program) -> int:
    """A latent's RMSNorm, the rotation of queries and keys, and the cache write become one op."""
    count, per_column = 0, cache(_per_column)  # once for all layers
    for write in program.calls(write_kv):
        attention = write.next
        if not is_call(attention, latent_attention):
            continue
        query, key = match(QUERY, argument(attention, "query")), match(KEY, argument(write, "key"))
        if not query or not key:
            continue
        (turning, rotation), (shared_key, key_rotation) = _rope(query["turned"]), _rope(key["turned"])
        heads, own, width = part(turning).source, value(query["own"]).shape[-1], value(turning).shape[-1]
        if (
            not rotation
            or rotation != key_rotation
            or (part(query["own"]), part(turning)) != (Part(heads, 0, own), Part(heads, own, own + width))
            or value(heads).shape[-1] != own + width
        ):
            continue
        latent, weight, eps = _before_norm(key["latent"])
        rows = [as_one_head(write, unviewed(x)) for x in (latent, shared_key)]
        angles = *per_column(rotation), rotation.interleaved
        fused = call(write, rope_write_latent, pack(write, heads), *rows, *angles, weight, eps, *write.args[2:])
        attention.update_arg(0, fused)
        program.graph.erase_node(write)
        count += 1
    return count


def _rope(result: Node) -> tuple[Node, Rotation | None]:
    """What `result` is a rotation of, and how. If it is none, itself."""
    *rows, width = value(result).shape
    for spelling, pattern in SPELLINGS.items():
        for found in matches(pattern, result):
            x, cos, sin = found["x"], found["cos"], found.get("sin")
            if not alike(x, result) or not alike(cos, sin or cos) or width % 2:
                continue
            halves = Part(x, 0, width // 2), Part(x, width // 2, width)
            if (
                ("first" not in found or (part(found["first"]), part(found["second"])) == halves)
                and ("pairs" not in found or value(found["pairs"]).shape == (*rows, width // 2))
                and value(cos).shape == (1, 1, TOKENS, width if pattern is HALVES else width // 2)
                and value(cos).dtype in ((value(x).dtype, torch.float32) if sin else (torch.complex64,))
            ):
                return x, Rotation(spelling, unviewed(cos), sin and unviewed(sin))
    return result, None


def _per_column(rotation: Rotation) -> list[Node]:
    """cos and sin as rope_write_latent takes them."""
    before = max(rotation.cos, rotation.sin or rotation.cos).next
    if rotation.sin:
        both = [rotation.cos, rotation.sin]
    else:
        real = call(before, aten.view_as_real.default, rotation.cos)
        both = [call(before, aten.select.int, real, -1, index) for index in (0, 1)]
    if rotation.interleaved:
        both = [call(before, aten.repeat_interleave.self_int, each, 2, -1) for each in both]
    return [as_one_head(before, each) for each in both]


def _before_norm(latent: Node) -> tuple[Node, Node | None, float]:
    """The latent before any RMSNorm, and that norm's weight and eps."""
    node = unviewed(latent)
    if is_call(node, norm) and not argument(node, "center") and value(node).shape[-1] == value(latent).shape[-1]:
        return argument(node, "x"), argument(node, "weight"), argument(node, "eps")
    return latent, None, 0.0
