from copy import deepcopy

import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.custom_ops.attention.rope_write_kv import rope_write_kv
from autodeploy.custom_ops.cpu_paths import cpu_path
from autodeploy.custom_ops.linear.fused_linear import fused_linear
from autodeploy.custom_ops.linear.norm import add_norm
from tests.custom_ops.attention import test_rope_write_kv
from tests.custom_ops.attention.attention_cases import Batch, Layer
from tests.custom_ops.fusion_checks import NORM_FORMS, random
from tests.custom_ops.linear import test_fused_linear

dtypes = st.sampled_from([torch.float32, torch.float32, torch.bfloat16])


def assert_like_reference(op, *args):
    """In its result, and in what it does to its arguments."""
    theirs = deepcopy(args)
    torch.testing.assert_close(cpu_path(op)(*args), op(*theirs))
    torch.testing.assert_close(*(list(filter(torch.is_tensor, each)) for each in (args, theirs)))


@given(st.sampled_from([1, 2, 700]), st.booleans(), st.booleans(), st.booleans(), dtypes)
def test_add_norm(tokens, inner, outer, center, dtype):
    x, residual = random(2, 1, tokens, 48, dtype=dtype)
    weights = (random(48, dtype=dtype) if present else None for present in (inner, outer))
    assert_like_reference(add_norm, x, residual, *weights, None, 0.1, center)


@given(st.integers(1, 9), st.integers(1, 8), st.booleans(), dtypes)
def test_rope(tokens, pairs, normed, dtype):
    assert_like_reference(
        rope_write_kv, *test_rope_write_kv.arguments(tokens, 4, 2, 16, 2 * pairs, normed, dtype=dtype)
    )


@given(st.sampled_from([1, 2, 9, 70]), st.sampled_from(["none", "first", *NORM_FORMS]), st.booleans(), st.booleans())
def test_linear(rows, form, gated, biased):
    assert_like_reference(fused_linear, *test_fused_linear.arguments(rows, 32, 20, form, "silu", gated, biased))


@given(
    length=st.integers(1, 40),
    kv_heads=st.sampled_from([1, 2]),
    window=st.sampled_from([0, 1, 5, 16]),
    softcap=st.sampled_from([0.0, 0.0, 3.0]),
    tokens_per_block=st.sampled_from([1, 4, 128]),
    value_dim=st.sampled_from([0, 0, 12]),
    dtype=dtypes,
)
def test_attention_of_one_token(length, kv_heads, **options):
    batch = Batch(Layer(6, kv_heads, 16, **options), [(1, length)], room=(1, 1, length, length + 128))
    batch.check(batch.run(path=cpu_path(cached_attention)))
