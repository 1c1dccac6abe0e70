"""The cache of a model with a recurrent state, which can continue only where that state was kept."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from autodeploy.core.cache_spec import NULL_BLOCK, SizedPool
from autodeploy.core.step import Step
from autodeploy.scheduling.kv_cache import Hit, KvCache
from autodeploy.scheduling.request import Request

_REMEMBERED_BLOCKS = 1 << 16  # of earlier prompts, to find where a new one parts from them


@dataclass(frozen=True)
class SnapshotPoints:
    """Where a request's state is kept for others."""

    interval: int | None = None  # in tokens, a whole number of blocks
    at_branches: bool = False


class HybridCache(KvCache):
    """A running request's state belongs to its slot. The last pool's blocks are snapshots: copies of a state.

    A hit copies a snapshot back, so none is held for reading, and one is taken only if a block is available. So no
    request ever waits for that pool.
    """

    def __init__(self, pools: list[SizedPool], max_num_tokens: int, reuse_blocks: bool, points: SnapshotPoints) -> None:
        super().__init__(pools, max_num_tokens, reuse_blocks)
        self._snapshots = self.pools.pop()
        self._points = points if reuse_blocks and self._snapshots.sized.blocks else SnapshotPoints()
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # least recently used first
        self._branches: dict[Request, int] = {}  # for each running request, the column that ends at its branch, or -1
        self._unwritten: defaultdict[Request, dict[int, int]] = defaultdict(dict)  # snapshots, by their column

    def in_use(self) -> list[int]:
        return [*super().in_use(), len(self._branches) + self._snapshots.in_use]

    def find(self, request: Request) -> Hit:
        return self._find(request, [*self.pools, self._snapshots])

    def offers_next(self, request: Request) -> list[bytes]:
        ahead = self._snapshot_columns(request, request.computed // self.block_size, len(request.hashes))
        return [request.hashes[column] for column in ahead[:1]]

    def would_extend(self, request: Request, hit: Hit) -> list[bytes]:
        return self.usable_hashes(request)[hit.columns :]

    def to_start(self, request: Request, hit: Hit) -> list[int]:
        return super().to_start(request, Hit(hit.columns, hit.blocks[:-1]))

    def attach(self, request: Request, hit: Hit, step: Step) -> None:
        *blocks, snapshot = hit.blocks
        super().attach(request, Hit(hit.columns, blocks), step)
        step.restored += tuple((request.slot, block) for block in snapshot)
        self._snapshots.share(snapshot)
        self._snapshots.release(snapshot)  # it is now the most recently used
        self._branches[request] = self._branch(request) if self._points.at_branches else -1

    def grow(self, request: Request, length: int, step: Step) -> bool:
        first = request.columns
        if not super().grow(request, length, step):
            return False
        if self._snapshots.sized.blocks:
            # When short of blocks, a branch is worth the most, and then the longest prefix.
            wanted = sorted(self._snapshot_columns(request, first, request.columns), key=self._branches[request].__eq__)
            wanted = wanted[max(0, len(wanted) - self._snapshots.available) :]
            taken = dict(zip(wanted, self._snapshots.allocate(len(wanted)), strict=True))
            self._unwritten[request] |= taken
            step.new_blocks += [
                (len(self.pools), request.slot, column, taken.get(column, NULL_BLOCK))
                for column in range(first, request.columns)
            ]
        return True

    def advance(self, request: Request) -> None:
        super().advance(request)
        unwritten = self._unwritten[request]
        for column in [column for column in unwritten if column < request.published]:
            block = [unwritten.pop(column)]
            self._snapshots.publish([request.hashes[column]], block)
            self._snapshots.release(block)

    def detach(self, request: Request) -> None:
        super().detach(request)
        self._snapshots.release(self._unwritten.pop(request).values())
        del self._branches[request]

    def _snapshot_columns(self, request: Request, first: int, end: int) -> list[int]:
        interval, branch = self._points.interval, self._branches[request]
        return [
            column
            for column in range(first, end)
            if column == branch or (interval and (column + 1) * self.block_size % interval == 0)
        ]

    def _branch(self, request: Request) -> int:
        """The last column that the request has in common with an earlier one. Remembers it for later ones."""
        hashes, seen = request.hashes, self._seen
        usable = (len(request.tokens) - 1) // self.block_size
        common = next((column for column in range(usable) if hashes[column] not in seen), usable)
        for digest in reversed(hashes):  # so that a prompt's end is forgotten before its start
            seen[digest] = None
            seen.move_to_end(digest)
        while len(seen) > _REMEMBERED_BLOCKS:
            seen.popitem(last=False)
        return common - 1
