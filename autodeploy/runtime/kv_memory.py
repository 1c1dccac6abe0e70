"""The caches and block tables on the device."""

import numpy as np
import torch

from autodeploy.core.cache_spec import SizedPool, StateSpec
from autodeploy.runtime.transfer import upload
from autodeploy.transforms.program import Program


class KvMemory:
    def __init__(self, program: Program, pools: list[SizedPool], max_batch_size: int) -> None:
        self.max_seq_len = program.max_seq_len
        self.contiguous = program.kv_cache_config.layout == "contiguous"
        # Zero is the null block, and the extra row, which padding uses, never holds another.
        self._tables = torch.zeros(table_shape(program, max_batch_size), dtype=torch.int32, device=program.device)
        self.inputs = dict(zip(program.tables, self._tables, strict=True))  # by their names in the graph
        for names, sized in zip(program.tables.values(), pools, strict=True):
            spec, rows = sized.pool.spec, 1 + sized.blocks + sized.states
            shape, dtype = spec.shape(rows, sized.tokens_per_block), getattr(torch, spec.dtype)
            # No op reads what was never written, and on a CPU untouched pages cost nothing.
            caches = torch.empty(len(names), *shape, dtype=dtype, device=program.device)
            self.inputs.update(zip(names, caches, strict=True))
            if isinstance(spec, StateSpec):
                self._states = caches[0]

    def assign(self, new_blocks: list[tuple[int, int, int, int]]) -> None:
        if new_blocks:
            *cell, blocks = np.array(new_blocks).T
            places = np.asarray(np.ravel_multi_index(cell, self._tables.shape))
            device = self._tables.device
            self._tables.view(-1).index_copy_(0, upload(places, device), upload(blocks.astype(np.int32), device))

    def restore(self, restored: tuple[tuple[int, int], ...]) -> None:
        """Copy each snapshot to a slot's state."""
        for slot, snapshot in restored:
            self._states[-1 - slot] = self._states[snapshot]


def table_shape(program: Program, max_batch_size: int) -> tuple[int, int, int]:
    return len(program.tables), max_batch_size + 1, -(-program.max_seq_len // program.tokens_per_block)
