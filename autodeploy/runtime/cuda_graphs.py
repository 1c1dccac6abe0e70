"""Capture calls as CUDA graphs that share one pool of working memory."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, TypeVar

import torch

from autodeploy.custom_ops.launch import compiles

Argument = TypeVar("Argument", bound=Hashable)
Result = TypeVar("Result")


class CudaGraphs:
    """A replay may overwrite any graph's result, so a result must be used before the next replay is launched."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[str, Hashable], tuple[torch.cuda.CUDAGraph, Any]] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, call: Callable[[Argument], Any], argument: Argument) -> None:
        """Capture the largest call first: the others then fit in the memory that it leaves in the pool."""
        pool = next((graph.pool() for graph, _ in self._graphs.values()), None)
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call(argument)  # kernels load and libraries allocate on first use, which a capture forbids
            # Not torch.cuda.graph, which synchronises and empties the allocator's cache each time.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                self._graphs[call.__name__, argument] = graph, call(argument)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        compiles.record("cuda_graph")

    def run(self, call: Callable[[Argument], Result], argument: Argument) -> Result:
        """`call(argument)`, from its graph if it has one."""
        if captured := self._graphs.get((call.__name__, argument)):
            captured[0].replay()
            return captured[1]
        return call(argument)


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for good, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
