import operator
from collections import defaultdict
from itertools import groupby
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.causal_conv import cached_causal_conv
from autodeploy.custom_ops.gated_delta import Options, cached_gated_delta, supported
from autodeploy.custom_ops.norm import norm
from autodeploy.custom_ops.scan import cached_scan
from autodeploy.transforms.columns import Columns, columns
from autodeploy.transforms.graph import TOKENS, argument, call, is_call, replace, reshape, value
from autodeploy.transforms.patterns import (
    Call,
    Capture,
    Found,
    add,
    alike,
    cast,
    hoist_constants,
    match,
    matches,
    maybe_cast,
    mul,
    only_user,
)
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten

NORMED = Capture("normed", Call(norm, Capture("heads"), Capture("norm_weight"), None, Capture("eps"), False))
GATED_NORM = mul(NORMED, Call(aten.silu.default, maybe_cast(Capture("gate"))))
STEP = maybe_cast(Call(aten.sigmoid.default, Capture("b")))
DECAY = mul(Capture("rate"), Call(aten.softplus.default, add(maybe_cast(Capture("a")), Capture("decay_bias"))))


@transform(after=("insert_cached_state", "merge_linears", "fuse_norms"), before=("pack_cpu_weights", "fuse_linears"))
def fuse_recurrent(program: Program) -> int:
    """A gated delta layer becomes one op between its projections, whose rows are put in the order that it reads."""
    if not program.calls(cached_scan):
        return 0
    constant, count = hoist_constants(program.graph), 0
    for product in program.calls(aten.mul.Tensor):
        found = match(GATED_NORM, product)
        if not found or value(product).shape != value(found["gate"]).shape:
            continue
        user = only_user(product)
        result = user if user and is_call(user, aten.to.dtype) else product
        if alike(result, found["normed"], found["heads"]) and _find_layer(found, constant):
            count += _fuse(result, found, constant)
    return count


def _whole(node: Node) -> Node | None:
    """The node that this one is, in another shape."""
    moved = columns(node)
    return moved.source if moved and moved.in_order else None


def _find_layer(found: Found, constant: set[Node]) -> bool:
    """Add all that comes before the gated norm to `found`, if it is there."""
    scan = _whole(found["heads"])
    if not scan or not is_call(scan, cached_scan) or not (scan.kwargs["delta_rule"] and scan.kwargs["normalize"]):
        return False
    query, key, values, step, decay, rate, skip = inputs = [argument(scan, name) for name in _SCAN_INPUTS]
    _, heads, value_dim = value(values).shape

    def per_head(node: Any) -> bool:
        return node in constant and value(node).shape == (heads,)

    steps = match(STEP, _whole(step))
    decays = next(
        (it for it in matches(DECAY, _whole(decay)) if per_head(it["rate"]) and per_head(it["decay_bias"])), None
    )
    if rate or skip or not steps or not decays or value(decays["a"]).shape[-1] != heads or value(decay).shape[2] != 1:
        return False
    moved = columns(values)
    conv = moved and moved.source
    if not conv or not is_call(conv, cached_causal_conv) or argument(conv, "bias"):
        return False
    _, key_heads, key_dim = value(key).shape
    groups, rest = divmod(value(conv).shape[1] - heads * value_dim, 2 * key_dim)
    if rest or groups < 1 or key_heads % groups or not alike(query, key):
        return False
    places = torch.arange(value(conv).shape[1], device="cpu")
    shared = places[: 2 * groups * key_dim].view(2, groups, -1).repeat_interleave(key_heads // groups, 1)
    expected = *shared.flatten(1), places[2 * groups * key_dim :]
    found |= steps | decays | {"scan": scan, "conv": conv, "x": conv.args[0], "groups": groups, "key_dim": key_dim}
    return (
        [columns(node) for node in inputs[:3]] == [Columns(conv, wanted.tolist()) for wanted in expected]
        and (conv.kwargs["dilation"], conv.kwargs["silu"]) == (1, True)
        and (value(found["norm_weight"]).shape, value(found["norm_weight"]).dtype) == ((value_dim,), value(conv).dtype)
        and (scan.kwargs["backend"] == "torch" or supported(value(conv).dtype, key_dim, value_dim))
    )


_SCAN_INPUTS = "query", "key", "value", "step", "decay", "rate", "skip"


def _fuse(result: Node, found: Found, constant: set[Node]) -> bool:
    conv, scan = found["conv"], found["scan"]
    inputs = [columns(found[name]) for name in ("x", "gate", "b", "a")]
    between = _between(conv, result)
    if not between or not all(it and _is_projection(it.source, conv, constant) for it in inputs):
        return False
    vectors = [cast(result, found[name], torch.float32) for name in ("decay_bias", "rate", "norm_weight")]
    options = Options(
        *(found["groups"], found["key_dim"], found["eps"], scan.kwargs["scale"]),
        *(conv.kwargs["offset"], scan.kwargs["offset"], scan.kwargs["tokens_per_block"], scan.kwargs["backend"]),
    )
    arguments = *_project(result, list(filter(None, inputs))), conv.args[1], *vectors, *conv.args[3:]
    replace(
        result, reshape(result, call(result, cached_gated_delta, *arguments, **options._asdict()), value(result).shape)
    )
    for node in sorted([*between, result], reverse=True):  # ops that write a state never fall dead
        node.graph.erase_node(node)
    return True


def _between(first: Node, last: Node) -> set[Node] | None:
    """`first` and all that depends on it up to `last`, or None if any of it is used elsewhere."""
    reached, waiting = set(), [first]
    while waiting:
        if (node := waiting.pop()) > last:
            return None
        if node is not last and node not in reached:
            reached.add(node)
            waiting += node.users
    return reached


def _is_projection(linear: Node, conv: Node, constant: set[Node]) -> bool:
    plain = is_call(linear, aten.linear.default) and argument(linear, "bias") is None
    return plain and argument(linear, "weight") in constant and value(linear).dtype == value(conv).dtype


def _project(before: Node, wanted: list[Columns]) -> list[Node]:
    """Each of these columns of linear layers as [tokens, its size], with no copy at run time."""
    by_linear = defaultdict(list)
    for index, (linear, _) in enumerate(wanted):
        by_linear[linear].append(index)
    results = {}
    for linear, indices in by_linear.items():
        places = [place for index in indices for place in wanted[index].places]
        if not Columns(linear, places).in_order:
            linear = call(
                linear, aten.linear.default, linear.args[0], _rows(linear, argument(linear, "weight"), places)
            )
        rows = reshape(before, linear, (TOKENS, len(places)))
        parts = call(before, aten.split_with_sizes.default, rows, [len(wanted[index].places) for index in indices], 1)
        results |= {index: call(before, operator.getitem, parts, n) for n, index in enumerate(indices)}
    return [results[index] for index in range(len(wanted))]


def _rows(before: Node, weight: Node, places: list[int]) -> Node:
    runs = [[place for _, place in run] for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0])]
    return call(before, aten.cat.default, [call(before, aten.slice.Tensor, weight, 0, r[0], r[-1] + 1) for r in runs])
