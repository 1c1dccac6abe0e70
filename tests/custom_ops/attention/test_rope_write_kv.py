import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from autodeploy.custom_ops.attention.kv_cache import as_stored
from autodeploy.custom_ops.attention.rope_write_kv import rope_query, rope_write_kv
from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.launch.library import references
from autodeploy.custom_ops.linear.fp8 import FP8
from tests.custom_ops.fusion_checks import CAPABILITIES, HALVES, assert_rounded, compiling, launching, random

CACHE = 8  # its place among the arguments


def arguments(tokens, heads, kv_heads, head_dim, rotary, normed=False, wide=False, dtype=torch.float32, device="cpu"):
    merged = random(tokens, heads + 2 * kv_heads, head_dim, dtype=dtype, device=device)
    options = {"dtype": torch.float32 if wide else dtype, "device": device}
    angles = random(2, tokens, 1, rotary, **options)
    weights = random(2, head_dim, **options) if normed else (None, None)
    cache = random(2, 48, 16, kv_heads, head_dim, dtype=dtype, device=device)
    places = torch.randperm(48 * 16)[:tokens]
    table = torch.randperm(48).view(3, 16)
    metadata = (x.to(device, torch.int32) for x in (table, places // 256, places % 256))
    return [*merged.split([heads, kv_heads, kv_heads], 1), *angles, *weights, 1e-2, cache, *metadata]


def with_values_of(value_dim, args):
    """The arguments for values of another size, which the cache holds after their keys."""
    key, cache = args[1], args[CACHE]
    options = {"dtype": key.dtype, "device": key.device}
    args[2] = random(*key.shape[:2], value_dim, **options)
    args[CACHE] = random(1, *cache.shape[1:4], key.shape[2] + value_dim, **options)
    return args


def in_float32(args):
    return [a.float() if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in args]


@given(st.integers(1, 9), st.integers(1, 8), st.sampled_from([torch.float32, torch.bfloat16]))
def test_reference_equals_transformers(tokens, pairs, dtype):
    args = arguments(tokens, 4, 2, 16, 2 * pairs, dtype=dtype)
    query, key, value, cos, sin = args[:5]
    cache = args[CACHE].clone()
    query, key = apply_rotary_pos_emb(query, key, cos[:, 0], sin[:, 0])
    write_kv(key, value, cache, *args[CACHE + 1 :])
    assert torch.equal(rope_write_kv(*args), query)
    assert torch.equal(args[CACHE], cache)


def test_reference_stores_each_normed_value_after_its_key():
    args = with_values_of(8, arguments(5, 4, 2, 16, 8, normed=True))
    query, _, value, cos, sin, query_weight, _, eps, cache, table, slots, positions = args
    assert torch.equal(rope_write_kv(*args, value_norm=True), rope_query(query, cos, sin, query_weight, eps))
    stored = cache[0, table[slots, positions // 16], positions % 16]
    torch.testing.assert_close(stored[..., 16:], torch.nn.functional.rms_norm(value, [8], eps=eps))


@CAPABILITIES
@pytest.mark.parametrize("shape", [(512, 128, True, False), (80, 20, False, True)])
def test_compiles(capability, shape):
    with compiling(capability) as take:
        assert len(take(rope_write_kv, *arguments(3, 4, 2, *shape, dtype=torch.bfloat16, device="meta"))) == 1


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize(
    "shape",
    [
        (1, 32, 8, 128, 128),
        (300, 9, 3, 64, 64),
        (7, 16, 8, 128, 128, True),
        (65, 4, 1, 256, 256, True, True),
        (5, 32, 32, 80, 20, True),
        (5, 32, 32, 96, 24, False, True),
        (9, 8, 2, 512, 512, True),
        (9, 3, 1, 328, 44, True),
    ],
)
def test_kernel(dtype, shape):
    args = arguments(*shape, dtype=dtype, device="cuda")
    wide = in_float32(args)
    with launching("rope_write_kv", "rope_write_kv"):
        query = rope_write_kv(*args)
        assert torch.equal(query, rope_query(args[0], *args[3:6], args[7]))
    assert_rounded(query, references[rope_write_kv](*wide))
    assert_rounded(args[CACHE][0], wide[CACHE][0])
    assert torch.equal(args[CACHE][1].float(), wide[CACHE][1])


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("shape", [(300, 9, 3, 64, 64), (65, 4, 1, 256, 64, True, True), (5, 8, 8, 80, 20)], ids=str)
def test_an_fp8_cache_holds_the_same_rounded_again(dtype, shape):
    args = arguments(*shape, dtype=dtype, device="cuda")
    args[2] *= 300  # some values saturate
    narrow = as_stored(args[CACHE], FP8)
    with launching("rope_write_kv", "rope_write_kv"):
        assert torch.equal(rope_write_kv(*args[:CACHE], narrow, *args[CACHE + 1 :]), rope_write_kv(*args))
    assert torch.equal(narrow.float(), as_stored(args[CACHE], FP8).float())


@pytest.mark.gpu
@pytest.mark.parametrize(("head_dim", "value_dim", "normed"), [(192, 128, False), (64, 512, True)])
def test_normed_values_of_another_size(head_dim, value_dim, normed):
    args = with_values_of(value_dim, arguments(33, 6, 2, head_dim, 64, normed, dtype=torch.bfloat16, device="cuda"))
    wide = in_float32(args)
    with launching("rope_write_kv"):
        query = rope_write_kv(*args, value_norm=True)
    assert_rounded(query, references[rope_write_kv](*wide, value_norm=True))
    assert_rounded(args[CACHE], wide[CACHE])


@pytest.mark.gpu
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("shape", [(33, 6, 2, 128, 64), (5, 8, 8, 80, 20, True), (9, 4, 1, 512, 512)], ids=str)
def test_neighbours_and_scaled_queries(shape, interleaved):
    args = arguments(*shape, dtype=torch.bfloat16, device="cuda")
    scale = random(shape[0], 1, 1, dtype=torch.bfloat16, device="cuda")
    wide = in_float32(args)
    with launching("rope_write_kv"):
        query = rope_write_kv(*args, interleaved=interleaved, scale=scale)
    assert_rounded(query, references[rope_write_kv](*wide, interleaved=interleaved, scale=scale.float()))
    assert_rounded(args[CACHE], wide[CACHE])
