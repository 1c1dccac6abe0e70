from itertools import accumulate

import pytest
import torch

from autodeploy.custom_ops.launch.kernel import Gpu, planning_for
from autodeploy.custom_ops.vision.packed_attention import packed_attention
from autodeploy.custom_ops.vision.rotate_patches import rotate_patches
from tests.custom_ops.fusion_checks import HALVES, assert_rounded, compiling, in_float32, launching, random


def projected(patches, heads, head_dim, **options):
    """Queries, keys and values as views of one projection, as towers have them."""
    return random(patches, 3, heads, head_dim, **options).unbind(1)


def test_one_kernel_rotates_every_size():
    with compiling(90) as take:
        kernels = set()
        for patches, heads, head_dim in [(5, 16, 72), (900, 12, 64)]:
            query, key, _ = projected(patches, heads, head_dim, dtype=torch.bfloat16, device="meta")
            factors = random(2, patches, head_dim, device="meta")
            kernels.update(take(rotate_patches, query, key, *factors))
    assert len(kernels) == 1


def test_a_small_picture_compiles_the_attention_kernel_of_a_large_one():
    def kernels(patches):
        bounds = torch.empty(2, dtype=torch.int32, device="meta")
        inputs = projected(patches, 16, 72, dtype=torch.bfloat16, device="meta")
        with planning_for(Gpu(90, 132, 227 << 10)), compiling(90) as take:
            return take(packed_attention, *inputs, bounds, patches, 0.1)

    assert kernels(64) == kernels(9000) != set()


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("shape", [(1, 2, 8), (333, 16, 72), (1000, 12, 128)])
def test_the_rope_kernel(dtype, shape):
    query, key, _ = projected(*shape, dtype=dtype, device="cuda")
    cos, sin = random(2, shape[0], shape[2], device="cuda")
    with launching("rotate_patches"):
        results = rotate_patches(query, key.contiguous(), cos, sin)
    for result, exact in zip(results, in_float32(rotate_patches, query, key, cos, sin), strict=True):
        assert_rounded(result, exact)


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("head_dim", [16, 64, 72, 80, 128])
@pytest.mark.parametrize(
    "lengths", [[1], [1500], [5003], [64, 64, 16, 4, 300] * 9], ids=["one", "few", "many", "windows"]
)
def test_the_attention_kernel(dtype, head_dim, lengths):
    query, key, value = projected(sum(lengths), 4, head_dim, dtype=dtype, device="cuda")
    bounds = torch.tensor([0, *accumulate(lengths)], device="cuda")
    arguments = query, key, value, bounds, max(lengths), head_dim**-0.5
    expected = in_float32(packed_attention, *arguments)
    torch.testing.assert_close(packed_attention(*arguments).float(), expected, atol=2e-2, rtol=1e-2)
