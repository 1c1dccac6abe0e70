import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.linear import fp8
from autodeploy.custom_ops.linear.fp8 import quantize, quantize_tokens, quantize_weight
from tests.custom_ops.fusion_checks import HALVES, launching, random, strided

SEEDS = st.integers(0, 2**16)


def values(codes, scales):
    return codes.float() * scales[..., None]


@given(SEEDS, st.integers(1, 300), st.sampled_from([1e-12, 1.0, 1e12]))
def test_a_value_moves_by_at_most_half_a_step(seed, width, size):
    torch.manual_seed(seed)
    x = random(5, width, scale=size)
    codes, scales = quantize(x)
    assert (codes.float().abs().amax(-1) == 448).all()
    assert ((values(codes, scales) - x).abs() <= (x.abs() / 16).maximum(scales[:, None] / 1024) * 1.0001).all()


@pytest.mark.parametrize("function", [quantize, quantize_weight])
def test_a_row_of_zeros_stays_zeros(function):
    assert not values(*function(torch.zeros(2, 16))).any()


def test_ordinary_weights_get_their_largest_value_over_448(monkeypatch):
    monkeypatch.setattr(fp8, "_CHUNK", 1000)
    torch.manual_seed(0)
    weight = random(3, 256, 50).transpose(1, 2)
    torch.testing.assert_close(values(*quantize_weight(weight)), values(*quantize(weight)))


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("width", [8, 1160, fp8.MAX_WIDTH])
def test_the_kernel_gives_the_codes_that_a_cpu_does(dtype, width):
    x = strided(33, width, dtype=dtype, device="cuda")
    x[0, 1] = 0
    with launching("quantize_tokens"):
        codes, scales = quantize_tokens(x, "identity", False)
    expected_codes, expected_scales = quantize_tokens(x.cpu(), "identity", False)
    assert torch.equal(scales.cpu(), expected_scales)
    assert torch.equal(codes.float().cpu(), expected_codes.float())


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 1168, 14336])
def test_discarding_keeps_the_codes_and_all_that_lies_between_the_rows(width):
    source = torch.randn(200, width + 24, dtype=torch.bfloat16, device="cuda")
    expected = fp8.PLAIN.launch(source[:, 8:-16])
    wide = source.clone()  # just written, so that only L2 holds it
    codes, scales, _ = fp8.PLAIN.launch(wide[:, 8:-16], discard=True)
    assert torch.equal(codes.float(), expected[0].float())
    assert torch.equal(scales, expected[1])
    assert torch.equal(wide[:, :8], source[:, :8])
    assert torch.equal(wide[:, -16:], source[:, -16:])


@pytest.mark.gpu
def test_weights_round_on_a_gpu_as_on_a_cpu():
    weight = random(300, 1152, dtype=torch.bfloat16)
    torch.testing.assert_close(values(*quantize_weight(weight.cuda())).cpu(), values(*quantize_weight(weight)))
