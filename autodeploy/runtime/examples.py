"""A node's arguments as meta tensors of a real step's size, on which an op's CUDA path runs without a GPU."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.runtime.batch import Shape
from autodeploy.transforms.graph import TOKENS, value


def alike_calls(nodes: Iterable[Node]) -> list[list[Node]]:
    """The nodes in groups that call one op on arguments of the same shapes, as the layers of a model do."""
    groups = defaultdict(list)
    for node in nodes:
        groups[repr((node.target, map_arg((node.args, node.kwargs), _kind)))].append(node)
    return list(groups.values())


def _kind(node: Node) -> Any:
    example = value(node)
    return (example.dtype, example.shape) if isinstance(example, Tensor) else example


def example_arguments(
    node: Node, shape: Shape, input_sizes: Mapping[str, tuple[int, ...]] | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`input_sizes` replaces the sizes of some graph inputs, by their names."""
    examples = {source: _example(source, shape, input_sizes or {}) for source in node.all_input_nodes}
    args, kwargs = map_arg((node.args, node.kwargs), examples.__getitem__)
    return args, dict(kwargs)


def _example(node: Node, shape: Shape, input_sizes: Mapping[str, tuple[int, ...]]) -> Any:
    example = value(node)
    if not isinstance(example, Tensor):
        return example
    if node.op == "placeholder" and node.name in input_sizes:
        return example.new_empty(input_sizes[node.name])
    count = {"decodes": shape.decodes, "prefills": shape.prefills}.get(node.name, shape.tokens)
    return example.new_empty([size // TOKENS * count if size % TOKENS == 0 else size for size in example.shape])
