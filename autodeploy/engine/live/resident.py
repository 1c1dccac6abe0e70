"""One device's part of a running model. With several ranks, each has one."""

from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from autodeploy.compiler.loading import load_network, warm_runner
from autodeploy.configs.schema import Config
from autodeploy.core.cache_spec import SizedPool
from autodeploy.custom_ops.host_table import host_table
from autodeploy.custom_ops.linear.packed_linear import pack_weight, replace_packed
from autodeploy.engine.live.new_weights import Read, WeightReaders
from autodeploy.engine.live.transport import NewWeights
from autodeploy.images.extension import images_of
from autodeploy.lora.slots import AdapterInputs, Slots
from autodeploy.model.load import resident_values
from autodeploy.model.source import Source
from autodeploy.runtime.runner import Runner
from autodeploy.runtime.sleeping_memory import SleepingMemory
from autodeploy.transforms.lora.sites import SLOTS_INPUT, TILES_INPUT, sites_of
from autodeploy.transforms.program import Program


class Resident:
    def __init__(self, source: Source, program: Program, config: Config) -> None:
        self._program = program
        self._config = config
        self.network = load_network(source, program, config)
        self.readers = WeightReaders(source, program, config)
        self.adapters = Slots(program.lora.slots if program.lora else 0, sites_of(program), self.network.constants)
        if program.lora:
            program.providers |= dict.fromkeys((SLOTS_INPUT, TILES_INPUT), partial(AdapterInputs, self.adapters))
        self._memories: dict[str, SleepingMemory] = {}  # The keys are the tags of `wake_up`.
        if config.enable_sleep_mode and program.device.type == "cuda":
            self._memories = {tag: SleepingMemory(program.device) for tag in ("weights", "kv_cache")}
            on_host = {node.name for node in program.calls(host_table)}
            on_device = [held for name, held in self.network.constants.items() if name not in on_host]
            self._memories["weights"].adopt(_tensors(on_device))

    def warm_runner(self, pools: list[SizedPool]) -> Runner:
        memory = self._memories.get("kv_cache")
        return warm_runner(self.network, self._program, pools, self._config, memory.empty if memory else None)

    def update(self, weights: NewWeights) -> bool:
        self.overwrite(self.readers.open(weights, self._program.device))
        self.update_tower(weights)
        return True

    def update_tower(self, weights: NewWeights) -> None:
        images = images_of(self._program)
        if images and (read := self.readers.tower(weights, self._program.device)):
            images.tower.load(read)

    @torch.inference_mode()
    def overwrite(self, read: Read) -> None:
        """Runs the load plan again, into the tensors that the captured graphs read."""
        self.adapters.clear()
        for node, value in resident_values(self._program.graph, read, tidy=False, loaded=self.network.constants):
            overwrite = replace_packed if node.target is pack_weight else _copy
            for old, new in zip(_tensors(self.network.constants[node.name]), _tensors(value), strict=True):
                overwrite(old, new)
        self.readers.remember(read)
        self.wait()

    def sleep(self, keep_weights: bool) -> bool:
        self.wait()
        for tag, memory in self._memories.items():
            memory.release(keep_contents=keep_weights and tag == "weights")
        torch.cuda.empty_cache()
        return True

    def wake(self, tag: str) -> bool:
        if tag in self._memories:
            self._memories[tag].restore()
        return True

    def wait(self) -> bool:
        if self._program.device.type == "cuda":
            torch.cuda.synchronize(self._program.device)
        return True


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _copy(old: Tensor, new: Tensor) -> None:
    if not old.is_mkldnn:
        # An expanded axis has one value, and may be written only once.
        once = tuple(slice(1) if stride == 0 else slice(None) for stride in old.stride())
        old = old[once]
        new = new[once]
    old.copy_(new)
