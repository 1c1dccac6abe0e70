import pytest
import torch
import torch.nn.functional as F

from autodeploy.custom_ops.linear.float32_linear import float32_linear
from tests.custom_ops.fusion_checks import CAPABILITIES, compiling, launching
from tests.transforms.small_graphs import SmallGraph


def test_it_takes_a_half_precision_models_float32_layer():
    graph = SmallGraph(lambda x, ids, w: F.linear(x.float(), w.float()), 64, torch.bfloat16)
    graph.transform("fuse_linears")
    assert len(graph.program.calls(float32_linear)) == 1
    torch.testing.assert_close(*graph.results(5))


@CAPABILITIES
def test_compiles(capability):
    x, weight = torch.empty(1, 3, 16384, device="meta"), torch.empty(24, 16384, device="meta")
    with compiling(capability) as take:
        assert len(take(float32_linear, x, weight)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("tokens", "inputs", "is_ours"), [(1, 72, True), (16, 28672, True), (17, 64, False), (2, 70, False)]
)
def test_kernel(dtype, tokens, inputs, is_ours):
    x = torch.randn(1, tokens, inputs + 8, device="cuda").to(dtype)[..., 8:]
    weight = torch.randn(24, inputs, device="cuda") / inputs**0.5
    with launching(*["float32_linear"] * is_ours):
        result = float32_linear(x, weight)
    torch.testing.assert_close(result, F.linear(x.double(), weight.double()).float())
