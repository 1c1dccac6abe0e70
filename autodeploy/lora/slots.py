"""One device's adapters: all that are loaded wait in host memory, and those that a step needs are in slots."""

from collections.abc import Mapping

import numpy as np

from autodeploy.core.lora_request import ADAPTER
from autodeploy.core.providers import Limits
from autodeploy.core.step import Step
from autodeploy.custom_ops.lora.tiles import BASE
from autodeploy.lora.staging import Copy, stage
from autodeploy.lora.weights import AdapterWeights
from autodeploy.runtime.transfer import staged
from autodeploy.transforms.lora.sites import BaseModelOnly, Site


class Slots:
    """Adapters go by their digests. Any thread may add and remove them."""

    def __init__(self, count: int, sites: list[Site], constants: Mapping[str, object]) -> None:
        self.count = count
        self._sites = sites
        self._constants = constants
        self._on_host: dict[str, list[Copy]] = {}
        self._slot_of: dict[str, int] = {}  # The least recently used comes first.

    def add(self, digest: str, weights: AdapterWeights) -> None:
        self._on_host[digest] = stage(weights, self._sites, self._constants)

    def remove(self, digest: str) -> None:
        del self._on_host[digest]

    def clear(self) -> None:
        """The slots' memory has been overwritten."""
        self._slot_of.clear()

    def place(self, digests: set[str]) -> Mapping[str, int]:
        """Have all of these in slots. The copies follow the steps in flight on the stream, so any other may go."""
        for digest in digests & self._slot_of.keys():
            self._slot_of[digest] = self._slot_of.pop(digest)
        for digest in sorted(digests - self._slot_of.keys()):
            assert len(digests) <= self.count, "the scheduler runs no more adapters than there are slots"
            free = set(range(self.count)).difference(self._slot_of.values())
            slot = min(free) if free else self._slot_of.pop(next(iter(self._slot_of)))
            for targets, source in self._on_host[digest]:
                targets[slot].copy_(source, non_blocking=True)
            self._slot_of[digest] = slot
        return self._slot_of


class AdapterInputs(BaseModelOnly):
    """Tells the graph each row's slot."""

    def __init__(self, slots: Slots, limits: Limits) -> None:
        super().__init__(slots.count, limits)
        self._store = slots
        self._digests: list[str | None] = [None] * limits.max_batch_size  # by the sequences' own slots
        self._uploaded: tuple[list[int], list[int]] | None = None

    def prepare(self, step: Step) -> None:
        for admission in step.admitted:
            digest = admission.extras.get(ADAPTER)
            self._digests[admission.slot] = digest if isinstance(digest, str) else None
        digests = [self._digests[slot] for slot in step.slots]
        slot_of = self._store.place(set(filter(None, digests)))
        span_slots = [slot_of[digest] if digest else BASE for digest in digests]
        if (span_slots, step.lengths) != self._uploaded:  # Most decode steps are like the one before.
            packed = self._pack(np.array(span_slots, np.int32).repeat(step.lengths))
            self._packed.copy_(staged(packed, self._packed.device), non_blocking=True)
            self._uploaded = span_slots, step.lengths
