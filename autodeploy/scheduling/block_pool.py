"""The blocks of one pool: who holds them, and which can be found again by their content."""

from collections import OrderedDict
from collections.abc import Container, Iterable
from itertools import islice, repeat

from autodeploy.core.cache_spec import NULL_BLOCK, SizedPool


class BlockPool:
    """A block is held by sequences, or idle (published, and evicted only when nothing is empty), or empty."""

    def __init__(self, sized: SizedPool) -> None:
        self.sized = sized
        self.evicted: list[tuple[bytes, int]] | None = None  # If this is a list, each eviction adds its hash and block.
        self._holders: dict[int, int] = {}  # a count for each held block
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._empty: list[int] = []
        self._untouched = range(NULL_BLOCK + 1, sized.blocks + 1)  # empty too; a small model has millions
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.sized.blocks - len(self._holders)

    def first_column(self, position: int) -> int:
        """The earliest block-table column that is needed to continue at `position`."""
        return self.sized.pool.spec.first_needed(position) // self.sized.tokens_per_block

    def allocate(self, count: int) -> list[int]:
        """Hold `count` blocks for writing. That many must be available."""
        blocks = [self._empty.pop() for _ in range(min(count, len(self._empty)))]
        fresh = self._untouched[: count - len(blocks)]
        self._untouched = self._untouched[len(fresh) :]
        blocks += fresh
        for _ in range(count - len(blocks)):
            block, _ = self._idle.popitem(last=False)
            digest = self._hash_of.pop(block)
            del self._block_of[digest]
            if self.evicted is not None:
                self.evicted.append((digest, block))
            blocks.append(block)
        self._holders.update(dict.fromkeys(blocks, 1))
        return blocks

    def next_evictions(self, count: int) -> list[tuple[bytes, int]]:
        """The hashes and blocks that allocating `count` blocks would evict."""
        evictions = max(0, count - len(self._empty) - len(self._untouched))
        return [(self._hash_of[block], block) for block in islice(self._idle, evictions)]

    def share(self, blocks: list[int]) -> None:
        """Hold published blocks for reading."""
        holders = self._holders
        for block in blocks:
            if block in holders:
                holders[block] += 1
            else:
                del self._idle[block]
                holders[block] = 1

    def release(self, blocks: Iterable[int]) -> None:
        """Let go of blocks. Those that come first are evicted first."""
        holders = self._holders
        for block in blocks:
            if others := holders.pop(block) - 1:
                holders[block] = others
            elif block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def publish(self, hashes: list[bytes], blocks: list[int]) -> None:
        """Offer full blocks for reuse. Nothing writes to them again until they are evicted."""
        for digest, block in zip(hashes, blocks, strict=True):
            # The newer of two copies wins, so that a chain of blocks ages together.
            if digest in self._block_of:
                self.withdraw(digest)
            self._block_of[digest] = block
            self._hash_of[block] = digest

    def withdraw(self, digest: bytes) -> None:
        """Stop offering a block, if it is offered. Those who hold it keep it."""
        if block := self._block_of.pop(digest, None):
            del self._hash_of[block]
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block)

    def find(self, hashes: list[bytes], columns: int, elsewhere: Container[bytes] = ()) -> tuple[int, list[int]]:
        """The most columns, up to `columns`, after which this pool can continue, and the blocks that it needs.

        A block whose hash is only `elsewhere` counts too, and is given as NULL_BLOCK.
        """
        while True:
            first = self.first_column(columns * self.sized.tokens_per_block)
            wanted = hashes[first:columns]
            blocks = list(map(self._block_of.get, wanted, repeat(NULL_BLOCK)))
            if NULL_BLOCK in blocks:
                for index in range(blocks.index(NULL_BLOCK), len(blocks)):
                    if blocks[index] == NULL_BLOCK and wanted[index] not in elsewhere:
                        del blocks[index:]
                        break
            if first + len(blocks) == columns:
                return columns, blocks
            columns = first + len(blocks)  # every longer hit needs the missing block too

    def count_idle(self, blocks: list[int]) -> int:
        return sum(map(self._idle.__contains__, blocks))
