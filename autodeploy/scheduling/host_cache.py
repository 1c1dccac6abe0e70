"""Blocks that outlive the device's cache, in host memory.

Both directions run beside the steps. The blocks that are next in line for eviction are saved ahead of time, and a
prefix comes back a part in each step, while its sequence waits at the head of the queue.
"""

from collections import OrderedDict

from autodeploy.core.cache_spec import NULL_BLOCK
from autodeploy.core.step import BlockCopy, Step, on_host
from autodeploy.scheduling.block_pool import BlockPool
from autodeploy.scheduling.kv_cache import Hit, KvCache
from autodeploy.scheduling.memory import block_bytes
from autodeploy.scheduling.sequence import Sequence

STEP_BYTES = 256 << 20  # Each direction moves this much in about 5 ms, so a decode step barely waits for it.


class _HostPool:
    """The host's blocks for one of the device's pools."""

    def __init__(self, index: int, device: BlockPool, max_num_tokens: int) -> None:
        sized = device.sized
        self.device = device
        self.block_of: OrderedDict[bytes, int] = OrderedDict()  # The least recently used comes first.
        self._index = index
        self._empty = list(range(sized.host_blocks))
        self._step_blocks = max(1, STEP_BYTES // block_bytes(sized.pool, sized.tokens_per_block))
        # This many of the next blocks to be allocated are kept saved, which is what one step usually takes at most.
        most_allocated = max(self._step_blocks, max_num_tokens // sized.tokens_per_block) + 1
        self._reserve = min(most_allocated, sized.blocks // 2, sized.host_blocks // 2)
        self._wanted: set[bytes] = set()  # A waiting sequence needs these, so no save may replace them.
        self._arriving: dict[bytes, int] = {}
        device.evicted = []

    def load(self, digests: list[bytes], blocks: list[int], step: Step) -> None:
        """Bring back some of a prefix's blocks. Those that are only on the host are NULL_BLOCK in `blocks`."""
        present = [block for block in blocks if block != NULL_BLOCK]
        missing = [digest for digest, block in zip(digests, blocks, strict=True) if block == NULL_BLOCK]
        self._wanted = set(missing)
        for digest in reversed(missing):
            self.block_of.move_to_end(digest)
        missing = missing[: self._step_blocks]
        self.device.share(present)  # Making room for the rest must not evict these.
        self._arriving = dict(zip(missing, self.device.allocate(len(missing)), strict=True))
        self.device.release(reversed(present))
        for digest, block in self._arriving.items():
            step.background_copies.append(BlockCopy(self._index, on_host(self.block_of[digest]), block))

    def finish(self, step: Step) -> None:
        """Save what the step evicts and what the next may, and offer what it loads to the steps after it."""
        evicted = self.device.evicted or []
        self._save(evicted, step.copies)
        if evicted or step.new_blocks or self._arriving:
            unsaved = [each for each in self.device.next_evictions(self._reserve) if each[0] not in self.block_of]
            self._save(unsaved[: max(self._step_blocks, len(evicted))], step.background_copies)
        self.device.evicted = []
        self.device.publish(list(self._arriving), list(self._arriving.values()))
        self.device.release(reversed(self._arriving.values()))
        for digest in self._arriving:
            self.block_of.move_to_end(digest, last=False)  # The device has it now, so this copy is the first to go.
        self._arriving = {}
        self._wanted = set()

    def withdraw(self, digests: list[bytes]) -> None:
        self._empty += [self.block_of.pop(digest) for digest in digests if digest in self.block_of]

    def _save(self, blocks: list[tuple[bytes, int]], copies: list[BlockCopy]) -> None:
        for digest, block in blocks:
            if digest in self.block_of:
                self.block_of.move_to_end(digest)
                continue
            if not self._empty:
                oldest = next(iter(self.block_of), None)
                if oldest is None or oldest in self._wanted:
                    return
                self._empty.append(self.block_of.pop(oldest))
            self.block_of[digest] = self._empty.pop()
            copies.append(BlockCopy(self._index, block, on_host(self.block_of[digest])))


class HostCache:
    def __init__(self, cache: KvCache, max_num_tokens: int) -> None:
        self._cache = cache
        self._pools = [_HostPool(index, pool, max_num_tokens) for index, pool in enumerate(cache.reusable_pools)]
        self._loading: tuple[Sequence, int] | None = None  # The number is how many columns the device had of it.

    def longer_hit(self, sequence: Sequence, hit: Hit) -> Hit | None:
        """What the hit would be with the host's blocks, if that is longer. They are NULL_BLOCK in it."""
        # A pool with no block to spare could not take one back. A snapshot pool may stay so for as long as it likes.
        longer = self._cache.find(sequence, [pool.block_of if pool.device.available else () for pool in self._pools])
        return longer if longer.columns > hit.columns else None

    def load(self, sequence: Sequence, hit: Hit, longer: Hit, step: Step) -> None:
        """Bring back the next part of the longer hit. The pools must have room for all of it."""
        if self._loading is None or self._loading[0] is not sequence:
            self._loading = sequence, hit.columns
        for pool, blocks in zip(self._pools, longer.blocks, strict=True):
            pool.load(sequence.hashes[longer.columns - len(blocks) : longer.columns], blocks, step)

    def supplied(self, sequence: Sequence, hit: Hit) -> int:
        """How many tokens of the hit that a sequence is starting with are owed to the host."""
        if self._loading is None or self._loading[0] is not sequence:
            return 0
        _, columns = self._loading
        self._loading = None
        return max(0, hit.columns - columns) * self._cache.block_size

    def withdraw(self, sequence: Sequence) -> None:
        for pool in self._pools:
            pool.withdraw(sequence.hashes)

    def finish(self, step: Step) -> None:
        """Call this when the step has all of its blocks, and before it releases any that it writes."""
        for pool in self._pools:
            pool.finish(step)
