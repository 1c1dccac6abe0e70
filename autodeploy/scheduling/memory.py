"""Divides KV memory among pools. The engine allocates by these figures, and `plan` reports them."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from autodeploy.configs.schema import KvCacheConfig
from autodeploy.core.cache_spec import CacheSpec, Pool, SizedPool, StateSpec
from autodeploy.errors import ConfigError

_SLAB_MULTIPLE = 128  # a contiguous slab is a whole number of any kernel's tiles
_SHORTEST_CONTEXT = 2  # a token in and a token out
_SNAPSHOT_SHARE = 0.2  # of the memory, at most
_STATE_SHARE = 0.5  # that running requests' states may take, however long the usual request
_BATCH_SHARE = 0.2  # of the memory, up to which a sliding pool grows to hold a full batch
_CPU_STATE_BYTES = 4 << 30  # stands in for the memory where nothing else limits states


def blocks_needed(spec: CacheSpec, tokens_per_block: int, length: int, chunk: int) -> int:
    """The most blocks that a request holds at once on its way to `length` tokens, `chunk` of them a step."""
    visible = length - spec.first_needed(max(0, length - chunk))
    # What the last chunk sees may begin anywhere in a block.
    return min(_ceil_div(length, tokens_per_block), _ceil_div(visible - 1, tokens_per_block) + 1)


def size_pools(
    pools: list[Pool],
    memory: int | None,
    kv: KvCacheConfig,
    *,
    max_seq_len: int,
    max_num_tokens: int,
    max_batch_size: int,
) -> list[SizedPool]:
    """Give each pool its share of `memory` bytes, and never less than one longest request needs.

    `memory` includes the null blocks. With None, only `kv.max_tokens` sets the size.
    """
    if not _fits(pools, memory, kv, max_seq_len, max_num_tokens):
        longest = longest_context(pools, memory, kv, limit=max_seq_len, max_num_tokens=max_num_tokens)
        raise ConfigError(
            f"One request of max_seq_len {max_seq_len} does not fit in the KV cache. "
            f"Set max_seq_len to {longest} or less, or {_remedy(pools, memory, kv, max_seq_len, max_num_tokens)}."
        )
    if not isinstance(pools[-1].spec, StateSpec):
        return _size_token_pools(pools, memory, kv, max_seq_len, max_num_tokens, max_batch_size)
    *others, _ = pools
    recurrent = _size_recurrent_pool(pools, memory, kv, max_seq_len, max_num_tokens, max_batch_size)
    rest = None if memory is None else memory - pool_bytes(recurrent)
    sized = _size_token_pools(others, rest, kv, max_seq_len, max_num_tokens, recurrent.states) if others else []
    share = pool_bytes(recurrent) / sum(map(pool_bytes, [*sized, recurrent]))
    return [*(replace(each, share=each.share * (1 - share)) for each in sized), replace(recurrent, share=share)]


def with_host_blocks(pools: list[SizedPool], host_bytes: int) -> list[SizedPool]:
    """Divide host memory among the pools as the device's is divided, so that all of them reach equally far back."""
    sizes = [block_bytes(sized.pool, sized.tokens_per_block) for sized in pools]
    device_bytes = sum(sized.blocks * size for sized, size in zip(pools, sizes, strict=True))
    counts = [sized.blocks * host_bytes // max(device_bytes, 1) for sized in pools]
    if host_bytes and not all(counts):
        raise ConfigError(
            f"kv_cache_config.host_cache_size gives {host_bytes:,} bytes, which leaves a KV pool without a block. "
            "Raise it, as in 8GiB, or set it to 0. A model with a recurrent state also needs its snapshots on."
        )
    return [replace(sized, host_blocks=count) for sized, count in zip(pools, counts, strict=True)]


def takes_snapshots(kv: KvCacheConfig) -> bool:
    """Whether a model with a recurrent state can reuse blocks."""
    points = kv.block_reuse_config
    return (
        kv.layout == "paged"
        and kv.enable_block_reuse
        and bool(points.snapshot_interval or points.enable_branch_snapshot)
    )


def pool_bytes(sized: SizedPool) -> int:
    return _bytes([sized.pool], [sized.blocks + sized.states], sized.tokens_per_block)


def _size_recurrent_pool(
    pools: list[Pool], memory: int | None, kv: KvCacheConfig, max_seq_len: int, chunk: int, max_batch_size: int
) -> SizedPool:
    """Size the last pool: first the running requests' states, then snapshots. The others keep their minimum."""
    block_size = tokens_per_block_for(kv, max_seq_len)
    points = kv.block_reuse_config
    state = block_bytes(pools[-1], block_size)
    budget = _CPU_STATE_BYTES if memory is None else memory
    kept = 0 if memory is None else _bytes(pools, _floors(pools, kv, max_seq_len, chunk), block_size)
    room = 1 + max(0, budget - kept) // state

    snapshots = int(_SNAPSHOT_SHARE * budget) // state if takes_snapshots(kv) else 0
    per_token = sum(pool.bytes_per_token for pool in pools)
    tokens = [cap for cap in (kv.max_tokens, per_token and memory and memory // per_token) if cap]
    if tokens:  # a snapshot is of no use without the keys and values before it
        spacing = block_size if points.enable_branch_snapshot else points.snapshot_interval or block_size
        snapshots = min(snapshots, _ceil_div(min(tokens), spacing))

    windows = _windows(pools, kv, max_seq_len)
    usual = state + sum(window * pool.bytes_per_token for pool, window in zip(pools, windows, strict=True))
    states = (budget - snapshots * state) // usual
    if kv.layout == "paged":  # most requests are much shorter than max_seq_len
        states = max(states, int(_STATE_SHARE * budget) // state)
    states = max(1, min(states, room, max_batch_size, chunk))
    return SizedPool(pools[-1], 1.0, min(snapshots, room - states), block_size, states)


def _size_token_pools(
    pools: list[Pool], memory: int | None, kv: KvCacheConfig, max_seq_len: int, chunk: int, max_batch_size: int
) -> list[SizedPool]:
    block_size = tokens_per_block_for(kv, max_seq_len)
    windows = _windows(pools, kv, max_seq_len)
    floors = _floors(pools, kv, max_seq_len, chunk)
    caps = [] if memory is None else [memory // block_size]
    if kv.max_tokens is not None:
        caps.append(_block_cap(kv, kv.max_tokens, max_seq_len))
    if kv.layout == "contiguous":
        caps.append(max_batch_size)
    if not caps:
        raise ConfigError("Nothing limits the KV cache on this device. Set kv_cache_config.max_tokens.")

    for_a_batch = [_batch_blocks(pool, memory, block_size, max_seq_len, chunk, max_batch_size) for pool in pools]

    def blocks(widest: int) -> list[int]:
        """Each pool's blocks when the one with the widest window has `widest`."""
        return [
            max(floor, widest * window // max(windows), min(widest, wanted))
            for floor, window, wanted in zip(floors, windows, for_a_batch, strict=True)
        ]

    widest = _largest(min(caps), lambda count: memory is None or _bytes(pools, blocks(count), block_size) <= memory)
    # A pool's bytes per token already sum over its layers.
    weights = [window * pool.bytes_per_token for pool, window in zip(pools, windows, strict=True)]
    return [
        SizedPool(pool, weight / sum(weights), count, block_size)
        for pool, weight, count in zip(pools, weights, blocks(widest), strict=True)
    ]


def _batch_blocks(pool: Pool, memory: int | None, block_size: int, max_seq_len: int, chunk: int, requests: int) -> int:
    """What a full batch holds at once, as far as that is cheap.

    A narrow window's share of a long context is so small that it alone would keep short requests waiting.
    """
    prefilling = blocks_needed(pool.spec, block_size, max_seq_len, chunk)
    needed = prefilling + (requests - 1) * blocks_needed(pool.spec, block_size, max_seq_len, 1)
    return needed if memory is None else min(needed, int(_BATCH_SHARE * memory) // block_bytes(pool, block_size))


def longest_context(
    pools: list[Pool], memory: int | None, kv: KvCacheConfig, *, limit: int, max_num_tokens: int
) -> int:
    """The largest max_seq_len, up to `limit`, that `size_pools` accepts.

    The windows need not be normalised: one that covers the whole context costs the same as full attention.
    """
    if not _fits(pools, memory, kv, _SHORTEST_CONTEXT, max_num_tokens):
        remedy = _remedy(pools, memory, kv, _SHORTEST_CONTEXT, max_num_tokens)
        raise ConfigError(f"The KV cache has no room for even the shortest request: {remedy}.")
    return _largest(limit, lambda length: _fits(pools, memory, kv, length, max_num_tokens))


def concurrent_requests(sized: SizedPool, seq_len: int, *, max_num_tokens: int) -> int:
    """How many requests of `seq_len` tokens a pool holds, with one of them in prefill and nothing shared."""
    if sized.states:
        return sized.states
    prefilling = blocks_needed(sized.pool.spec, sized.tokens_per_block, seq_len, max_num_tokens)
    decoding = blocks_needed(sized.pool.spec, sized.tokens_per_block, seq_len, 1)
    return max(0, 1 + (sized.blocks - prefilling) // decoding)


def _fits(pools: list[Pool], memory: int | None, kv: KvCacheConfig, max_seq_len: int, chunk: int) -> bool:
    floors = _floors(pools, kv, max_seq_len, chunk)
    if kv.max_tokens is not None and max(floors) > _block_cap(kv, kv.max_tokens, max_seq_len):
        return False
    return memory is None or _bytes(pools, floors, tokens_per_block_for(kv, max_seq_len)) <= memory


def _remedy(pools: list[Pool], memory: int | None, kv: KvCacheConfig, max_seq_len: int, chunk: int) -> str:
    needed = _bytes(pools, _floors(pools, kv, max_seq_len, chunk), tokens_per_block_for(kv, max_seq_len))
    if memory is None or needed <= memory:
        return f"raise kv_cache_config.max_tokens from {kv.max_tokens}"
    return (
        f"free device memory or raise kv_cache_config.free_gpu_memory_fraction "
        f"(it needs {needed / 2**20:,.1f} MiB and has {max(memory, 0) / 2**20:,.1f} MiB)"
    )


def _floors(pools: list[Pool], kv: KvCacheConfig, max_seq_len: int, chunk: int) -> list[int]:
    size = tokens_per_block_for(kv, max_seq_len)
    return [
        1 if isinstance(pool.spec, StateSpec) else blocks_needed(pool.spec, size, max_seq_len, chunk) for pool in pools
    ]


def _windows(pools: list[Pool], kv: KvCacheConfig, max_seq_len: int) -> list[int]:
    """The tokens that the usual request holds in each pool."""
    if kv.layout == "contiguous":
        return [max_seq_len] * len(pools)
    usual = min(kv.avg_seq_len or max_seq_len, max_seq_len)
    return [min(pool.spec.window or usual, usual) for pool in pools]


def tokens_per_block_for(kv: KvCacheConfig, max_seq_len: int) -> int:
    if kv.layout == "contiguous":
        return _ceil_div(max_seq_len, _SLAB_MULTIPLE) * _SLAB_MULTIPLE
    return kv.tokens_per_block


def _block_cap(kv: KvCacheConfig, max_tokens: int, max_seq_len: int) -> int:
    """The most blocks that a pool may have. In both layouts, a cap of max_seq_len tokens holds one request."""
    return max_tokens // max_seq_len if kv.layout == "contiguous" else _ceil_div(max_tokens, kv.tokens_per_block)


def _bytes(pools: list[Pool], blocks: list[int], block_size: int) -> int:
    """With each pool's null block."""
    return sum((count + 1) * block_bytes(pool, block_size) for pool, count in zip(pools, blocks, strict=True))


def block_bytes(pool: Pool, block_size: int) -> int:
    return pool.spec.bytes_per_state if isinstance(pool.spec, StateSpec) else block_size * pool.bytes_per_token


def _largest(limit: int, holds: Callable[[int], bool]) -> int:
    """The largest of 1 to `limit` for which `holds`, or 0. It must hold for all smaller numbers too."""
    return bisect_left(range(1, limit + 1), True, key=lambda number: not holds(number))


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
