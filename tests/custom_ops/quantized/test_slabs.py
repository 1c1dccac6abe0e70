import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autodeploy.custom_ops.quantized.scheme import Scheme, dequantize, take_columns
from autodeploy.custom_ops.quantized.slabs import SlabLayout, arrange
from autodeploy.custom_ops.take import Take
from tests.custom_ops.quantized.matrices import random_packed


@st.composite
def schemes(draw, groups):
    code = draw(st.sampled_from(["int4", "int8", "e2m1", "e4m3"]))
    columns = draw(st.integers(1, 300))
    zeros = code.startswith("int") and draw(st.booleans())
    scale_dtype = draw(st.sampled_from(["bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e8m0fnu"]))
    return Scheme(code, columns, min(columns, draw(groups)), zeros, draw(st.booleans()), scale_dtype=scale_dtype)


@settings(max_examples=60)
@given(schemes(st.sampled_from([8, 16, 48, 128, 256, 999])), st.integers(1, 20), st.booleans(), st.booleans())
def test_slabs_hold_exactly_the_packed_matrix(scheme, outputs, gated, experts):
    outputs *= 1 + gated
    packed = random_packed(scheme, *([3] if experts else []), outputs)
    slabs, row_scales = arrange(packed, str(scheme), gated)
    widened = SlabLayout(scheme, outputs, gated).widen(slabs, row_scales, torch.float32)
    torch.testing.assert_close(widened, dequantize(packed, str(scheme), torch.float32), rtol=3e-7, atol=0)
    assert slabs.shape == arrange(packed.to("meta"), str(scheme), gated)[0].shape


def test_scales_of_another_dtype_than_the_config_says_are_not_rounded():
    packed = random_packed(Scheme("int4", 256, 128, scale_dtype="float16"), 16)
    assert arrange(packed, str(Scheme("int4", 256, 128, scale_dtype="bfloat16")), False)[0].dtype == torch.float16


@settings(max_examples=60)
@given(schemes(st.integers(1, 150)), st.data())
def test_any_cut_of_the_columns_keeps_their_values(scheme, data):
    places = data.draw(st.lists(st.integers(0, scheme.columns), min_size=2, max_size=6, unique=True))
    part = Take(-1, sorted(places)[: len(places) // 2 * 2])
    packed = random_packed(scheme, 2, 3)
    taken = dequantize(take_columns(packed, str(scheme), part.bounds), str(scheme.with_columns(part)), torch.float32)
    assert torch.equal(taken, part(dequantize(packed, str(scheme), torch.float32)))
