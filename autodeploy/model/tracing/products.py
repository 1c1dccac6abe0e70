"""Read a product of two tensors as an einsum, and lay its operands out as attention's heads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from autodeploy.model.tracing.axes import family, permutation, permute
from autodeploy.transforms.graph import TOKENS, argument, call, is_call, reshape, value

aten = torch.ops.aten

Label = str | int  # An einsum's letter, or a negative number for an axis that broadcasts from the right.


class Operand(NamedTuple):
    node: Node
    labels: list[Label]

    def size(self, label: Label) -> int:
        return value(self.node).shape[self.labels.index(label)] if label in self.labels else 1


class Product(NamedTuple):
    left: Operand
    right: Operand
    labels: list[Label]  # Those of the result.


def matrices(node: Node, rows: str, columns: str) -> Operand:
    """`node` as a batch of matrices."""
    return Operand(node, [*range(2 - value(node).ndim, 0), rows, columns])


def read_product(node: Node) -> Product | None:
    if family(node) in ("matmul", "bmm", "mm"):
        left, right = node.args[:2]
        assert isinstance(left, Node) and isinstance(right, Node)
        if min(value(left).ndim, value(right).ndim) < 2:
            return None
        return Product(matrices(left, "i", "k"), matrices(right, "k", "j"), matrices(node, "i", "j").labels)
    if family(node) != "einsum":
        return None
    terms, arrow, result = argument(node, "equation").replace(" ", "").partition("->")
    nodes = argument(node, "tensors")
    if not arrow or len(nodes) != 2:
        return None
    operands = [Operand(each, _labels(term, each)) for term, each in zip(terms.split(","), nodes, strict=True)]
    return Product(operands[0], operands[1], _labels(result, node))


def _labels(term: str, node: Node) -> list[Label]:
    left, dots, right = term.partition("...")
    unnamed = range(len(left) + len(right) - value(node).ndim, 0) if dots else ()
    return [*left, *unnamed, *right]


def untransposed(operand: Operand) -> Operand:
    """The same values, taken from before any transpositions."""
    node, labels = operand
    while order := permutation(node):
        labels = [labels[order.index(axis)] for axis in range(len(order))]
        node = node.all_input_nodes[0]
    return Operand(node, labels)


def as_heads(before: Node, operand: Operand, batch: dict[Label, int], token: Label, shared: bool) -> Node | None:
    """The operand as transformers has it, [1, heads, tokens, head_dim], or None if it has other axes.

    `batch` has the size of each axis that counts heads. With `shared`, a head that neighbouring queries share is
    given once.
    """
    operand = untransposed(operand)
    features = [label for label in operand.labels if label not in batch and label != token]
    if len(features) != 1 or operand.size(token) != TOKENS or len(set(operand.labels)) != len(operand.labels):
        return None
    sizes = [operand.size(label) for label in batch]
    if any(size not in (1, full) for size, full in zip(sizes, batch.values(), strict=True)):
        return None
    if shared and (counting := [label for label in batch if operand.size(label) > 1]):
        operand = untransposed(_unrepeated(operand, counting[-1]))
    order = [operand.labels.index(label) for label in (*batch, token, *features) if label in operand.labels]
    heads = permute(before, operand.node, order)
    if not shared or not _shared_by_neighbours(sizes, list(batch.values())):
        heads = _spread(before, heads, [operand.size(label) for label in batch], list(batch.values()))
    count = value(heads).numel() // TOKENS // value(heads).shape[-1]
    return reshape(before, heads, (1, count, TOKENS, value(heads).shape[-1]))


def _shared_by_neighbours(sizes: Sequence[int], full: Sequence[int]) -> bool:
    """Whether the axes that broadcast are the last ones."""
    first = next((axis for axis, size in enumerate(sizes) if size != full[axis]), len(sizes))
    return math.prod(sizes[first:]) == 1


def _spread(before: Node, heads: Node, sizes: list[int], full: list[int]) -> Node:
    """`heads` with one for each query head."""
    for axis, size in enumerate(sizes):
        if size != full[axis]:
            heads = reshape(before, heads, (*full[:axis], *sizes[axis:], *value(heads).shape[-2:]))
            heads = call(before, aten.repeat_interleave.self_int, heads, full[axis] // size, axis)
    return heads


def _unrepeated(operand: Operand, label: Label) -> Operand:
    """Keys or values from before each head was repeated for its queries, so that the cache holds it once."""
    node = operand.node
    axis = operand.labels.index(label)
    # x.repeat_interleave(n, dim=1)
    if is_call(node, aten.repeat_interleave.self_int) and argument(node, "dim") in (axis, axis - value(node).ndim):
        return Operand(node.all_input_nodes[0], operand.labels)
    # x[:, :, None].expand(batch, heads, n, tokens, head_dim).reshape(batch, heads * n, tokens, head_dim)
    if not is_call(node, aten.reshape.default) or family(expanded := node.all_input_nodes[0]) not in (
        "expand",
        "repeat",
    ):
        return operand
    source = expanded.all_input_nodes[0]
    while family(source) in ("unsqueeze", "reshape") and value(source).ndim != value(node).ndim:
        source = source.all_input_nodes[0]
    shape = list(value(node).shape)
    if value(source).ndim != len(shape):
        return operand
    heads = value(source).shape[axis]
    wanted = (
        (source, [*shape[:axis], heads, *shape[axis + 1 :]]),
        (expanded.all_input_nodes[0], [*shape[:axis], heads, 1, *shape[axis + 1 :]]),
        (expanded, [*shape[:axis], heads, shape[axis] // heads, *shape[axis + 1 :]]),
    )
    return Operand(source, operand.labels) if all(list(value(each).shape) == size for each, size in wanted) else operand
