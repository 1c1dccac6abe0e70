"""Start compiling a graph's kernels, all at once and in the background, so that loading hides the wait."""

from torch.fx import Graph

from autodeploy.custom_ops.launch.library import cuda_paths
from autodeploy.runtime.batch import Shape
from autodeploy.runtime.examples import alike_calls, example_arguments
from autodeploy.runtime.waiting import WAITS


def precompile(graph: Graph, shapes: list[Shape]) -> None:
    """Call each kind of CUDA path on meta tensors of each shape. One that waits for the GPU needs real values."""
    kinds = alike_calls(node for node in graph.nodes if node.target in cuda_paths and not node.meta.get(WAITS))
    for shape in shapes:
        for node, *_ in kinds:
            args, kwargs = example_arguments(node, shape)
            cuda_paths[node.target](*args, **kwargs)  # type: ignore[index]
