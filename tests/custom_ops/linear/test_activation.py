import pytest
import torch
from transformers.activations import ACT2FN

from autodeploy.custom_ops.linear.activation import gated_activation
from tests.custom_ops.fusion_checks import (
    CAPABILITIES,
    HALVES,
    assert_rounded,
    compiling,
    in_float32,
    launching,
    random,
    strided,
)

NAMES = {"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh", "gelu": "gelu"}


@pytest.mark.parametrize("name", NAMES)
def test_reference_equals_transformers(name):
    gate, up = random(2, 1, 5, 24, dtype=torch.bfloat16)
    assert torch.equal(gated_activation(torch.cat([gate, up], -1), name), ACT2FN[NAMES[name]](gate) * up)


@CAPABILITIES
def test_compiles(capability):
    with compiling(capability) as take:
        assert len(take(gated_activation, strided(3, 64, dtype=torch.bfloat16, device="meta"), "gelu")) == 1


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("rows", "width"), [(1, 14336), (67, 6912)])
def test_kernel(dtype, name, rows, width):
    x = strided(rows, 2 * width, dtype=dtype, device="cuda", scale=3)
    x[0, 0, :2] = torch.tensor([-300, 300])
    with launching("gated_activation"):
        result = gated_activation(x, name)
    assert_rounded(result, in_float32(gated_activation, x, name))


@pytest.mark.gpu
def test_odd_width_takes_the_torch_path(caplog):
    x = random(3, 2 * 100, dtype=torch.float16, device="cuda")
    with launching():
        result = gated_activation(x, "silu")
    assert_rounded(result, in_float32(gated_activation, x, "silu"), 2)
    assert "not a multiple of 8" in caplog.text
