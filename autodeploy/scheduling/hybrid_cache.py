"""The cache of a model with a recurrent state, which can continue only where that state was kept."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from autodeploy.core.cache_spec import NULL_BLOCK, SizedPool
from autodeploy.core.step import BlockCopy, Step, TableEntries
from autodeploy.scheduling.kv_cache import Hit, KvCache
from autodeploy.scheduling.sequence import Sequence

_REMEMBERED_BLOCKS = 1 << 16  # of earlier prompts, to find where a new one parts from them


@dataclass(frozen=True)
class SnapshotPoints:
    """Where a sequence's state is kept for others."""

    interval: int | None = None  # in tokens, a whole number of blocks
    at_branches: bool = False


class HybridCache(KvCache):
    """A running sequence's state belongs to its slot. The last pool's blocks are snapshots: copies of a state.

    A hit copies a snapshot back, so none is held for reading, and one is taken only if a block is available. So no
    sequence ever waits for that pool.
    """

    def __init__(self, pools: list[SizedPool], max_num_tokens: int, reuse_blocks: bool, points: SnapshotPoints) -> None:
        super().__init__(pools, max_num_tokens, reuse_blocks)
        self._snapshots = self.pools.pop()
        self._points = points if reuse_blocks and self._snapshots.sized.blocks else SnapshotPoints()
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # least recently used first
        self._branches: dict[Sequence, int] = {}  # for each running sequence, the column that ends at its branch, or -1
        self._unwritten: defaultdict[Sequence, dict[int, int]] = defaultdict(dict)  # snapshots, by their column

    def in_use(self) -> list[int]:
        return [*super().in_use(), len(self._branches) + self._snapshots.in_use]

    def offers_next(self, sequence: Sequence) -> list[bytes]:
        ahead = self._snapshot_columns(sequence, sequence.computed // self.block_size, len(sequence.hashes))
        return [sequence.hashes[column] for column in ahead[:1]]

    def would_extend(self, sequence: Sequence, hit: Hit) -> list[bytes]:
        return self.usable_hashes(sequence)[hit.columns :]

    def to_start(self, sequence: Sequence, hit: Hit) -> list[int]:
        return super().to_start(sequence, Hit(hit.columns, hit.blocks[:-1]))

    def attach(self, sequence: Sequence, hit: Hit, step: Step) -> None:
        *blocks, snapshot = hit.blocks
        super().attach(sequence, Hit(hit.columns, blocks), step)
        state = self._snapshots.sized.state_block(sequence.slot)
        step.copies += [BlockCopy(len(self.pools), block, state) for block in snapshot]
        self._snapshots.share(snapshot)
        self._snapshots.release(snapshot)  # it is now the most recently used
        self._branches[sequence] = self._branch(sequence) if self._points.at_branches else -1

    def grow(self, sequence: Sequence, length: int, step: Step) -> bool:
        first = sequence.columns
        if not super().grow(sequence, length, step):
            return False
        if self._snapshots.sized.blocks and sequence.columns > first:
            # When short of blocks, a branch is worth the most, and then the longest prefix.
            wanted = sorted(
                self._snapshot_columns(sequence, first, sequence.columns), key=self._branches[sequence].__eq__
            )
            wanted = wanted[max(0, len(wanted) - self._snapshots.available) :]
            taken = dict(zip(wanted, self._snapshots.allocate(len(wanted)), strict=True))
            self._unwritten[sequence] |= taken
            blocks = [taken.get(column, NULL_BLOCK) for column in range(first, sequence.columns)]
            step.new_blocks.append(TableEntries(len(self.pools), sequence.slot, first, blocks))
        return True

    def advance(self, sequence: Sequence) -> None:
        super().advance(sequence)
        unwritten = self._unwritten[sequence]
        for column in [column for column in unwritten if column < sequence.published]:
            block = [unwritten.pop(column)]
            self._snapshots.publish([sequence.hashes[column]], block)
            self._snapshots.release(block)

    def detach(self, sequence: Sequence) -> None:
        super().detach(sequence)
        self._snapshots.release(self._unwritten.pop(sequence).values())
        del self._branches[sequence]

    def _snapshot_columns(self, sequence: Sequence, first: int, end: int) -> list[int]:
        interval = self._points.interval
        branch = self._branches[sequence]
        return [
            column
            for column in range(first, end)
            if column == branch or (interval and (column + 1) * self.block_size % interval == 0)
        ]

    def _branch(self, sequence: Sequence) -> int:
        """The last column that the sequence has in common with an earlier one. Remembers it for later ones."""
        hashes = sequence.hashes
        seen = self._seen
        usable = (len(sequence.tokens) - 1) // self.block_size
        common = next((column for column in range(usable) if hashes[column] not in seen), usable)
        for digest in reversed(hashes):  # so that a prompt's end is forgotten before its start
            seen[digest] = None
            seen.move_to_end(digest)
        while len(seen) > _REMEMBERED_BLOCKS:
            seen.popitem(last=False)
        return common - 1
