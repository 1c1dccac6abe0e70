import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from autodeploy.configs.schema import KvCacheConfig
from autodeploy.core.cache_spec import CacheSpec, Pool, StateSpec
from autodeploy.errors import ConfigError
from autodeploy.scheduling.memory import blocks_needed, concurrent_requests, longest_context, pool_bytes, size_pools
from tests.scheduling.fake_engine import FakeEngine, sized

GIB = 2**30


def pool(window, heads=1, layers=1):
    return Pool(CacheSpec(heads, 64, "float16", window), layers)  # 256 bytes per token, head and layer


def size(pools, memory, max_seq_len, max_num_tokens=512, max_batch_size=256, **kv):
    return size_pools(
        pools,
        memory,
        KvCacheConfig(**kv),
        max_seq_len=max_seq_len,
        max_num_tokens=max_num_tokens,
        max_batch_size=max_batch_size,
    )


def allocated(pools):
    return [(p.blocks + 1) * p.tokens_per_block * p.pool.bytes_per_token for p in pools]


@pytest.mark.parametrize(
    ("pools", "max_seq_len", "shares"),
    [
        ([pool(0, heads=3)], 8192, [1.0]),
        ([pool(1024, layers=5)], 8192, [1.0]),
        ([pool(1024), pool(4096), pool(8192)], 8192, [0.0769, 0.3077, 0.6154]),
        ([pool(1024, 2), pool(4096, 12), pool(8192, 2)], 8192, [0.0303, 0.7273, 0.2424]),
        ([pool(1024, 8), pool(2048, 4), pool(4096, 2)], 8192, [1 / 3] * 3),
        ([pool(1024, layers=3), pool(4096)], 8192, [0.4286, 0.5714]),
        ([pool(1024), pool(131072)], 4096, [0.2, 0.8]),
        ([pool(1024), pool(0)], 4096, [0.2, 0.8]),
    ],
)
def test_shares(pools, max_seq_len, shares):
    result = size(pools, 8 * GIB, max_seq_len)
    assert [p.share for p in result] == pytest.approx(shares, abs=5e-5)
    assert [used / (8 * GIB) for used in allocated(result)] == pytest.approx(shares, abs=1e-4)


def test_avg_seq_len_balances_the_pools_for_short_requests():
    def concurrency(**kv):
        pools = size([pool(512, layers=22), pool(0, layers=4)], 16 * GIB, 131072, max_batch_size=8, **kv)
        return [concurrent_requests(p, 512, max_num_tokens=512) for p in pools]

    sliding, full = concurrency()
    assert full > 200 * sliding
    assert concurrency(avg_seq_len=512)[0] == concurrency(avg_seq_len=512)[1] > 40 * sliding


def test_small_share_is_raised_to_a_window_and_a_chunk():
    sliding, full = size([pool(128), pool(0)], 12 * 2**20, 32768, max_num_tokens=8192, max_batch_size=1)
    assert (sliding.blocks, full.blocks) == (261, 1536 - 261 - 2)


def test_max_tokens_caps_the_widest_pool_and_the_others_keep_their_shares():
    for memory in (None, GIB):
        pools = size([pool(1024), pool(0)], memory, 4096, max_batch_size=2, max_tokens=16384)
        assert [p.blocks for p in pools] == [128, 512]


@pytest.mark.parametrize(("memory", "kv"), [(GIB, {}), (GIB, {"max_tokens": 40000}), (None, {"max_tokens": 40000})])
def test_a_narrow_window_on_a_long_context_holds_a_full_batch(memory, kv):
    sliding, _ = size([pool(128), pool(0)], memory, 32768, max_num_tokens=8192, max_batch_size=64, **kv)
    assert concurrent_requests(sliding, 32768, max_num_tokens=8192) == 64


def test_a_full_batch_of_windows_takes_at_most_a_fifth_of_the_memory():
    pools = size([pool(1024, layers=5), pool(0)], GIB, 131072)
    assert allocated(pools)[0] / GIB == pytest.approx(0.2, abs=1e-3)


@pytest.mark.parametrize(
    ("memory", "kv", "slabs"), [(GIB, {}, 8), (5 * 256 * 512, {}, 4), (None, {"max_tokens": 400}, 2)]
)
def test_contiguous_layout_has_as_many_slabs_as_fit(memory, kv, slabs):
    pools = size([pool(64), pool(0)], memory, 200, max_batch_size=8, layout="contiguous", **kv)
    assert [(p.blocks, p.tokens_per_block, p.share) for p in pools] == [(slabs, 256, 0.5)] * 2


@pytest.mark.parametrize(
    ("memory", "kv", "message"),
    [
        (2**20, {}, r"max_seq_len to 4064 or less.*free_gpu_memory_fraction.*needs 2\.0 MiB and has 1\.0 MiB"),
        (GIB, {"max_tokens": 64}, r"max_seq_len to 64 or less.*kv_cache_config\.max_tokens from 64"),
        (-5, {}, "even the shortest request.*free_gpu_memory_fraction"),
        (None, {}, r"Set kv_cache_config\.max_tokens"),
    ],
)
def test_errors_name_what_would_fit(memory, kv, message):
    with pytest.raises(ConfigError, match=message):
        size([pool(0)], memory, 8192, **kv)


@given(
    pools=st.lists(st.builds(pool, st.integers(0, 300), st.integers(1, 3)), min_size=1, max_size=3),
    memory=st.integers(2**20, 2**22),
    max_seq_len=st.integers(2, 6000),
    chunk=st.integers(1, 300),
    kv=st.fixed_dictionaries(
        {
            "layout": st.sampled_from(["paged", "contiguous"]),
            "tokens_per_block": st.sampled_from([1, 4, 32]),
            "max_tokens": st.none() | st.integers(2, 6000),
        }
    ),
)
def test_longest_context_is_exactly_what_fits(pools, memory, max_seq_len, chunk, kv):
    longest = longest_context(pools, memory, KvCacheConfig(**kv), limit=max_seq_len, max_num_tokens=chunk)
    normalised = [pool(p.spec.window if p.spec.window < longest else 0, p.spec.kv_heads) for p in pools]
    result = size(normalised, memory, longest, chunk, **kv)
    assert sum(allocated(result)) <= memory
    assert all(concurrent_requests(p, longest, max_num_tokens=chunk) >= 1 for p in result)
    if longest < max_seq_len:
        with pytest.raises(ConfigError, match=re.escape(f"max_seq_len to {longest} or less")):
            size(pools, memory, longest + 1, chunk, **kv)


@given(window=st.integers(0, 20), block_size=st.integers(1, 8), length=st.integers(1, 60), chunk=st.integers(1, 20))
def test_blocks_needed_covers_every_chunk_with_at_most_one_to_spare(window, block_size, length, chunk):
    spec = pool(window).spec
    most = max(
        len({position // block_size for position in range(spec.first_needed(start), min(start + chunk, length))})
        for start in range(length)
    )
    assert most <= blocks_needed(spec, block_size, length, chunk) <= most + 1


@given(blocks=st.integers(1, 40), window=st.sampled_from([0, 6]), seq_len=st.integers(12, 30))
def test_concurrent_requests_do_run_together(blocks, window, seq_len):
    one = sized(blocks, window)
    count = concurrent_requests(one, seq_len, max_num_tokens=16)
    assume(count)
    engine = FakeEngine([one], max_batch_size=16, max_num_tokens=16)
    for number in range(count):
        engine.add([number], max_tokens=seq_len - 1)
    assert len(engine.step().slots) == count
    engine.finish()
    assert engine.scheduler.counts.preemptions == 0


def states(size):
    return Pool(StateSpec(size=size // 4, layers=3), 1)


def test_running_states_come_first_and_snapshots_keep_to_their_share():
    full, recurrent = size([pool(0, layers=16), states(GIB // 64)], 40 * GIB, 262144)
    assert (recurrent.states, recurrent.blocks) == (256, 8 * 64)
    assert full.share + recurrent.share == pytest.approx(1)
    assert full.share == pytest.approx(0.7, abs=1e-3)
    assert size([pool(0), states(GIB // 64)], 4 * GIB, 262144, max_batch_size=999)[1].states == 128


@pytest.mark.parametrize(
    "kv", [{"enable_block_reuse": False}, {"layout": "contiguous"}, {"block_reuse_config": {"snapshot_interval": None}}]
)
def test_without_snapshots_or_attention_states_take_everything(kv):
    [recurrent] = size([states(GIB // 64)], GIB, 4096, **kv)
    assert (recurrent.states, recurrent.blocks, recurrent.share) == (63, 0, 1)


def test_small_states_get_no_more_snapshots_than_the_tokens_can_use():
    assert size([pool(0), states(1024)], GIB, 4096, max_tokens=8192)[1].blocks == 32


@given(
    others=st.lists(st.builds(pool, st.integers(0, 300)), max_size=2),
    state=st.integers(1, 2**13).map(lambda lines: 128 * lines),
    memory=st.integers(2**21 + 2**18, 2**24),
    limit=st.integers(2, 60000),
    layout=st.sampled_from(["paged", "contiguous"]),
)
def test_a_hybrid_fits_at_its_longest_context(others, state, memory, limit, layout):
    pools = [*others, states(state)]
    longest = longest_context(pools, memory, KvCacheConfig(layout=layout), limit=limit, max_num_tokens=512)
    result = size(pools, memory, longest, layout=layout)
    assert sum(map(pool_bytes, result)) <= memory
    assert result[-1].blocks * state <= 0.2 * memory
    assert all(concurrent_requests(p, longest, max_num_tokens=512) >= 1 for p in result)
