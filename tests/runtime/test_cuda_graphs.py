"""An op that waits for the GPU splits the CUDA graphs around it."""

import pytest
import torch

from autodeploy.runtime.cuda_graphs import CudaGraphs, outside_graphs

pytestmark = pytest.mark.gpu


def test_replays_call_the_op_on_fresh_values_and_hold_no_memory():
    source = torch.zeros(1 << 20, device="cuda")
    result = torch.zeros_like(source)

    def shifted(x):
        return x + x[0].item(), x * 2

    def step(size):
        x = source[:size] + 1
        for _ in range(3):
            first, second = outside_graphs(shifted, x)
            x, _ = outside_graphs(shifted, first - second)
            x = x.sin() + first
        result[:size] = x

    graphs = CudaGraphs()
    before = torch.cuda.memory_allocated()
    for size in (1 << 20, 1000):
        graphs.capture(step, size)
    assert torch.cuda.memory_allocated() - before < 4000  # not even the smallest x; torch keeps two seeds
    for size in (1000, 1 << 20, 1000):
        source.normal_()
        graphs.run(step, size)
        replayed = result.clone()
        result[:size] = 0
        step(size)
        assert torch.equal(replayed, result)
