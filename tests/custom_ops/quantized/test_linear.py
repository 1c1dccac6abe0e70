import pytest
import torch

from autodeploy.custom_ops.linear.fused_linear import fused_linear
from autodeploy.custom_ops.quantized.kernels import SlabLayer
from autodeploy.custom_ops.quantized.linear import quantized_linear
from autodeploy.custom_ops.quantized.scheme import Scheme, dequantize
from autodeploy.custom_ops.quantized.slabs import SlabLayout, arrange
from tests.custom_ops.cards import as_on
from tests.custom_ops.fusion_checks import HALVES, assert_rounded, in_float32, norm_arguments, random, strided
from tests.custom_ops.quantized.matrices import random_packed

WIDTH = 1240  # No slab or group divides this.
SCHEMES = {
    "int4": Scheme("int4", WIDTH, 128, scale_dtype="bfloat16"),
    "awq": Scheme("int4", WIDTH, 32, zeros=True, scale_dtype="float16"),
    "int8 by channel": Scheme("int8", WIDTH, WIDTH),
    "asymmetric int8": Scheme("int8", WIDTH, 8, zeros=True, scale_dtype="bfloat16"),
    "nvfp4": Scheme("e2m1", WIDTH, 16, row_scale=True, scale_dtype="float8_e4m3fn"),
    "mxfp4": Scheme("e2m1", WIDTH, 32, scale_dtype="float8_e8m0fnu"),
    "fp8 in blocks": Scheme("e4m3", WIDTH, 128),
    "fp8 by channel": Scheme("e4m3", WIDTH, WIDTH),
}


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("gated", [False, True])
def test_the_kernels_widen_each_weight_to_its_nearest_value(name, dtype, gated):
    scheme = SCHEMES[name]
    packed = random_packed(scheme, 3, 42, device="cuda")
    layer = SlabLayer(SlabLayout(scheme, 42, gated), *arrange(packed, str(scheme), gated))
    weight = torch.full((3, 42, WIDTH), torch.nan, dtype=dtype, device="cuda")
    layer.widen_into(weight)
    exact = dequantize(packed, str(scheme), torch.float32)
    # Only a value all but midway between two may go to the further one. float16 has no small values to go to.
    slack = 0.52 * torch.finfo(dtype).eps * exact.abs() + (dtype == torch.float16) * 2.0**-17
    assert ((weight.float() - exact).abs() <= slack).all()


def assert_layer_is_right(scheme, dtype, rows, outputs, activation, gated, form):
    options = {"dtype": dtype, "device": "cuda"}
    packed = random_packed(scheme, outputs, device="cuda")
    x = strided(rows, scheme.columns, **options)
    bias = random(outputs, **options)
    rest = activation, gated, *norm_arguments(form, rows, scheme.columns, **options)
    out, total = quantized_linear(x, *arrange(packed, str(scheme), gated), bias, str(scheme), outputs, *rest)
    expected = in_float32(fused_linear, x, dequantize(packed, str(scheme), torch.float32), bias, *rest)
    assert_rounded(out, expected[0], roundings=3)
    if form == "rms":
        assert_rounded(total, expected[1])


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("rows", [1, 40])
def test_every_scheme(name, rows):
    assert_layer_is_right(SCHEMES[name], torch.bfloat16, rows, 200, "identity", False, "none")


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 7, 13, 100, 300, 1500])
@pytest.mark.parametrize(
    ("dtype", "outputs", "activation", "gated", "form"),
    [(torch.bfloat16, 4400, "silu", True, "rms"), (torch.float16, 301, "gelu", False, "layer")],
)
def test_every_batch(rows, dtype, outputs, activation, gated, form):
    assert_layer_is_right(SCHEMES["awq"], dtype, rows, outputs, activation, gated, form)


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["A100", "L4"])
@pytest.mark.parametrize("rows", [1, 13, 100, 300])
def test_older_cards(card, rows):
    with as_on(card):
        assert_layer_is_right(SCHEMES["nvfp4"], torch.bfloat16, rows, 4400, "silu", True, "rms")
        assert_layer_is_right(SCHEMES["int4"], torch.bfloat16, rows, 200, "identity", False, "none")
        assert_layer_is_right(SCHEMES["asymmetric int8"], torch.float16, rows, 301, "identity", False, "none")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "outputs", "gated"),
    [(13, 4096, False), (64, 4096, False), (30, 4096, True), (64, 6144, False), (64, 9000, False)],
)
def test_clusters_that_split_the_columns(rows, outputs, gated):
    scheme = Scheme("int4", 2200, 128, scale_dtype="bfloat16")
    assert_layer_is_right(scheme, torch.bfloat16, rows, outputs, "silu", gated, "none")
