"""Whether a model is asleep or has its weights, and the calls that change that. No request may be running in them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from autodeploy.compiler.planner import Plan
from autodeploy.engine.distributed.ranks import Ranks
from autodeploy.engine.distributed.shard import Shard
from autodeploy.engine.engine import Engine
from autodeploy.engine.live.new_weights import WeightReaders
from autodeploy.engine.live.resident import Resident
from autodeploy.engine.live.transport import NewWeights, on_disk
from autodeploy.errors import RequestError, UnavailableError
from autodeploy.runtime.devices import running_on

_TAGS = ("weights", "kv_cache")


class Control:
    def __init__(self, plan: Plan, engine: Engine, holder: Resident | Ranks) -> None:
        self._plan = plan
        self._engine = engine
        self._holder = holder
        self._asleep: set[str] = set()
        self._has_weights = True
        self.has_new_weights = False

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    @property
    def sleep_level(self) -> int:
        """0 is awake."""
        if not self._asleep:
            return 0
        return 1 if self._has_weights else 2

    def check_ready(self) -> None:
        if self._asleep:
            raise UnavailableError("The model is asleep. Call wake_up.")
        if not self._has_weights:
            raise UnavailableError("The model's weights were dropped, or only partly replaced. Call update_weights.")

    def reset_prefix_cache(self) -> None:
        self._on_every_device(Resident.wait)
        self._engine.reset()

    def update_weights(self, weights: NewWeights) -> None:
        if "weights" in self._asleep:
            raise RequestError('The weights are asleep. Call wake_up first, or wake_up(tags=["weights"]).')
        if isinstance(self._holder, Resident):
            with running_on(self._plan.program.device):  # Too little memory is then an error, and not a crash.
                read = self._holder.readers.open(weights, self._plan.program.device)
                self._holder.readers.check(read)
                self._holder.readers.tower(weights, torch.device("cpu"))
                self._begin_update()
                self._holder.overwrite(read)
                self._holder.update_tower(weights)
        else:
            # An error in a rank ends them all, so the weights are checked here.
            readers = WeightReaders(self._plan.source, self._plan.program, self._plan.config)
            readers.check(readers.open(weights, torch.device("cpu")))
            readers.tower(weights, torch.device("cpu"))
            with on_disk(weights) as folder:
                self._begin_update()
                self._on_every_device(Resident.update, folder)
        self._has_weights = True

    def sleep(self, level: int) -> None:
        if level not in (1, 2):
            raise RequestError(f"level must be 1, which keeps the weights on the host, or 2, not {level!r}.", "level")
        if self._plan.program.device.type == "cuda" and not self._plan.config.enable_sleep_mode:
            raise RequestError("The model's memory cannot be given back. Start it with enable_sleep_mode.")
        self.reset_prefix_cache()
        self._asleep = set(_TAGS)
        self._has_weights = self._has_weights and level == 1
        self._on_every_device(Resident.sleep, level == 1)

    def wake_up(self, tags: Sequence[str] | None) -> None:
        if isinstance(tags, str) or not set(tags or ()) <= set(_TAGS):
            raise RequestError(f"tags must be a list of weights or kv_cache, not {tags!r}.", "tags")
        for tag in tags or _TAGS:
            self._on_every_device(Resident.wake, tag)
            self._asleep.discard(tag)

    def _begin_update(self) -> None:
        self.reset_prefix_cache()
        self.has_new_weights = True
        self._has_weights = False  # If the update is interrupted, no request is answered from two versions.

    def _on_every_device(self, method: Callable[..., bool], *arguments: Any) -> None:
        if isinstance(self._holder, Resident):
            method(self._holder, *arguments)
        else:
            self._holder.run(Shard.on_resident, method, *arguments)
