"""Each request's blocks across all pools: prefix hits, growth, and release."""

from array import array
from hashlib import sha256
from typing import NamedTuple

from autodeploy.core.cache_spec import SizedPool
from autodeploy.core.step import Step
from autodeploy.scheduling.block_pool import BlockPool
from autodeploy.scheduling.memory import blocks_needed
from autodeploy.scheduling.request import Request


class Hit(NamedTuple):
    """A cached prefix that a request can start after."""

    columns: int
    blocks: list[list[int]]  # for each pool, those that it needs to continue


class KvCache:
    """The device runs steps in order, so a block counts as written as soon as its step is scheduled."""

    def __init__(self, pools: list[SizedPool], max_num_tokens: int, reuse_blocks: bool) -> None:
        [self.block_size] = {sized.tokens_per_block for sized in pools}
        self.pools = [BlockPool(sized) for sized in pools]
        self._chunk = max_num_tokens
        self._reuse_blocks = reuse_blocks

    def in_use(self) -> list[int]:
        return [pool.in_use for pool in self.pools]

    def peak(self, pool: BlockPool, length: int) -> int:
        """The most blocks that a request holds at once on its way to `length` cached tokens."""
        return blocks_needed(pool.sized.pool.spec, self.block_size, length, self._chunk)

    def usable_hashes(self, request: Request) -> list[bytes]:
        """The hashes of the blocks that a prefix hit may supply."""
        self._hash(request, len(request.tokens) // self.block_size)
        return request.hashes[: request.skippable // self.block_size]

    def find(self, request: Request) -> Hit:
        """The longest prefix at which every pool has what it needs."""
        return self._find(request, self.pools)

    def offers_next(self, request: Request) -> list[bytes]:
        """The hash, if any, of the next place in a running request's prompt where others will be able to start."""
        column = request.computed // self.block_size
        return request.hashes[column : column + 1]

    def would_extend(self, request: Request, hit: Hit) -> list[bytes]:
        """The hashes that would make a hit longer, if another request were to offer one of them next."""
        return self.usable_hashes(request)[hit.columns : hit.columns + 1]

    def to_start(self, request: Request, hit: Hit) -> list[int]:
        """How many of each pool's available blocks a waiting request needs for its known tokens."""
        return [
            pool.count_idle(blocks) + self._to_come(pool, request, hit.columns, len(blocks))
            for pool, blocks in zip(self.pools, hit.blocks, strict=True)
        ]

    def to_continue(self, request: Request) -> list[int]:
        """The same for a request that has started."""
        return [
            self._to_come(pool, request, request.columns, len(blocks))
            for pool, blocks in zip(self.pools, request.blocks, strict=True)
        ]

    def attach(self, request: Request, hit: Hit, step: Step) -> None:
        """Start a request that has just taken its slot after `hit`."""
        request.blocks = hit.blocks
        request.columns = request.published = hit.columns
        request.computed = hit.columns * self.block_size
        for index, blocks in enumerate(hit.blocks):
            self.pools[index].share(blocks)
            _announce(step, index, request, blocks)

    def grow(self, request: Request, length: int, step: Step) -> bool:
        """Make room for `length` tokens in every pool, or in none."""
        count = -(-length // self.block_size) - request.columns
        if count <= 0:
            return True
        for pool in self.pools:
            if pool.available < count:
                return False
        request.columns += count
        for index, pool in enumerate(self.pools):
            blocks = pool.allocate(count)
            request.blocks[index] += blocks
            _announce(step, index, request, blocks)
        return True

    def advance(self, request: Request) -> None:
        """Publish the blocks that have filled up, and release those that have left their window."""
        self._hash(request, min(request.computed, len(request.tokens)) // self.block_size)
        full = min(request.computed // self.block_size, len(request.hashes))
        for pool, blocks in zip(self.pools, request.blocks, strict=True):
            first = request.columns - len(blocks)
            start = max(first, request.published)
            if start < full:
                pool.publish(request.hashes[start:full], blocks[start - first : full - first])
            if behind := pool.first_column(request.computed) - first:
                pool.release(blocks[:behind])
                del blocks[:behind]
        request.published = full

    def detach(self, request: Request) -> None:
        self.advance(request)
        for pool, blocks in zip(self.pools, request.blocks, strict=True):
            pool.release(reversed(blocks))  # the end of a prefix is useless without its start, so it goes first
        request.blocks = []

    def _find(self, request: Request, pools: list[BlockPool]) -> Hit:
        hashes = self.usable_hashes(request)
        columns = len(hashes)
        # A sliding or recurrent pool's hit implies none at a shorter length, so ask again until all pools agree.
        while True:
            found = [pool.find(hashes, columns) for pool in pools]
            shortest = min(length for length, _ in found)
            if all(length == shortest for length, _ in found):
                return Hit(shortest, [blocks for _, blocks in found])
            columns = shortest

    def _to_come(self, pool: BlockPool, request: Request, columns: int, held: int) -> int:
        length = len(request.tokens)
        return min(-(-length // self.block_size) - columns, self.peak(pool, length) - held)

    def _hash(self, request: Request, columns: int) -> None:
        """Extend a request's chain of hashes to `columns` blocks, unless it may share nothing."""
        hashes = request.hashes
        if len(hashes) >= columns or (not self._reuse_blocks and request.group is None):
            return
        tokens = array("I", request.tokens[len(hashes) * self.block_size : columns * self.block_size])
        data, stride = tokens.tobytes(), self.block_size * tokens.itemsize
        # With reuse off, a salt keeps a group's blocks to its own siblings.
        digest = hashes[-1] if hashes else sha256(b"" if self._reuse_blocks else str(request.group).encode()).digest()
        for start in range(0, len(data), stride):
            digest = sha256(digest + data[start : start + stride]).digest()
            hashes.append(digest)


def _announce(step: Step, pool: int, request: Request, blocks: list[int]) -> None:
    """Tell the device's block table that `blocks` are the request's last columns."""
    slot = request.slot
    step.new_blocks += [
        (pool, slot, column, block) for column, block in enumerate(blocks, request.columns - len(blocks))
    ]
