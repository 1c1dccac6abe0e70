"""The kernel in half precision. test_fp8_linear.py has it in FP8."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.fp8 import FP8
from autodeploy.custom_ops.fused_linear import fused_linear
from autodeploy.custom_ops.kernel import current_gpu
from autodeploy.custom_ops.tiled_linear import Tiling, tiling_for
from tests.custom_ops.fusion_checks import HALVES, assert_rounded, compiling, in_float32
from tests.custom_ops.test_fused_linear import arguments


def check(dtype, tiling, rows, width, outputs, activation, gated):
    if current_gpu().capability != 90:
        pytest.skip("needs Hopper")
    args = arguments(rows, width, outputs, "none", activation, gated, outputs % 64, dtype=dtype, device="cuda")
    x, weight, bias = args[:3]
    out = x.new_full((1, rows + 1, outputs), torch.nan)
    tiling.launch(out, x[0], weight, bias, activation)
    assert_rounded(out[:, :rows], in_float32(fused_linear, *args)[0])
    assert out[:, rows].isnan().all()


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize(
    ("tiling", "rows", "width", "outputs", "activation", "gated"),
    [
        (Tiling(16, 1, 4, 1), 5, 72, 24, "identity", False),  # some blocks of a cluster have no columns
        (Tiling(32, 1, 2, 1), 17, 8200, 1160, "gelu", False),
        (Tiling(32, 2, 2, 2), 50, 1160, 1004, "gelu_tanh", True),
        (Tiling(64, 1, 1, 1), 100, 4096, 4096, "identity", False),
        (Tiling(64, 2, 1, 2), 64, 2056, 14336, "silu", True),
        (Tiling(128, 1, 4, 2), 129, 6912, 1152, "identity", False),
        (Tiling(128, 2, 1, 2), 128, 1152, 50264, "identity", False),
        (Tiling(256, 1, 2, 1), 190, 8200, 4096, "identity", False),
        (Tiling(256, 2, 1, 1), 255, 1152, 6920, "silu", True),
    ],
    ids=str,
)
def test_tilings(dtype, tiling, rows, width, outputs, activation, gated):
    check(dtype, tiling, rows, width, outputs, activation, gated)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [Tiling(64, 1, 2), Tiling(128, 2, 1, 2), Tiling(256, 2)], ids=str)
def test_every_height(tiling):
    for rows in range(3, 257, 14):
        check(torch.bfloat16, tiling, rows, 1160, 200, "identity", False)


@given(st.sampled_from([16, 32, 64, 128, 256]), st.integers(1, 300))
def test_every_height_is_one_that_the_kernel_has(tokens, rows):
    height = Tiling(tokens, 1).height(rows)
    assert height in (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
    assert tokens // 2 < height <= tokens
    assert -(-rows // height) == -(-rows // tokens)


@given(st.integers(1, 300), st.integers(1, 5000), st.integers(1, 2000), st.sampled_from(["plain", "gated", "fp8"]))
def test_every_choice_is_one_that_the_kernel_has(rows, channels, width, kind):
    weight = torch.empty(8 * channels, 16 * width, dtype=FP8 if kind == "fp8" else torch.bfloat16, device="meta")
    with compiling(90):
        tiling = tiling_for(rows, weight, kind == "gated")
    if tiling:
        assert tiling.tokens in (16, 32, 64, 128, 256)
        assert tiling.tokens < max(2 * rows, 17)
        assert tiling.consumers == 2 or kind != "gated"
        assert tiling.tokens < 256 or tiling[1:] in ((2, 1, 1), (1, 2, 1))  # more would not fit in registers
    else:
        assert rows > (64 if kind == "plain" else 256)
