"""The kernel in half precision. test_fp8_linear.py has it in FP8."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autodeploy.custom_ops.launch.kernel import Gpu, current_gpu
from autodeploy.custom_ops.linear import tiled_linear
from autodeploy.custom_ops.linear.fp8 import FP8
from autodeploy.custom_ops.linear.fused_linear import fused_linear
from autodeploy.custom_ops.linear.tiled_linear import Tiling, tiling_for
from tests.custom_ops.fusion_checks import HALVES, assert_overlap_changes_nothing, assert_rounded, in_float32
from tests.custom_ops.linear.test_fused_linear import arguments

H100 = Gpu(90, 132, 227 * 1024)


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
        (Tiling(16, 1, 4), 5, 72, 24, "identity", False),  # some blocks of a cluster have no columns
        (Tiling(32, 1, 2), 17, 8200, 1160, "gelu", False),
        (Tiling(32, 2, 2), 50, 1160, 1000, "gelu_tanh", True),
        (Tiling(64, 1), 100, 4096, 4096, "identity", False),
        (Tiling(64, 2), 64, 2056, 14336, "silu", True),
        (Tiling(128, 1, 4), 129, 6912, 1152, "identity", False),
        (Tiling(128, 2), 128, 1152, 50264, "identity", False),
        (Tiling(16, 2), 9, 64, 50264, "gelu", False),  # the ring holds several tiles at once
        (Tiling(256, 1, 2), 190, 8200, 4096, "identity", False),
        (Tiling(256, 2), 255, 1152, 6920, "silu", True),
        (Tiling(256, 2), 2900, 520, 3080, "silu", True),  # a band and a half
    ],
    ids=str,
)
def test_tilings(dtype, tiling, rows, width, outputs, activation, gated):
    check(dtype, tiling, rows, width, outputs, activation, gated)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [Tiling(64, 1, 4), Tiling(128, 2), Tiling(256, 1, 2), Tiling(256, 2)], ids=str)
def test_every_height(tiling):
    for rows in range(3, 257, 14):
        check(torch.bfloat16, tiling, rows, 1160, 200, "identity", False)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [40, 200, 700])
def test_overlapping_launches_in_a_graph_equal_separate_ones(rows):
    """Blocks with several tiles, then clusters, in turn."""
    x, up, *gated = arguments(rows, 2048, 12288, "rms", "silu", True, dtype=torch.bfloat16, device="cuda")
    _, *down = arguments(rows, 12288, 2048, dtype=torch.bfloat16, device="cuda")

    def chain(between):
        hidden = x
        for _ in range(10):
            inner, _ = fused_linear(hidden, up, *gated)
            between()
            hidden, _ = fused_linear(inner, *down)
            between()
        return hidden

    assert_overlap_changes_nothing(chain)


@given(st.sampled_from([16, 32, 64, 128, 256]), st.integers(1, 300))
def test_every_height_is_one_that_the_kernel_has(tokens, rows):
    height = Tiling(tokens, 1).height(rows)
    assert height in (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
    assert tokens // 2 < height <= tokens
    assert -(-rows // height) == -(-rows // tokens)


LAYERS = st.integers(1, 5000), st.integers(1, 2000), st.booleans(), st.sampled_from([torch.bfloat16, FP8])


@settings(max_examples=300)
@given(st.integers(1, 300) | st.integers(1, 9000), *LAYERS)
def test_every_choice_is_one_that_the_kernel_can_run(rows, channels, width, gated, dtype):
    x, weight = (torch.empty(count, 16 * width, dtype=dtype, device="meta") for count in (rows, 16 * channels))
    out = x.new_empty(rows, len(weight) // (1 + gated), dtype=torch.bfloat16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled_linear, "current_gpu", lambda: H100)
        patch.setattr(tiled_linear, "kernel", kernel := Mock())
        if not (tiling := tiling_for(rows, weight, gated)):
            assert rows > (256 if gated or dtype == FP8 else 128)
            return
        tiling.launch(out, x, weight, None, scales=(x, x) if dtype == FP8 else None)
    assert tiling.tokens in (16, 32, 64, 128, 256)
    assert tiling.tokens < max(2 * rows, 17)
    assert tiling.consumers == 2 or not gated
    assert tiling.tokens < 256 or tiling.consumers * tiling.split <= 2  # more would not fit in registers

    ((split, workers), _, _, _, linear, _), shared = kernel().launch.call_args.args, kernel().launch.call_args.kwargs
    height, channels = tiling.height(rows), 64 * tiling.consumers
    ring = linear.stages * (channels + height) * 128
    assert split * workers <= H100.multiprocessors
    assert 2 < linear.stages <= 16  # a warpgroup may hold two
    assert max(ring, linear.staging + 2 * height * (channels >> gated)) <= shared["shared"] <= H100.shared_memory - 2048
    if workers < linear.token_tiles * linear.output_tiles:
        assert split == 1
        assert linear.staging >= ring
    elif split > 1:
        assert linear.staging >= 4 * height * channels
