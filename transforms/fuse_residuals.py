import operator
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.linear.norm import add_norm, norm
from autodeploy.transforms.fuse_norms import share_settings
from autodeploy.transforms.graph import argument, call, is_call, replace, reshape, value
from autodeploy.transforms.patterns import alike, hoist_constants, only_user
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten


@transform(after="gather_logits", before="fuse_linears")
def fuse_residuals(program: Program) -> int:
    """A residual add joins the norm of its sum, the RMSNorm of one of its terms, or both."""
    constant = hoist_constants(program.graph)
    count = 0
    for total in program.calls(aten.add.Tensor):
        if total in constant or argument(total, "alpha") != 1 or not alike(total, *total.args):
            continue
        total = _in_the_shape_of_its_norm(total)
        outer = next((user for user in total.users if is_call(user, norm)), None)
        terms: list[Any] = list(total.args)
        residual, x = sorted(terms, key=lambda term: _can_go_inside(term, outer))
        inner = x if x is not residual and _can_go_inside(x, outer) else None
        if inner and outer:
            # norm(residual + norm(x))
            arguments = inner.args[0], residual, inner.args[1], *outer.args[1:]
        elif inner:
            # residual + norm(x)
            arguments = inner.args[0], residual, inner.args[1], None, *inner.args[2:]
        elif outer:
            # norm(residual + x)
            arguments = x, residual, None, *outer.args[1:]
        else:
            continue
        fused = call(total, add_norm, *arguments)
        if outer:
            replace(outer, call(total, operator.getitem, fused, 0))
        replace(total, call(total, operator.getitem, fused, 1))
        count += 1
    return count


def _in_the_shape_of_its_norm(total: Node) -> Node:
    """norm((a + b).reshape(shape)) becomes norm(a.reshape(shape) + b.reshape(shape)). Gives the sum that is normed."""
    for view in total.users:
        if is_call(view, aten.reshape.default) and any(is_call(user, norm) for user in view.users):
            terms = [call(total, aten.reshape.default, term, view.args[1]) for term in total.args]
            reshaped = call(total, aten.add.Tensor, *terms)
            replace(view, reshaped)
            replace(total, reshape(total, reshaped, value(total).shape))
            return reshaped
    return total


def _can_go_inside(term: Node, outer: Node | None) -> bool:
    if not is_call(term, norm) or argument(term, "center") or not only_user(term):
        return False
    return outer is None or share_settings(term, outer)
