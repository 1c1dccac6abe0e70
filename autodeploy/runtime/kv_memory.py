"""The caches and block tables on the device, which are graph inputs like any other."""

from collections.abc import Callable, Mapping
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from autodeploy.core.cache_spec import SizedPool, StateSpec
from autodeploy.core.step import Step, TableEntries
from autodeploy.runtime.block_copier import BlockCopier
from autodeploy.runtime.transfer import upload
from autodeploy.transforms.program import Program

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class KvMemory:
    """The provider of a program's caches and block tables."""

    def __init__(
        self, program: Program, pools: list[SizedPool], max_batch_size: int, allocate: Allocate | None = None
    ) -> None:
        allocate = allocate or (lambda shape, dtype: torch.empty(shape, dtype=dtype, device=program.device))
        # Zero is the null block, and the extra row, which padding uses, never holds another.
        self._tables = torch.zeros(table_shape(program, max_batch_size), dtype=torch.int32, device=program.device)
        self.tensors = dict(zip(program.tables, self._tables, strict=True))  # The keys are their names in the graph.
        blocks: list[Tensor] = []  # Each pool has a view whose first axis is the block.
        for names, sized in zip(program.tables.values(), pools, strict=True):
            spec = sized.pool.spec
            shape = spec.shape(1 + sized.blocks + sized.states, sized.tokens_per_block)
            # No op reads what was never written, and on a CPU untouched pages cost nothing.
            caches = allocate((len(names), *shape), getattr(torch, spec.dtype))
            self.tensors.update(zip(names, caches, strict=True))
            blocks.append(caches.movedim(1 if isinstance(spec, StateSpec) else 2, 0))
        self._copier = BlockCopier(blocks, pools)

    def prepare(self, step: Step) -> None:
        self._copier.join()
        self.assign(step.new_blocks)
        for copy in step.copies:
            self._copier.copy(copy)
        if step.background_copies:
            self._copier.start(step.background_copies)

    def inputs(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.tensors

    def assign(self, new_blocks: list[TableEntries]) -> None:
        """Write the entries into the block tables, in one copy."""
        if not new_blocks:
            return
        _, slots, columns = self._tables.shape
        cells = []
        for pool, slot, first_column, blocks in new_blocks:
            first = (pool * slots + slot) * columns + first_column
            cells.append(range(first, first + len(blocks)))
        places = np.fromiter(chain.from_iterable(cells), np.int64)
        values = np.fromiter(chain.from_iterable(entries.blocks for entries in new_blocks), np.int32)
        device = self._tables.device
        self._tables.view(-1).index_copy_(0, upload(places, device), upload(values, device))


def table_shape(program: Program, max_batch_size: int) -> tuple[int, int, int]:
    return len(program.tables), max_batch_size + 1, -(-program.max_seq_len // program.tokens_per_block)
