"""The ops on caches give what those on whole sequences do, which tests/engine compares with transformers."""

from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.compressed.compressed_attention import cached_compressed_attention, compressed_attention
from autodeploy.custom_ops.compressed.group_cache import columns_per_token, write_groups
from autodeploy.custom_ops.compressed.pool_groups import cached_pool_groups, pool_groups
from autodeploy.custom_ops.indexer.select_keys import select_keys
from tests.custom_ops.fusion_checks import launching


class Layer(NamedTuple):
    heads: int
    dim: int
    window: int
    group: int
    overlap: bool
    kept: int  # groups. 0 is all
    tokens_per_block: int


def check(layer, lengths, last, device="cpu", dtype=torch.float32):
    """Only the `last` tokens of each sequence attend. All that was never written is NaN."""
    torch.manual_seed(0)
    heads, dim, window, group, overlap, kept, size = layer
    positions = torch.cat([torch.arange(length) for length in lengths]).int().to(device)
    slots = torch.repeat_interleave(torch.tensor(lengths)).int().to(device)
    columns = -(-max(lengths) // size)
    table = (1 + torch.randperm(len(lengths) * columns)).view(-1, columns).int().to(device)
    width = dim * (1 + overlap)

    def normal(*shape):
        return torch.randn(shape, device=device).to(dtype)

    def cache(row):
        return torch.full((1, 1 + table.numel(), size, 1, row), torch.nan, dtype=dtype, device=device)

    def assert_close(ours, exact):
        error = (ours - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-2)
        assert error.max() <= max(torch.finfo(dtype).eps, 2e-5)

    tokens = len(positions)
    rows, bias = normal(tokens, 1, 2 * width), normal(group, width).float()
    row_cache = cache(2 * width)
    write_kv(rows, rows, row_cache, table, slots, positions)
    entries = cached_pool_groups(row_cache, table, slots, positions, bias, overlap=overlap)
    assert_close(entries, pool_groups(rows[:, 0].float(), bias, positions, overlap=overlap))

    query, key, sinks = 2 * normal(tokens, heads, dim), normal(tokens, 1, dim), normal(heads).float()
    indexer = normal(tokens, 8, 8), normal(tokens, 8), normal(tokens, 8).float(), positions
    selected = select_keys(*indexer, budget=kept * group, group_size=group) if kept else None
    key_cache, group_cache = cache(dim), cache(columns_per_token(dim, group, size))
    group_table = table.flip(0)
    write_kv(key, key, key_cache, table, slots, positions)
    write_groups(entries, group_cache, group_table, slots, positions, group_size=group)
    options = {"scale": dim**-0.5, "window": window, "group_size": group}
    exact = compressed_attention(query.float(), key[:, 0], entries, positions, sinks, selected, **options)
    own = positions >= torch.tensor(lengths, device=device)[slots] - last
    caches = key_cache, table, group_cache, group_table, slots[own], positions[own]
    lists = None if selected is None else selected[own]
    assert_close(cached_compressed_attention(query[own], *caches, sinks, lists, **options, backend="cuda"), exact[own])


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=3),
    st.integers(1, 7),
    st.booleans(),
    st.sampled_from([0, 2]),
    st.integers(1, 9),
)
def test_references_agree(lengths, group, overlap, kept, tokens_per_block):
    check(Layer(2, 8, 5, group, overlap, kept, tokens_per_block), lengths, last=4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (Layer(64, 512, 128, 4, True, 512, 32), torch.bfloat16),
        (Layer(64, 512, 128, 128, False, 0, 32), torch.bfloat16),
        (Layer(8, 512, 128, 4, True, 0, 16), torch.bfloat16),
        (Layer(5, 40, 7, 3, True, 150, 10), torch.float16),
    ],
    ids=str,
)
def test_kernels(layer, dtype):
    names = "write_kv", "pool_groups", "write_kv", "write_groups", "compressed_attention"
    with launching(*names, "merge_selected"):
        check(layer, [2700, 1], 1, "cuda", dtype)
    with launching(*names):
        check(layer, [300, 2200, 3], 300, "cuda", dtype)
