"""One rank's part of a model. Every rank is called with the same arguments, in the same order."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from autodeploy.compiler.compiler import compile_program, quiet
from autodeploy.configs.schema import Config
from autodeploy.core.cache_spec import SizedPool
from autodeploy.core.step import Step, StepResult
from autodeploy.custom_ops.launch import compiles
from autodeploy.engine.distributed.placement import Placement
from autodeploy.engine.live.resident import Resident
from autodeploy.lora.weights import AdapterWeights
from autodeploy.model.source import Source
from autodeploy.runtime.devices import free_memory
from autodeploy.runtime.runner import Masks
from autodeploy.transforms.plugins import load_plugins
from autodeploy.transforms.program import Rank


class Outcome(NamedTuple):
    result: StepResult
    compiles: int  # This counts those of rank 0 so far.


class Shard:
    def __init__(self, placement: Placement, group: dist.ProcessGroup) -> None:
        """`group` is on the host, and waits for any length of time."""
        self._rank = Rank(placement.rank, placement.world_size)
        self._device = torch.device(placement.device)
        self._group = group

    def least_free_memory(self) -> int:
        dist.all_reduce(torch.zeros(1, device=self._device))  # NCCL allocates its buffers on first use
        dist.all_reduce(free := torch.tensor(free_memory(self._device)), dist.ReduceOp.MIN, self._group)
        return int(free)

    def load(self, model: str, config: Config, max_seq_len: int, pools: list[SizedPool]) -> bool:
        with quiet():  # planning has given these notices
            load_plugins(config)
            source = Source(model, config, self._device, with_images=True)
            program = compile_program(source, config, self._device, max_seq_len, self._rank)
        self._resident = Resident(source, program, config)
        dist.barrier(self._group)  # a slow disk could outlast NCCL's patience
        self._runner = self._resident.warm_runner(pools)
        gc.collect()
        gc.freeze()  # or each full collection would stall all ranks
        return True

    def on_resident(self, method: Callable[..., bool], *arguments: object) -> bool:
        done = method(self._resident, *arguments)
        dist.barrier(self._group)  # The caller hears only from rank 0.
        return done

    def add_adapter(self, digest: str, weights: AdapterWeights) -> None:
        self._resident.adapters.add(digest, weights)

    def remove_adapter(self, digest: str) -> None:
        self._resident.adapters.remove(digest)

    def forward(self, step: Step) -> None:
        self._step = step
        self._runner.forward(step)

    def sample(self, masks: Masks | None) -> Callable[[], Outcome]:
        arriving = self._runner.sample(self._step, masks)
        return lambda: Outcome(arriving.wait(), compiles.total())
