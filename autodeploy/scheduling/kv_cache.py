"""Each sequence's blocks across all pools: prefix hits, growth, and release."""

from collections.abc import Container
from itertools import repeat
from typing import NamedTuple

from autodeploy.core.cache_spec import NULL_BLOCK, SizedPool
from autodeploy.core.step import Step, TableEntries
from autodeploy.scheduling.block_pool import BlockPool
from autodeploy.scheduling.hashing import extend_hashes
from autodeploy.scheduling.memory import blocks_needed
from autodeploy.scheduling.pieces import outside
from autodeploy.scheduling.sequence import Sequence


class Hit(NamedTuple):
    """A cached prefix that a sequence can start after."""

    columns: int
    blocks: list[list[int]]  # for each pool, those that it needs to continue


class KvCache:
    """The device runs steps in order, so a block counts as written as soon as its step is scheduled."""

    def __init__(self, pools: list[SizedPool], max_num_tokens: int, reuse_blocks: bool) -> None:
        [self.block_size] = {sized.tokens_per_block for sized in pools}
        self.pools = [BlockPool(sized) for sized in pools]
        self.reusable_pools = self.pools.copy()  # A hit needs all of these, even one that holds no tokens.
        self._chunk = max_num_tokens
        self._reuse_blocks = reuse_blocks

    def in_use(self) -> list[int]:
        return [pool.in_use for pool in self.pools]

    def peak(self, pool: BlockPool, length: int) -> int:
        """The most blocks that a sequence holds at once on its way to `length` cached tokens."""
        return blocks_needed(pool.sized.pool.spec, self.block_size, length, self._chunk)

    def usable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The hashes of the blocks that a prefix hit may supply."""
        self._hash(sequence, len(sequence.tokens) // self.block_size)
        return sequence.hashes[: sequence.skippable // self.block_size]

    def find(self, sequence: Sequence, elsewhere: list[Container[bytes]] | None = None) -> Hit:
        """The longest prefix at which every pool has what it needs, itself or in its entry of `elsewhere`."""
        hashes = self.usable_hashes(sequence)
        columns = len(hashes)
        pools = list(zip(self.reusable_pools, elsewhere or repeat(()), strict=False))
        # A sliding or recurrent pool's hit implies none at a shorter length, so ask again until all pools agree.
        while True:
            found = [pool.find(hashes, columns, own) for pool, own in pools]
            shortest = min(length for length, _ in found)
            columns = outside(sequence.pieces, shortest * self.block_size) // self.block_size
            if all(length == columns for length, _ in found):
                return Hit(columns, [blocks for _, blocks in found])

    def offers_next(self, sequence: Sequence) -> list[bytes]:
        """The hash, if any, of the next place in a running sequence's prompt where others will be able to start."""
        column = sequence.computed // self.block_size
        return sequence.hashes[column : column + 1]

    def would_extend(self, sequence: Sequence, hit: Hit) -> list[bytes]:
        """The hashes that would make a hit longer, if another sequence were to offer one of them next."""
        return self.usable_hashes(sequence)[hit.columns : hit.columns + 1]

    def to_start(self, sequence: Sequence, hit: Hit) -> list[int]:
        """How many of each pool's available blocks a waiting sequence needs for its known tokens."""
        return [
            pool.count_idle(blocks) + blocks.count(NULL_BLOCK) + self._to_come(pool, sequence, hit.columns, len(blocks))
            for pool, blocks in zip(self.pools, hit.blocks, strict=True)
        ]

    def to_continue(self, sequence: Sequence) -> list[int]:
        """The same for a sequence that has started."""
        return [
            self._to_come(pool, sequence, sequence.columns, len(blocks))
            for pool, blocks in zip(self.pools, sequence.blocks, strict=True)
        ]

    def attach(self, sequence: Sequence, hit: Hit, step: Step) -> None:
        """Start a sequence that has just taken its slot after `hit`."""
        sequence.blocks = hit.blocks
        sequence.columns = sequence.published = hit.columns
        sequence.computed = hit.columns * self.block_size
        for index, blocks in enumerate(hit.blocks):
            self.pools[index].share(blocks)
            _announce(step, index, sequence, blocks)

    def grow(self, sequence: Sequence, length: int, step: Step) -> bool:
        """Make room for `length` tokens in every pool, or in none."""
        count = -(-length // self.block_size) - sequence.columns
        if count <= 0:
            return True
        for pool in self.pools:
            if pool.available < count:
                return False
        sequence.columns += count
        for index, pool in enumerate(self.pools):
            blocks = pool.allocate(count)
            sequence.blocks[index] += blocks
            _announce(step, index, sequence, blocks)
        return True

    def advance(self, sequence: Sequence) -> None:
        """Publish the blocks that have filled up, and release those that have left their window.

        Neither goes by drafts, which may yet be rejected: a block is full only of committed tokens.
        """
        self._hash(sequence, min(sequence.computed, len(sequence.tokens)) // self.block_size)
        full = min(sequence.computed // self.block_size, len(sequence.hashes))
        for pool, blocks in zip(self.pools, sequence.blocks, strict=True):
            first = sequence.columns - len(blocks)
            start = max(first, sequence.published)
            if start < full:
                pool.publish(sequence.hashes[start:full], blocks[start - first : full - first])
            if behind := pool.first_column(sequence.settled) - first:
                pool.release(blocks[:behind])
                del blocks[:behind]
        sequence.published = full

    def detach(self, sequence: Sequence) -> None:
        self.advance(sequence)
        for pool, blocks in zip(self.pools, sequence.blocks, strict=True):
            pool.release(reversed(blocks))  # the end of a prefix is useless without its start, so it goes first
        sequence.blocks = []

    def withdraw(self, sequence: Sequence) -> None:
        """Stop offering the blocks of a sequence that has ended."""
        for pool in self.reusable_pools:
            for digest in sequence.hashes:
                pool.withdraw(digest)

    def _to_come(self, pool: BlockPool, sequence: Sequence, columns: int, held: int) -> int:
        length = len(sequence.tokens)
        return min(-(-length // self.block_size) - columns, self.peak(pool, length) - held)

    def _hash(self, sequence: Sequence, columns: int) -> None:
        """Extend a sequence's chain of hashes to `columns` blocks, unless it may share nothing."""
        if len(sequence.hashes) >= columns or (not self._reuse_blocks and sequence.group is None):
            return
        # With reuse off, a salt keeps a group's blocks to its own siblings.
        salt = b"" if self._reuse_blocks else str(sequence.group).encode()
        extend_hashes(sequence, columns, self.block_size, salt)


def _announce(step: Step, pool: int, sequence: Sequence, blocks: list[int]) -> None:
    """Tell the device's block table that `blocks` are the sequence's last columns."""
    if blocks:
        step.new_blocks.append(TableEntries(pool, sequence.slot, sequence.columns - len(blocks), blocks.copy()))
