"""Capture calls as CUDA graphs that share one pool of working memory.

An op that waits for the GPU cannot be captured. The graph is split around it: a replay launches the part before it,
calls the op, and launches the part after it.
"""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from autodeploy.custom_ops.launch import compiles
from autodeploy.errors import ConfigError

Argument = TypeVar("Argument", bound=Hashable)
Result = TypeVar("Result")


class _Recording:
    """One captured call: CUDA graphs, and between each two an op that runs outside them."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._steps: list[Callable[[], None]] = []
        self._open: torch.cuda.CUDAGraph | None = None
        self.result: Any = None

    def capture(self, call: Callable[[Argument], Any], argument: Argument) -> None:
        token = _capturing.set(self)
        self._begin_graph()
        try:
            self.result = call(argument)
        finally:
            _capturing.reset(token)
            self._end_graph()

    def replay(self) -> None:
        for step in self._steps:
            step()

    def split(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """End the graph, run `op`, and begin the next graph. Gives the tensors in which that one finds the results."""
        self._end_graph()
        # A capture computes nothing, and the op may depend on its arguments' values. So catch up since the last split.
        for step in self._steps[-2:]:
            step()
        examples = op(*args, **kwargs)
        self._begin_graph()
        results = tree_map_only(Tensor, torch.empty_like, examples)
        torch.zeros(1, device="cuda")  # torch warns of an empty graph, as there would be between two such ops
        # Tensors that owned their memory would keep it from the other graphs for good.
        args, kwargs, destinations = tree_map_only(Tensor, _borrowed, (args, kwargs, tree_leaves(results)))

        def run_op() -> None:
            for destination, result in zip(destinations, tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(destination, Tensor):
                    destination.copy_(result)

        self._steps.append(run_op)
        return results

    def _begin_graph(self) -> None:
        self._open = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph, which synchronises and empties the allocator's cache each time.
        self._open.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end_graph(self) -> None:
        graph = self._open
        self._open = None
        if graph:
            graph.capture_end()
            self._steps.append(graph.replay)


_capturing: ContextVar[_Recording | None] = ContextVar("capturing", default=None)


class CudaGraphs:
    """A replay may overwrite any graph's result, so a result must be used before the next replay is launched."""

    def __init__(self) -> None:
        self._recordings: dict[tuple[str, Hashable], _Recording] = {}
        self._pool: Any = None

    def __len__(self) -> int:
        return len(self._recordings)

    def capture(self, call: Callable[[Argument], Any], argument: Argument) -> None:
        """Capture the largest call first: the others then fit in the memory that it leaves in the pool."""
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        recording = _Recording(self._pool)
        stream = _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call(argument)  # kernels load and libraries allocate on first use, which a capture forbids
            try:
                recording.capture(call, argument)
            except RuntimeError as error:
                if "captur" not in str(error):
                    raise
                raise ConfigError(
                    "An op does something that no CUDA graph can hold, such as torch.cuda.synchronize(). If a plugin "
                    "added it, take that out or set program.capturable to False. Else set cuda_graph_config to null."
                ) from error
        torch.cuda.current_stream().wait_stream(stream)
        self._recordings[call.__name__, argument] = recording
        compiles.record("cuda_graph")

    def run(self, call: Callable[[Argument], Result], argument: Argument) -> Result:
        """`call(argument)`, from its graphs if it has any."""
        if recording := self._recordings.get((call.__name__, argument)):
            recording.replay()
            return recording.result
        return call(argument)


def outside_graphs(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call an op that waits for the GPU. Its results' shapes must not depend on its arguments' values."""
    if recording := _capturing.get():
        return recording.split(op, args, kwargs)
    return op(*args, **kwargs)


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, without a claim to it. The graphs' pool keeps it, and a replay uses it as the capture did."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for good, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
