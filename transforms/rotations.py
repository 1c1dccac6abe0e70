"""Find rope in a graph, in the two forms that `unify_spellings` leaves of it."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autodeploy.transforms.graph import TOKENS, call, is_call, reshape, token_axis, value
from autodeploy.transforms.patterns import (
    Call,
    Capture,
    Either,
    Slice,
    add,
    alike,
    match,
    matches,
    maybe_cast,
    mul,
    part,
)

aten = torch.ops.aten
END = torch.iinfo(torch.int64).max
LAST = Either(-1, 3)


def joined(*parts: Any) -> Call:
    return Call(aten.cat.default, list(parts), LAST)


X = Capture("x")
COS = Capture("cos")
SIN = Capture("sin")
# x[..., ::2]
EVEN = Call(aten.slice.Tensor, X, LAST, 0, END, 2)
# x[..., 1::2]
ODD = Call(aten.slice.Tensor, X, LAST, 1, END, 2)
# cat([-second, first], -1), where the two are the halves of x
HALVES_SWAPPED = joined(Call(aten.neg.default, Capture("second")), Capture("first"))
# stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
NEIGHBOURS_SWAPPED = Call(
    aten.reshape.default, Call(aten.stack.default, [Call(aten.neg.default, ODD), EVEN], Either(-1, 4)), ...
)
# (x * cos + swapped * sin).to(dtype)
ROTATED = maybe_cast(add(mul(X, COS), mul(Either(HALVES_SWAPPED, NEIGHBOURS_SWAPPED), SIN)))
# x.transpose(1, 2)
TRANSPOSED = Call(aten.transpose.int, X, 1, 2)


class Rotation(NamedTuple):
    """How the values of a head turn. The angles have one entry for each token and value."""

    cos: Node
    sin: Node
    interleaved: bool  # a value is paired with its neighbour, not with the one half a head away


def find_rotation(result: Node) -> tuple[Node, Rotation] | None:
    """What `result` is a rotation of, and how. Its heads may come before its tokens or after them."""
    for found in matches(ROTATED, result):
        x = found["x"]
        if not alike(found["cos"], found["sin"]) or not isinstance(x, Node):
            continue
        width = value(x).shape[-1]
        halves = Slice(x, 0, width // 2), Slice(x, width // 2, width)
        interleaved = "first" not in found
        if width % 2 or not (interleaved or (part(found["first"]), part(found["second"])) == halves):
            continue
        if is_call(x, aten.to.dtype) and value(x).dtype == torch.float32:
            x = x.all_input_nodes[0]  # the kernels compute in float32 anyway
        if alike(x, result) and are_angles(found["cos"], result, width):
            return x, Rotation(unviewed(found["cos"]), unviewed(found["sin"]), interleaved)
    return None


def are_angles(angles: Node, heads: Node, width: int) -> bool:
    """Whether `angles` holds `width` values for each token, which all of its `heads` share."""
    shape = [TOKENS if axis == token_axis(heads) else 1 for axis in range(3)]
    fits = value(heads).ndim == 4 and TOKENS in value(heads).shape and value(angles).shape == (*shape, width)
    return fits and value(angles).dtype in (value(heads).dtype, torch.float32)


def unviewed(node: Node) -> Node:
    """The same values in the same order."""
    return unviewed(node.all_input_nodes[0]) if is_call(node, aten.unsqueeze.default, aten.reshape.default) else node


def untransposed(heads: Node) -> Node:
    """The same heads, from before any exchange of their axis with the tokens'."""
    found = match(TRANSPOSED, heads)
    return untransposed(found["x"]) if found else heads


def pack(before: Node, heads: Node) -> Node:
    """With its heads or its tokens first, `heads` as [tokens, heads, head_dim], in the fewest views."""
    heads = untransposed(heads)
    if token_axis(heads) == 1:
        return reshape(before, unviewed(heads), value(heads).shape[1:])
    return call(before, aten.transpose.int, call(before, aten.select.int, heads, 0, 0), 0, 1)
