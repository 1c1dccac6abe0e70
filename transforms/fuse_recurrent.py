import operator
from collections import defaultdict
from itertools import groupby
from typing import Any

import torch
from torch.fx import Node

from autodeploy.custom_ops.linear.norm import norm
from autodeploy.custom_ops.recurrent.causal_conv import cached_causal_conv
from autodeploy.custom_ops.recurrent.gated_delta import cached_gated_delta, supported
from autodeploy.custom_ops.recurrent.scan import cached_scan
from autodeploy.transforms.columns import Columns, columns
from autodeploy.transforms.graph import TOKENS, argument, call, is_call, replace, reshape, value
from autodeploy.transforms.patterns import (
    Call,
    Capture,
    Found,
    Via,
    add,
    alike,
    between,
    cast,
    hoist_constants,
    matches,
    maybe_cast,
    mul,
    only_user,
)
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten


def _some_of(pattern: Any) -> Via:
    """Values of what fits `pattern`, moved in any way."""
    return Via(lambda node: (moved := columns(node)) and moved.source, pattern)


def _all_of(pattern: Any) -> Via:
    """What fits `pattern`, in any shape."""
    return Via(lambda node: (moved := columns(node)) and moved.in_order and moved.source, pattern)


def _projected(name: str) -> Capture:
    return Capture(name, _some_of(Call(aten.linear.default, ..., ..., None)))


CONV = Capture("conv", Call(cached_causal_conv, _projected("x"), ..., None, *[...] * 10))
STEP = maybe_cast(Call(aten.sigmoid.default, _projected("b")))
DECAY = mul(Capture("rate"), Call(aten.softplus.default, add(maybe_cast(_projected("a")), Capture("decay_bias"))))
SCAN = Capture("scan", Call(cached_scan, *[_some_of(CONV)] * 3, _all_of(STEP), _all_of(DECAY), None, None, *[...] * 10))
NORMED = Capture("normed", Call(norm, _all_of(SCAN), Capture("norm_weight"), None, Capture("eps"), False))
LAYER = mul(NORMED, Call(aten.silu.default, maybe_cast(_projected("gate"))))
INPUTS = "x", "gate", "b", "a"


@transform(
    after=("insert_cached_state", "merge_linears", "fuse_norms"),
    before=("pack_cpu_weights", "quantize_fp8", "fuse_linears"),
)
def fuse_recurrent(program: Program) -> int:
    """A gated delta layer becomes one op between its projections, whose rows are put in the order that it reads."""
    if not program.calls(cached_scan):
        return 0
    constant = hoist_constants(program.graph)
    count = 0
    for product in program.calls(aten.mul.Tensor):
        user = only_user(product)
        result = user if user and is_call(user, aten.to.dtype) else product
        found = next((found for found in matches(LAYER, product) if _fits(result, found, constant)), None)
        if found and (groups := _groups(found["conv"], found["scan"])) and (old := between(found["conv"], result)):
            _fuse(result, found, groups)
            for node in sorted([*old, result], reverse=True):  # ops that write a state never fall dead
                program.graph.erase_node(node)
            count += 1
    return count


def _fits(result: Node, found: Found, constant: set[Node]) -> bool:
    conv = found["conv"]
    scan = found["scan"]
    dtype = value(result).dtype
    (_, heads, value_dim) = value(scan).shape
    key_dim = value(argument(scan, "key")).shape[2]
    sizes = {"rate": heads, "decay_bias": heads, "norm_weight": value_dim}
    linears = [each.source for each in _inputs(found)]
    weights = [argument(linear, "weight") for linear in linears]
    return (
        (conv.kwargs["dilation"], conv.kwargs["silu"]) == (1, True)
        and (scan.kwargs["delta_rule"] and scan.kwargs["normalize"])
        and (scan.kwargs["backend"] == "torch" or supported(dtype, key_dim, value_dim))
        and all(found[name] in constant and value(found[name]).shape == (size,) for name, size in sizes.items())
        and constant.issuperset(weights)
        # One row for each token, so that a column of the result is a row of the weight.
        and all(value(linear).numel() == TOKENS * value(linear).shape[-1] for linear in linears)
        and {value(node).dtype for node in (conv, argument(conv, "weight"), found["norm_weight"], *weights)} == {dtype}
        and value(found["a"]).shape[-1] == value(argument(scan, "decay"))[0].numel() == heads
        and alike(result, found["normed"])
        and value(found["gate"]).shape == value(result).shape
    )


def _inputs(found: Found) -> list[Columns]:
    return list(filter(None, (columns(found[name]) for name in INPUTS)))


def _groups(conv: Node, scan: Node) -> int | None:
    """How many keys the convolution gives, if the scan reads its channels as queries, keys and values in turn."""
    query, key, values = (argument(scan, name) for name in ("query", "key", "value"))
    (_, key_heads, key_dim) = value(key).shape
    channels = value(conv).shape[1]
    groups, rest = divmod(channels - value(values)[0].numel(), 2 * key_dim)
    if rest or groups < 1 or key_heads % groups:
        return None
    places = torch.arange(channels, device="cpu")
    repeated = places[: 2 * groups * key_dim].view(2, groups, -1).repeat_interleave(key_heads // groups, 1)
    expected = [Columns(conv, part.tolist()) for part in (*repeated.flatten(1), places[2 * groups * key_dim :])]
    return groups if list(map(columns, (query, key, values))) == expected else None


def _fuse(result: Node, found: Found, groups: int) -> None:
    conv = found["conv"]
    scan = found["scan"]
    _, taps, _, *batch = conv.args
    vectors = [cast(result, found[name], torch.float32) for name in ("decay_bias", "rate", "norm_weight")]
    options = {name: scan.kwargs[name] for name in ("scale", "tokens_per_block", "backend")}
    options |= {"groups": groups, "key_dim": value(argument(scan, "key")).shape[2], "eps": found["eps"]}
    options |= {"conv_offset": conv.kwargs["offset"], "scan_offset": scan.kwargs["offset"]}
    fused = call(result, cached_gated_delta, *_project(result, _inputs(found)), taps, *vectors, *batch, **options)
    replace(result, reshape(result, fused, value(result).shape))


def _project(before: Node, wanted: list[Columns]) -> list[Node]:
    """Each of these columns of linear layers as [tokens, its size], with no copy at run time."""
    by_linear = defaultdict(list)
    for index, (linear, _) in enumerate(wanted):
        by_linear[linear].append(index)
    results: dict[int, Node] = {}
    for linear, indices in by_linear.items():
        places = [place for index in indices for place in wanted[index].places]
        if not Columns(linear, places).in_order:
            weight = _rows(linear, argument(linear, "weight"), places)
            linear = call(linear, aten.linear.default, linear.args[0], weight)
        rows = reshape(before, linear, (TOKENS, len(places)))
        parts = call(before, aten.split_with_sizes.default, rows, [len(wanted[index].places) for index in indices], 1)
        results |= {index: call(before, operator.getitem, parts, n) for n, index in enumerate(indices)}
    return [results[index] for index in range(len(wanted))]


def _rows(before: Node, weight: Node, places: list[int]) -> Node:
    runs = [[place for _, place in run] for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0])]
    return call(before, aten.cat.default, [call(before, aten.slice.Tensor, weight, 0, r[0], r[-1] + 1) for r in runs])
