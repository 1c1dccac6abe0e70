import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.launch.library import cuda_paths
from autodeploy.custom_ops.linear.fp8 import FP8
from tests.custom_ops.fusion_checks import CAPABILITIES, HALVES, compiling, launching


def arguments(tokens, kv_heads, head_dim, tokens_per_block, dtype=torch.bfloat16, device="cpu"):
    """Keys and values are views of one merged projection, and go to distinct places in three slots."""
    torch.manual_seed(0)
    columns = -(-tokens // tokens_per_block)
    key, value = torch.randn(tokens, 3, kv_heads, head_dim).to(device, dtype)[:, 1:].unbind(1)
    cache = torch.randn(2, 3 * columns, tokens_per_block, kv_heads, head_dim).to(device, dtype)
    indices = torch.randperm(3 * columns).view(3, columns), torch.randint(3, (tokens,)), torch.randperm(tokens)
    return key, value, cache, *(index.to(device, torch.int32) for index in indices)


def check(key, value, cache, table, slots, positions, path=write_kv):
    expected = cache.clone()
    for token, (slot, position) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
        column, offset = divmod(position, cache.shape[2])
        expected[:, int(table[slot, column]), offset] = torch.stack([key[token], value[token]])
    path(key, value, cache, table, slots, positions)
    assert torch.equal(cache, expected)


@given(st.integers(1, 20), st.integers(1, 3), st.sampled_from([1, 4, 128]))
def test_reference_writes_each_token_and_nothing_else(tokens, kv_heads, tokens_per_block):
    check(*arguments(tokens, kv_heads, 8, tokens_per_block))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_latent_cache_holds_only_keys(device):
    key, _, both, *indices = arguments(40, 1, 576, 32, device=device)
    expected = both.clone()
    write_kv(key, key, expected, *indices)
    expected[1] = both[1]
    write_kv(key, key, both[:1], *indices)
    assert torch.equal(both, expected)


@HALVES
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_value_goes_to_the_nearest_in_fp8(device, dtype):
    key = torch.arange(-(2**15), 2**15).short().view(dtype).view(512, 2, 64).to(device)
    cache = torch.zeros(2, 1, 512, 2, 64, dtype=FP8, device=device)
    positions = torch.arange(512, dtype=torch.int32, device=device)
    with launching(*["write_kv"] * key.is_cuda):
        write_kv(key, -key, cache, positions[None, :1], 0 * positions, positions)
    expected = torch.stack([key, -key]).float().clamp(-448, 448).cpu().to(FP8).float()
    torch.testing.assert_close(cache[:, 0].float().cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(cache[0, 0].float().isnan(), key.isnan())


@CAPABILITIES
def test_one_kernel_serves_any_number_of_tokens(capability):
    with compiling(capability) as take:
        variants = [take(write_kv, *arguments(tokens, 8, 128, 32, device="meta")) for tokens in (1, 100)]
    assert [len(found) for found in variants] == [1, 1]


def test_odd_head_size_takes_the_torch_path(caplog):
    check(*arguments(5, 2, 12, 4), path=cuda_paths[write_kv])
    assert "a head of 12 values" in caplog.text


def test_keys_of_another_dtype_are_refused():
    key, *rest = arguments(5, 2, 16, 4)
    with pytest.raises(ValueError, match="bfloat16"):
        cuda_paths[write_kv](key.float(), *rest)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 8, 128, 32), (77, 3, 80, 16), (130, 1, 256, 384)], ids=str)
def test_kernel(shape, dtype):
    with launching("write_kv"):
        check(*arguments(*shape, dtype, "cuda"))


@pytest.mark.gpu
def test_kernel_beyond_four_gibibytes():
    key, value, small, table, slots, positions = arguments(40, 8, 128, 32, device="cuda")
    skipped = 2**32 // small[0, 0].nbytes
    cache = small.new_empty(2, skipped + small.shape[1], *small.shape[2:])
    cache[:, skipped:] = small
    with launching("write_kv"):
        write_kv(key, value, cache, table + skipped, slots, positions)
    write_kv(key, value, small, table, slots, positions)
    assert torch.equal(cache[:, skipped:], small)
