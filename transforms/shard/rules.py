"""How an op computes a part of its result from parts of its inputs.

Each rule is an identity, so splitting can never change a result. An op that has no rule for a part is computed whole.
The rules for ops that only move values are in moves.py.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from autodeploy.custom_ops.attention.attention import attention
from autodeploy.custom_ops.compressed.compressed_attention import compressed_attention
from autodeploy.custom_ops.quantized.scheme import dequantize
from autodeploy.custom_ops.recurrent.causal_conv import causal_conv
from autodeploy.custom_ops.recurrent.scan import scan
from autodeploy.transforms.graph import argument, token_axis, value
from autodeploy.transforms.shard.moves import MOVES
from autodeploy.transforms.shard.parts import Local, Part, Rules, broadcast_need, changed, on_first_input

aten = torch.ops.aten


class Linear(NamedTuple):
    """The names of a linear layer's arguments, and the axis of its weight that counts outputs."""

    x: str
    weight: str
    bias: str | None
    outputs: int


LINEARS: dict[Any, Linear] = {
    aten.linear.default: Linear("input", "weight", "bias", 0),
    aten.addmm.default: Linear("mat1", "mat2", "self", 1),
    aten.matmul.default: Linear("self", "other", None, 1),
}

_RULES = Rules(MOVES)
_ELEMENTWISE = aten.to.dtype, aten.copy.default, aten.masked_fill.Scalar, aten.zeros_like.default


def local_call(node: Node, part: Part) -> Local | None:
    """The call that gives `part` of the node's result, if there is one."""
    rule = _pointwise if is_pointwise(node) else _RULES.get(node.target)
    if part.axis == token_axis(node) and rule not in (_pointwise, MOVES[aten.reshape.default], _reduction, _norm):
        return None  # heads that are folded into the tokens, as for a norm of each
    return rule(node, part) if rule else None


def is_pointwise(node: Node) -> bool:
    return node.target in _ELEMENTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _pointwise(node: Node, part: Part) -> Local:
    kwargs = {name: broadcast_need(given, node, part) for name, given in node.kwargs.items()}
    return Local(node.target, tuple(broadcast_need(given, node, part) for given in node.args), kwargs)


@_RULES.of(*LINEARS)
def _columns(node: Node, part: Part) -> Local | None:
    names = LINEARS[node.target]
    if value(argument(node, names.weight)).ndim != 2:
        return None
    if part.axis != value(node).ndim - 1:  # Such as heads, which all meet the same matrix.
        return on_first_input(node, part) if node.target is aten.matmul.default else None
    bias = {names.bias: broadcast_need(argument(node, names.bias), node, part)} if names.bias else {}
    return changed(node, **{names.weight: part.on(names.outputs)}, **bias)


def _groups(heads: Part, source: Node) -> Part | None:
    """The heads of `source` that `heads` read, where neighbours share one. Each must serve equally many."""
    counts = heads.mask.reshape(len(heads.mask), value(source).shape[1], -1).sum(2)
    return Part(1, counts > 0) if np.isin(counts, (0, counts.max())).all() else None


@_RULES.of(attention)
def _attention(node: Node, heads: Part) -> Local | None:
    shared = heads.axis == 1 and _groups(heads, argument(node, "key"))
    if not shared:
        return None
    selected = argument(node, "selected")
    lists = {"selected": shared} if selected and value(selected).shape[1] > 1 else {}
    return changed(node, query=heads, key=shared, value=shared, sinks=heads.on(0), bias=heads, **lists)


@_RULES.of(compressed_attention)
def _compressed_attention(node: Node, heads: Part) -> Local | None:
    return changed(node, query=heads, sinks=heads.on(0)) if heads.axis == 1 else None


@_RULES.of(aten.bmm.default)
def _batch_of_products(node: Node, part: Part) -> Local | None:
    return changed(node, self=part, mat2=part) if part.axis == 0 else None


@_RULES.of(scan)
def _scan(node: Node, heads: Part) -> Local | None:
    if heads.axis != 1:
        return None
    parts = {name: _groups(heads, argument(node, name)) for name in ("query", "key", "value", "step", "decay")}
    return changed(node, **parts, rate=heads.on(0), skip=heads.on(0)) if all(parts.values()) else None


@_RULES.of(causal_conv)
def _causal_conv(node: Node, part: Part) -> Local | None:
    return changed(node, x=part, weight=part.on(0), bias=part.on(0)) if part.axis == 1 else None


@_RULES.of(dequantize)
def _dequantize(node: Node, part: Part) -> Local | None:
    """A packed matrix has the same rows. Its columns are cut where a transform takes it, by `as_packed`."""
    return on_first_input(node, part) if part.axis < value(node).ndim - 1 else None


@_RULES.of(aten.mean.dim, aten.sum.dim_IntList, aten.linalg_vector_norm.default)
def _reduction(node: Node, part: Part) -> Local | None:
    """A reduced axis has one entry, so it is never the one that is split."""
    return on_first_input(node, part) if argument(node, "keepdim") else None


@_RULES.of(aten.layer_norm.default, aten.rms_norm.default)
def _norm(node: Node, part: Part) -> Local | None:
    return (
        on_first_input(node, part) if part.axis < value(node).ndim - len(argument(node, "normalized_shape")) else None
    )
