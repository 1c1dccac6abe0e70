import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.attention.kv_cache import as_stored
from autodeploy.custom_ops.attention.rope_write_latent import rope_write_latent
from autodeploy.custom_ops.launch.library import references
from autodeploy.custom_ops.linear.fp8 import FP8
from tests.custom_ops.fusion_checks import CAPABILITIES, HALVES, assert_rounded, compiling, launching, random

CACHE = 8  # its place among the arguments


def arguments(
    tokens, heads, rank, own, shared, interleaved, normed=True, wide=False, dtype=torch.float32, device="cpu"
):
    widths = [heads * (own + shared), rank, shared]
    query, latent, key = random(tokens, 1, sum(widths), dtype=dtype, device=device).split(widths, 2)
    options = {"dtype": torch.float32 if wide else dtype, "device": device}
    angles, weight = random(2, tokens, 1, shared, **options), random(rank, **options) if normed else None
    cache = random(1, 48, 16, 1, rank + shared, dtype=dtype, device=device)
    places = torch.randperm(48 * 16)[:tokens]
    metadata = (x.to(device, torch.int32) for x in (torch.randperm(48).view(3, 16), places // 256, places % 256))
    return [query.view(tokens, heads, -1), latent, key, *angles, interleaved, weight, 1e-2, cache, *metadata]


@given(st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_reference_multiplies_each_pair_by_its_complex_number(tokens, pairs, interleaved):
    args = arguments(tokens, 3, 8, 5, 2 * pairs, interleaved)
    query, latent, key, _, _, _, weight, eps, cache, table, slots, positions = args
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(pairs), slice(pairs, None))
    for angles in args[3:5]:
        angles[..., second] = angles[..., first]
    result = rope_write_latent(*args)
    stored = cache[0, table[slots, positions // 16], positions % 16]

    def paired(x):
        return torch.complex(x[..., first], x[..., second])

    turns = torch.complex(args[3][..., first], args[4][..., first])
    torch.testing.assert_close(paired(result[..., 5:]), paired(query[..., 5:]) * turns)
    torch.testing.assert_close(paired(stored[..., 8:]), paired(key) * turns)
    torch.testing.assert_close(stored[..., :8], torch.rms_norm(latent, [8], weight, eps))
    assert torch.equal(result[..., :5], query[..., :5])


@CAPABILITIES
def test_compiles(capability):
    args = arguments(3, 16, 512, 128, 64, capability == 90, dtype=torch.bfloat16, device="meta")
    with compiling(capability) as take:
        assert len(take(rope_write_latent, *args)) == 1


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize(
    "shape",
    [(300, 16, 512, 128, 64, True, True, True), (1, 40, 256, 64, 32, False), (7, 3, 328, 200, 72, False, False)],
    ids=str,
)
def test_kernel(dtype, shape):
    args = arguments(*shape, dtype=dtype, device="cuda")
    wide = [a.float() if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in args]
    narrow = as_stored(args[CACHE], FP8)
    with launching(*["rope_write_latent"] * 2):
        query = rope_write_latent(*args)
        assert torch.equal(rope_write_latent(*args[:CACHE], narrow, *args[CACHE + 1 :]), query)
    assert_rounded(query, references[rope_write_latent](*wide))
    assert_rounded(args[CACHE], wide[CACHE])
    assert torch.equal(narrow.float(), as_stored(args[CACHE], FP8).float())
