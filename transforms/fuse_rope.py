from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.custom_ops.attention.rope_write_kv import rope_write_kv
from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.linear.norm import norm
from autodeploy.transforms.fuse_norms import share_settings
from autodeploy.transforms.graph import TOKENS, argument, call, is_call, reshape, value
from autodeploy.transforms.patterns import (
    Call,
    Capture,
    Either,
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


def joined(*parts: Any) -> Call:
    return Call(aten.cat.default, list(parts), Either(-1, 3))


SWAPPED = joined(Call(aten.neg.default, Capture("second")), Capture("first"))
TURNED = maybe_cast(add(mul(Capture("x"), Capture("cos")), mul(SWAPPED, Capture("sin"))))
ROPE = packed_heads(Either(TURNED, joined(TURNED, Capture("rest"))))
TRANSPOSED = Call(aten.transpose.int, Capture("x"), 1, 2)


class Rope(NamedTuple):
    heads: Node
    cos: Node
    sin: Node


@transform(after="insert_cached_attention", before=("fuse_linears", "tabulate_positions"))
def fuse_rope(program: Program) -> int:
    """The rotation of queries and keys, any RMSNorm of their heads, and the cache write become one op."""
    count = 0

    @cache
    def per_token(angles: Node) -> Node:
        """Once for all layers."""
        return as_one_head(angles.next, angles)

    for write in program.calls(write_kv):
        attention = write.next
        if not is_call(attention, cached_attention):
            continue
        query, key = _rope(argument(attention, "query")), _rope(argument(write, "key"))
        values = match(packed_heads(Capture("heads")), argument(write, "value"))
        if not query or not key or not values or (query.cos, query.sin) != (key.cos, key.sin):
            continue
        weights = _norm_arguments(_head_norm(query.heads), _head_norm(key.heads))
        normed = weights[0] is not None
        inputs = (
            pack(write, query.heads, normed),
            pack(write, key.heads, normed),
            pack(write, values["heads"]),
        )
        angles = per_token(query.cos), per_token(query.sin)
        attention.update_arg(0, call(write, rope_write_kv, *inputs, *angles, *weights, *write.args[2:]))
        program.graph.erase_node(write)
        count += 1
    return count


def _rope(result: Node) -> Rope | None:
    for found in matches(ROPE, result):
        x, cos, sin = found["x"], found["cos"], found["sin"]
        if not alike(cos, sin) or not isinstance(x, Node):
            continue
        rotary, head_dim, dtype = value(x).shape[-1], value(result).shape[-1], value(result).dtype
        heads = x if rotary == head_dim else part(x).source
        halves = part(found["first"]), part(found["second"])
        rest = part(x), part(found.get("rest", x))
        if (
            rotary % 2 == 0
            and halves == (Part(x, 0, rotary // 2), Part(x, rotary // 2, rotary))
            and (rotary == head_dim or rest == (Part(heads, 0, rotary), Part(heads, rotary, head_dim)))
            and value(heads).shape == (1, value(result).shape[1], TOKENS, head_dim)
            and value(cos).shape == (1, 1, TOKENS, rotary)
            and value(heads).dtype == dtype
            and value(cos).dtype in (dtype, torch.float32)
        ):
            return Rope(heads, unviewed(cos), unviewed(sin))
    return None


def unviewed(node: Node) -> Node:
    """The same values in the same order."""
    return unviewed(node.all_input_nodes[0]) if is_call(node, aten.unsqueeze.default, aten.reshape.default) else node


def _head_norm(heads: Node) -> Node | None:
    """The RMSNorm that `heads` come from, whether it is before their transposition or after."""
    node = found["x"] if (found := match(TRANSPOSED, heads)) else heads
    return node if is_call(node, norm) and not argument(node, "center") else None


def _norm_arguments(query: Node | None, key: Node | None) -> tuple[Node | None, Node | None, float]:
    if query and key and share_settings(query, key):
        return argument(query, "weight"), argument(key, "weight"), argument(key, "eps")
    return None, None, 0.0


def pack(before: Node, heads: Node, skip_norm: bool = False) -> Node:
    """`heads` as [tokens, heads, head_dim], in as few views as possible."""
    if skip_norm and is_call(heads, norm):
        return pack(before, argument(heads, "x"))
    if found := match(TRANSPOSED, heads):
        source = argument(found["x"], "x") if skip_norm else found["x"]
        return reshape(before, unviewed(source), value(source).shape[1:])
    return call(before, aten.transpose.int, call(before, aten.select.int, heads, 0, 0), 0, 1)
