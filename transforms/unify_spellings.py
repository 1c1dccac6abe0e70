"""Models spell one thing in many ways. Each is brought to one form here, so that a fusion needs only one pattern."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.transforms.graph import argument, call, constants, is_call, replace, reshape, value
from autodeploy.transforms.patterns import Call, Capture, Either, Found, Slice, add, alike, matches, mul, part
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.rotations import COS, END, SIN, X, are_angles, joined

aten = torch.ops.aten

FIRST = Capture("first")
SECOND = Capture("second")
WEIGHT = Capture("weight")
ROOT = Either(Call(aten.sqrt.default, Capture("radicand")), Call(aten.pow.Tensor_Scalar, Capture("radicand"), 0.5))

# x * x, or x.square()
SQUARE = Either(mul(X, X), Call(aten.square.default, X))
# radicand ** -0.5, or 1 / radicand.sqrt()
INVERSE_ROOT = Either(Call(aten.pow.Tensor_Scalar, Capture("radicand"), -0.5), Call(aten.reciprocal.default, ROOT))
# x / radicand.sqrt()
OVER_ROOT = Call(aten.div.Tensor, X, ROOT)
# cat([first * cos - second * sin, second * cos + first * sin], -1)
ROPE_AS_HALVES = joined(
    Call(aten.sub.Tensor, mul(FIRST, COS), mul(SECOND, SIN)), add(mul(SECOND, COS), mul(FIRST, SIN))
)
# view_as_real(view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)
PAIRS = Capture("pairs", Call(aten.view_as_complex.default, Call(aten.reshape.default, X, ...)))
ROPE_AS_COMPLEX = Call(aten.reshape.default, Call(aten.view_as_real.default, mul(PAIRS, Capture("turns"))), ...)
# x[mask] = number
MASKED_WRITE = Call(aten.index_put.default, X, [Capture("mask")], Capture("number"))
# x @ weight.T
TRANSPOSES = (
    Call(aten.t.default, WEIGHT),
    Call(aten.numpy_T.default, WEIGHT),
    Call(aten.permute.default, WEIGHT, [1, 0]),
)
PRODUCT = Call(aten.matmul.default, X, Either(*TRANSPOSES))
# rms_norm(x, shape, weight), with no eps
DEFAULT_EPS = Call(aten.rms_norm.default, ..., ..., ..., None)
# cat(parts, dim)
JOIN = Call(aten.cat.default, Capture("parts"), Capture("dim"))

Rewrite = Callable[[Node, Found], Node | None]


@transform
def unify_spellings(program: Program) -> int:
    """Gives the number of expressions that it spelt anew."""
    count = _share_position_work(program)
    angles = _Angles()
    rules: list[tuple[tuple[Any, ...], Any, Rewrite]] = [
        ((aten.mul.Tensor, aten.square.default), SQUARE, _square),
        ((aten.pow.Tensor_Scalar, aten.reciprocal.default), INVERSE_ROOT, _inverse_root),
        ((aten.div.Tensor,), OVER_ROOT, _over_root),
        ((aten.cat.default,), ROPE_AS_HALVES, angles.rope_as_halves),
        ((aten.reshape.default,), ROPE_AS_COMPLEX, angles.rope_as_complex),
        ((aten.index_put.default,), MASKED_WRITE, _masked_write),
        ((aten.matmul.default,), PRODUCT, _linear),
        ((aten.rms_norm.default,), DEFAULT_EPS, _stated_eps),
        ((aten.cat.default,), JOIN, _without_empty_parts),
    ]
    for targets, pattern, rewrite in rules:
        constant = constants(program.graph)
        for node in program.calls(*targets):
            if node.users and node not in constant:
                rewritten = (rewrite(node, found) for found in matches(pattern, node))
                if new := next(filter(None, rewritten), None):
                    replace(node, new)
                    count += 1
    return count


def _share_position_work(program: Program) -> int:
    """What each layer computes anew from the positions alone, such as a scale for its queries, is computed once."""
    positions = program.input("positions")
    constant = constants(program.graph)
    derived = {positions}
    firsts: dict[str, Node] = {}
    count = 0
    for node in program.graph.nodes:
        varying = set(node.all_input_nodes) - constant
        if not varying or not varying <= derived or getattr(node.target, "namespace", None) != "aten":
            continue
        derived.add(node)
        spelling = repr((node.target, map_arg((node.args, node.kwargs), str)))
        if (first := firsts.setdefault(spelling, node)) is not node:
            replace(node, first)
            count += not node.target.is_view
    return count


def _square(node: Node, found: Found) -> Node | None:
    """x.pow(2), where a mean follows, as in a norm."""
    if not any(is_call(user, aten.mean.dim) for user in node.users):
        return None
    return call(node, aten.pow.Tensor_Scalar, found["x"], 2)


def _inverse_root(node: Node, found: Found) -> Node:
    """rsqrt(radicand)"""
    return call(node, aten.rsqrt.default, found["radicand"])


def _over_root(node: Node, found: Found) -> Node | None:
    """x * rsqrt(radicand)"""
    if not isinstance(found["x"], Node):
        return None
    return call(node, aten.mul.Tensor, found["x"], _inverse_root(node, found))


def _masked_write(node: Node, found: Found) -> Node | None:
    """where(mask, number, x). Indexing by a mask would wait for the GPU."""
    x = found["x"]
    mask = found["mask"]
    number = found["number"]
    if not mask or value(mask).dtype != torch.bool or value(number).ndim:
        return None
    trailing = [1] * (value(x).ndim - value(mask).ndim)
    return call(node, aten.where.self, reshape(node, mask, [*value(mask).shape, *trailing]), number, x)


def _linear(node: Node, found: Found) -> Node | None:
    """linear(x, weight)"""
    return call(node, aten.linear.default, found["x"], found["weight"]) if value(found["weight"]).ndim == 2 else None


def _stated_eps(node: Node, found: Found) -> Node:
    """torch takes the precision of the dtype that it computes in, which is at least float32."""
    eps = torch.finfo(torch.promote_types(value(node).dtype, torch.float32)).eps
    return call(
        node, aten.rms_norm.default, *(argument(node, name) for name in ("input", "normalized_shape", "weight")), eps
    )


def _without_empty_parts(node: Node, found: Found) -> Node | None:
    """Models that can turn just a part of a head still join the rest when there is none."""
    parts = [each for each in found["parts"] if value(each).numel()]
    if len(parts) in (0, len(found["parts"])) or any(value(each).dtype != value(node).dtype for each in parts):
        return None
    return parts[0] if len(parts) == 1 else call(node, aten.cat.default, parts, argument(node, "dim"))


class _Angles:
    """The spellings of rope, which become x * cos + swapped(x) * sin. All layers share the new angles."""

    def __init__(self) -> None:
        self._doubled = cache(lambda angles: call(angles.next, aten.cat.default, [angles, angles], -1))
        self._interleaved = cache(_interleaved_parts)

    def rope_as_halves(self, node: Node, found: Found) -> Node | None:
        first, second, cos, sin = (found[name] for name in ("first", "second", "cos", "sin"))
        if not alike(first, second) or not alike(cos, sin):
            return None
        x, _, half = part(first)
        halves = Slice(x, 0, half), Slice(x, half, 2 * half)
        if (part(first), part(second)) != halves or value(x).shape != value(node).shape or not are_angles(cos, x, half):
            return None
        swapped = call(node, aten.cat.default, [call(node, aten.neg.default, second), first], -1)
        return _rotated(node, x, swapped, self._doubled(cos), self._doubled(sin))

    def rope_as_complex(self, node: Node, found: Found) -> Node | None:
        x = found["x"]
        turns = found["turns"]
        if not alike(x, node) or value(x).ndim != 4 or not isinstance(turns, Node):
            return None
        *rows, width = value(x).shape
        if value(found["pairs"]).shape != (*rows, width // 2) or value(turns).dtype != value(found["pairs"]).dtype:
            return None
        if value(turns).shape[-1:] != (width // 2,):
            return None
        even, odd = (call(node, aten.slice.Tensor, x, 3, start, END, 2) for start in (0, 1))
        pairs = call(node, aten.stack.default, [call(node, aten.neg.default, odd), even], -1)
        return _rotated(node, x, reshape(node, pairs, value(x).shape), *self._interleaved(turns))


def _interleaved_parts(turns: Node) -> list[Node]:
    """The real and the imaginary part, with each number twice."""
    before = turns.next
    real = call(before, aten.view_as_real.default, turns)
    parts = [call(before, aten.select.int, real, -1, index) for index in (0, 1)]
    return [call(before, aten.repeat_interleave.self_int, each, 2, -1) for each in parts]


def _rotated(before: Node, x: Node, swapped: Node, cos: Node, sin: Node) -> Node:
    products = call(before, aten.mul.Tensor, x, cos), call(before, aten.mul.Tensor, swapped, sin)
    return call(before, aten.add.Tensor, *products)
