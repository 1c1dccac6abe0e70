"""Start compiling a graph's kernels, all at once and in the background, so that loading hides the wait."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from autodeploy.custom_ops.launch.library import cuda_paths
from autodeploy.runtime.batch import Shape
from autodeploy.transforms.graph import TOKENS, value


def precompile(graph: Graph, shapes: list[Shape]) -> None:
    """Call each kind of CUDA path on meta tensors of each shape."""
    kinds = {
        repr((node.target, map_arg((node.args, node.kwargs), value))): node
        for node in graph.nodes
        if node.target in cuda_paths and node.kwargs.get("backend") != "torch"
    }
    for shape in shapes:
        for node in kinds.values():
            examples = {source: _example(source, shape) for source in node.all_input_nodes}
            args, kwargs = map_arg((node.args, node.kwargs), examples.__getitem__)
            cuda_paths[node.target](*args, **kwargs)


def _example(node: Node, shape: Shape) -> Any:
    example = value(node)
    if not isinstance(example, torch.Tensor):
        return example
    count = {"decodes": shape.decodes, "prefills": shape.prefills}.get(node.name, shape.tokens)
    return example.new_empty([size // TOKENS * count if size % TOKENS == 0 else size for size in example.shape])
