"""Which entries of which stored weights a constant matrix holds, after it has been split, merged or transposed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Node

from autodeploy.custom_ops.quantized.scheme import dequantize
from autodeploy.custom_ops.take import Take, take
from autodeploy.transforms.graph import argument, is_call, value
from autodeploy.transforms.quantized import stored_names

aten = torch.ops.aten

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Origin:
    """Some entries of one stored weight. Its last two axes are in the order of the constant's."""

    name: str | None  # It is None for rows that were computed in some other way.
    shape: tuple[int, ...]  # of the whole weight
    entries: tuple[Indices, ...]  # for each axis

    @property
    def rows(self) -> Indices:
        return self.entries[-2]

    @property
    def columns(self) -> Indices:
        return self.entries[-1]

    def with_entries(self, axis: int, entries: Indices) -> "Origin":
        changed = list(self.entries)
        changed[axis] = entries
        return replace(self, entries=tuple(changed))

    def transposed(self) -> "Origin":
        *others, rows, columns = self.entries
        return Origin(self.name, (*self.shape[:-2], self.shape[-1], self.shape[-2]), (*others, columns, rows))


def origins(weight: Node) -> list[Origin]:
    """One for each run of rows, in order."""
    if weight.op == "get_attr" or is_call(weight, dequantize):
        is_whole = weight.op == "get_attr" or weight.all_input_nodes[0].op == "get_attr"
        return [_whole(weight, min(stored_names(weight)) if is_whole else None)]
    rule = _RULES.get(weight.target)
    sources = weight.all_input_nodes
    found = rule(weight) if rule and all(value(source).ndim == value(weight).ndim for source in sources) else None
    return _joined(found) if found else [_whole(weight, None)]


def _whole(weight: Node, name: str | None) -> Origin:
    shape = tuple(value(weight).shape)
    return Origin(name, shape, tuple(np.arange(size) for size in shape))


def _joined(runs: list[Origin]) -> list[Origin]:
    """Neighbouring runs of one weight become one."""

    def kind(run: Origin) -> tuple[object, ...]:
        return run.name, run.shape, *(entries.tobytes() for entries in (*run.entries[:-2], run.columns))

    groups = [list(group) for _, group in groupby(runs, kind)]
    return [group[0].with_entries(-2, np.concatenate([run.rows for run in group])) for group in groups]


def _source(node: Node) -> list[Origin]:
    return origins(node.all_input_nodes[0])


def _pick(node: Node, wanted: Indices) -> list[Origin]:
    """The entries `wanted` of the axis `dim` of the node's source."""
    axis = argument(node, "dim") % value(node).ndim - value(node).ndim
    runs = _source(node)
    if axis != -2:
        return [run.with_entries(axis, run.entries[axis][wanted]) for run in runs]
    owners = np.repeat(np.arange(len(runs)), [len(run.rows) for run in runs])[wanted]
    rows = np.concatenate([run.rows for run in runs])[wanted]
    cuts = np.flatnonzero(np.diff(owners)) + 1
    return [
        runs[owners[start]].with_entries(-2, own) for start, own in zip([0, *cuts], np.split(rows, cuts), strict=True)
    ]


def _take(node: Node) -> list[Origin]:
    runs = Take(argument(node, "dim"), argument(node, "bounds")).runs
    return _pick(node, np.concatenate([np.arange(run.start, run.stop) for run in runs]))


def _slice(node: Node) -> list[Origin]:
    size = value(node.all_input_nodes[0]).shape[argument(node, "dim")]
    return _pick(node, np.arange(size)[argument(node, "start") : argument(node, "end") : argument(node, "step")])


def _cat(node: Node) -> list[Origin] | None:
    if argument(node, "dim") % value(node).ndim != value(node).ndim - 2:
        return None
    return [run for source in argument(node, "tensors") for run in origins(source)]


def _transpose(node: Node) -> list[Origin] | None:
    ndim = value(node).ndim
    axes: Any = node.args[1:] or (0, 1)
    runs = _source(node)
    is_of_the_matrix = {axis % ndim for axis in axes} == {ndim - 2, ndim - 1}
    return [runs[0].transposed()] if is_of_the_matrix and len(runs) == 1 else None


_RULES: dict[Any, Callable[[Node], list[Origin] | None]] = {
    take: _take,
    aten.slice.Tensor: _slice,
    aten.cat.default: _cat,
    aten.contiguous.default: _source,
    aten.to.dtype: _source,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.transpose_copy.int: _transpose,
}
