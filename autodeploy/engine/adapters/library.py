"""The adapters that an engine has loaded, by their digests. catalog.py is the caller's side."""

import threading
from collections import deque
from dataclasses import dataclass

from autodeploy.compiler.planner import Plan
from autodeploy.core.lora_request import ADAPTER
from autodeploy.engine.distributed.ranks import Ranks
from autodeploy.engine.distributed.shard import Shard
from autodeploy.engine.live.resident import Resident
from autodeploy.errors import RequestError
from autodeploy.lora.weights import AdapterWeights
from autodeploy.scheduling.sequence import Sequence
from autodeploy.transforms.lora.sites import sites_of

_STALE = (
    "This adapter is worked out from the base model's weights, as DoRA and saved biases or embeddings are, and "
    "update_weights has replaced those. Start the model anew from the new weights."
)


@dataclass
class _Loaded:
    reads_base: bool
    unsent: AdapterWeights | None  # The ranks of a split model get it with its first request.
    holders: int = 0


class Library:
    def __init__(self, plan: Plan, holder: Resident | Ranks) -> None:
        if plan.program.lora:
            from autodeploy.lora.reader import AdapterReader  # PEFT's import is slow.

            self._reader = AdapterReader(plan.source, sites_of(plan.program))
        # Any thread appends a digest here, once for each `load`, when none of its sequences has the adapter any more.
        self.released: deque[str] = deque()
        self._holder = holder
        self._loaded: dict[str, _Loaded] = {}
        self._lock = threading.Lock()  # It guards the counts of holders.
        self._loading = threading.Lock()  # Adapters load one at a time, which bounds their memory.

    def __len__(self) -> int:
        return len(self._loaded)

    def load(self, location: str) -> str:
        """Gives the adapter's digest. It may run beside the engine's loop."""
        with self._loading:
            weights = self._reader.read(location)
            digest = weights.digest()
            with self._lock:
                if digest in self._loaded:
                    self._loaded[digest].holders += 1
                    return digest
            if isinstance(self._holder, Resident):
                self._holder.adapters.add(digest, weights)
            unsent = weights if isinstance(self._holder, Ranks) else None
            self._loaded[digest] = _Loaded(weights.reads_base, unsent, holders=1)
            return digest

    def collect(self) -> None:
        """Drop the adapters that nobody holds any more. Only the engine's thread may call this."""
        while self.released:
            digest = self.released.popleft()
            with self._lock:
                loaded = self._loaded[digest]
                loaded.holders -= 1
                if loaded.holders:
                    continue
                del self._loaded[digest]
                if isinstance(self._holder, Resident):
                    self._holder.adapters.remove(digest)
                elif not loaded.unsent:
                    self._holder.call(Shard.remove_adapter, digest)

    def prepare(self, sequence: Sequence, base_has_changed: bool) -> None:
        """This goes before `Engine.add`, in the same thread."""
        self.collect()
        digest = sequence.extras.get(ADAPTER)
        if not isinstance(digest, str):
            return
        if (loaded := self._loaded.get(digest)) is None:
            raise RequestError("The request's adapter has been unloaded. Load it again.")
        if loaded.reads_base and base_has_changed:
            raise RequestError(_STALE)
        if loaded.unsent and isinstance(self._holder, Ranks):
            self._holder.call(Shard.add_adapter, digest, loaded.unsent)
            loaded.unsent = None
