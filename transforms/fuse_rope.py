from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.custom_ops.attention.rope_write_kv import rope_query, rope_write_kv
from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.linear.norm import norm
from autodeploy.transforms.fuse_norms import has_no_weight, share_settings
from autodeploy.transforms.graph import TOKENS, argument, call, is_call, value
from autodeploy.transforms.patterns import Capture, Either, Slice, as_one_head, match, matches, mul, packed_heads, part
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.rotations import Rotation, find_rotation, joined, pack, untransposed

# heads[0].transpose(0, 1)
PACKED = packed_heads(Capture("heads"))
# turned, or cat([turned, rest], -1) where only the start of a head turns
TURNED = Either(Capture("turned"), joined(Capture("turned"), Capture("rest")))
# turned * scale, with one scale for each token
SCALED = Either(TURNED, mul(TURNED, Capture("scale")))


class Rope(NamedTuple):
    heads: Node  # before they turn
    rotation: Rotation
    scale: Node | None  # of the result

    @property
    def norm(self) -> Node | None:
        return _head_norm(self.heads)


@transform(after="insert_cached_attention", before=("fuse_linears", "tabulate_positions"))
def fuse_rope(program: Program) -> int:
    """The rotation of queries and keys, any RMSNorm of the heads, and the cache write become one op.

    A layer that reads an earlier layer's cache has only its queries to turn.
    """
    fuser = _Fuser()
    writes = {argument(write, "cache"): write for write in program.calls(write_kv)}
    count = 0
    for attention in program.calls(cached_attention):
        write = writes.pop(argument(attention, "cache"), None)  # only the cache's first reader gets it
        if query := _rope(argument(attention, "query")):
            count += fuser.with_write(attention, query, write) if write else fuser.alone(attention, query)
    return count


class _Fuser:
    def __init__(self) -> None:
        # Once for all layers.
        self._per_token = cache(lambda angles: as_one_head(angles.next, angles))

    def with_write(self, attention: Node, query: Rope, write: Node) -> bool:
        key = _rope(argument(write, "key"))
        found = match(PACKED, argument(write, "value"))
        if not key or not found or key.rotation != query.rotation or key.scale:
            return False
        heads = [query.heads, key.heads, found["heads"]]
        weights: list[Node | None] = [None, None]
        eps = None
        if query.norm and key.norm and share_settings(query.norm, key.norm):
            heads[:2] = argument(query.norm, "x"), argument(key.norm, "x")
            weights = [argument(query.norm, "weight"), argument(key.norm, "weight")]
            eps = argument(key.norm, "eps")
        options = self._options(query)
        value_norm = _head_norm(found["heads"])
        if value_norm and has_no_weight(value_norm) and eps in (None, argument(value_norm, "eps")):
            heads[2] = argument(value_norm, "x")
            eps = argument(value_norm, "eps")
            options["value_norm"] = True
        inputs = [pack(write, each) for each in heads]
        fused = call(
            write, rope_write_kv, *inputs, *self._angles(query), *weights, eps or 0.0, *write.args[2:], **options
        )
        attention.update_arg(0, fused)
        write.graph.erase_node(write)
        return True

    def alone(self, attention: Node, query: Rope) -> bool:
        heads = query.heads
        weight = None
        eps = 0.0
        if query.norm:
            heads, weight, eps = (argument(query.norm, name) for name in ("x", "weight", "eps"))
        packed = pack(attention, heads)
        fused = call(attention, rope_query, packed, *self._angles(query), weight, eps, **self._options(query))
        attention.update_arg(0, fused)
        return True

    def _angles(self, rope: Rope) -> list[Node]:
        return [self._per_token(rope.rotation.cos), self._per_token(rope.rotation.sin)]

    def _options(self, query: Rope) -> dict[str, Any]:
        """Those that are not at their defaults."""
        options = {"interleaved": query.rotation.interleaved, "scale": query.scale and self._per_token(query.scale)}
        return {name: option for name, option in options.items() if option}


def _rope(packed: Node) -> Rope | None:
    if not (heads := match(PACKED, packed)):
        return None
    result = untransposed(heads["heads"])
    head_dim = value(result).shape[-1]
    for found in matches(SCALED, result):
        scale = found.get("scale")
        if scale is not None and not _is_per_token(scale, result):
            continue
        if not isinstance(found["turned"], Node) or not (rotated := find_rotation(found["turned"])):
            continue
        x, rotation = rotated
        if "rest" in found:
            whole, _, rotary = part(x)
            if (part(x), part(found["rest"])) != (Slice(whole, 0, rotary), Slice(whole, rotary, head_dim)):
                continue
            x = whole
        if (value(x).shape, value(x).dtype) == (value(result).shape, value(result).dtype):
            return Rope(x, rotation, scale)
    return None


def _is_per_token(scale: object, heads: Node) -> bool:
    if not isinstance(scale, Node) or not isinstance(example := value(scale), torch.Tensor):
        return False
    return example.numel() == TOKENS and example.shape[-1] == 1 and example.dtype == value(heads).dtype


def _head_norm(heads: Node) -> Node | None:
    """The RMSNorm that `heads` come from, whether it is before their transposition or after."""
    node = untransposed(heads)
    return node if is_call(node, norm) and not argument(node, "center") else None
