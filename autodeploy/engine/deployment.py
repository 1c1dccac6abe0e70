"""Start a model: plan it, load it, warm it up."""

import logging
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import torch

from autodeploy.compiler.compiler import verify_transforms
from autodeploy.compiler.planner import plan
from autodeploy.configs.schema import Config
from autodeploy.core.generation_config import GenerationConfig
from autodeploy.custom_ops.launch import compiles
from autodeploy.engine.adapters.catalog import Catalog
from autodeploy.engine.adapters.library import Library
from autodeploy.engine.distributed import torchrun
from autodeploy.engine.distributed.placement import local_placements
from autodeploy.engine.distributed.ranks import Ranks
from autodeploy.engine.distributed.remote_runner import RemoteRunner
from autodeploy.engine.distributed.shard import Shard
from autodeploy.engine.encoding.encoder import Encoder
from autodeploy.engine.engine import Engine
from autodeploy.engine.intake import Intake, ModelFacts
from autodeploy.engine.live.control import Control
from autodeploy.engine.live.resident import Resident
from autodeploy.engine.self_test import self_test, self_test_with_image
from autodeploy.errors import RequestError
from autodeploy.images.extension import image_facts
from autodeploy.images.prompts import ImageFacts
from autodeploy.model.generation_config import read_generation_config
from autodeploy.model.task import Task
from autodeploy.runtime.devices import running_on
from autodeploy.scheduling.scheduler import Counts
from autodeploy.scheduling.sequence import Sequence
from autodeploy.scheduling.settings import schedulers
from autodeploy.speculation.extension import speculation_of

log = logging.getLogger("autodeploy")


class Deployment:
    """A loaded model, warmed up for what it is for. Dropping the last reference frees its device memory."""

    def __init__(self, model: str, config: Config, enter_stage: Callable[[str], None] = lambda _: None) -> None:
        """`enter_stage` is told each stage of the start as it begins."""
        started = time.perf_counter()
        self._config = config
        self._ranks = _start_ranks(config)  # They import while this process plans.
        self._encoder: Encoder | None = None
        self.threads = ThreadPoolExecutor(thread_name_prefix="beside-the-loop")
        if self._ranks:
            weakref.finalize(self, self._ranks.close)
        try:
            self._start(model, self._ranks, enter_stage)
        except BaseException:
            self.close()
            raise
        self._compiles_when_ready = self._compiles()
        place = f"{config.world_size} ranks of {self.plan.program.device.type}" if self._ranks else self.device
        log.info("%s is ready on %s in %s after %.1f s.", model, place, self.plan.dtype, time.perf_counter() - started)

    def _start(self, model: str, ranks: Ranks | None, enter_stage: Callable[[str], None]) -> None:
        config = self._config
        for location in config.lora_modules.values():
            from autodeploy.lora.reader import locate_adapter  # It imports PEFT, which takes seconds.

            locate_adapter(location)  # A wrong path should not wait for the weights.
        enter_stage("tracing the model")
        ask_ranks = partial(ranks.run, Shard.least_free_memory) if ranks else None
        self.plan = plan(model, config, ask_ranks=ask_ranks)
        if self.plan.source.weights_change_the_graph():
            self.plan = plan(model, config, ask_ranks=ask_ranks)
        for line in self.plan.slow_paths:
            log.warning("Slow path: %s", line)
        source = self.plan.source
        program = self.plan.program
        self.device = torch.device("cpu") if ranks else program.device  # of this process
        self.generates = source.task is Task.GENERATE
        self.tokenizer = source.tokenizer()
        if self.generates:
            self._generation_config = read_generation_config(source.files, source.model_config, config)
            GenerationConfig(self._generation_config, program.vocab_size)  # A refusal should not wait for the weights.
        with running_on(self.device), compiles.warming_up():
            if config.verify:
                enter_stage("verifying the transforms")
                verify_transforms(source, config, self.device, self.plan.max_seq_len)
            enter_stage("loading the weights")
            if ranks:
                ranks.run(Shard.load, model, config, self.plan.max_seq_len, self.plan.sized_pools)
                self._remote = RemoteRunner(ranks)
            else:
                self._resident = Resident(source, program, config)
            self._images = image_facts(source, config)
            self.adapters = Library(self.plan, ranks or self._resident)
            enter_stage("warming up")
            if self.generates:
                self._engine = self._start_engine()
                self._control = Control(self.plan, self._engine, ranks or self._resident)
            else:
                self._encoder = self._start_encoder()
        self.facts = self._describe()
        self._intake = Intake(self.tokenizer, self.facts, is_own=True)

    @property
    def engine(self) -> Engine:
        self._need_generation()
        return self._engine

    @property
    def intake(self) -> Intake:
        self._need_generation()
        return self._intake

    @property
    def control(self) -> Control:
        if not self.generates:
            raise RequestError("Only a model that generates text can sleep or take new weights. Start this one anew.")
        return self._control

    @cached_property
    def catalog(self) -> Catalog:
        """For a caller in this process."""
        return Catalog(self._config, self._intake, self.adapters.load, self.adapters.released.append)

    def prepare_for(self, sequence: Sequence) -> None:
        """This goes before `engine.add`, and raises if the sequence cannot run now."""
        self.control.check_ready()
        self.adapters.prepare(sequence, self.control.has_new_weights)

    @property
    def encoder(self) -> Encoder:
        """A language model warms this up on first use, since most never encode."""
        if self.generates:
            self._control.check_ready()
        if self._encoder is None:
            with running_on(self.device), compiles.warming_up():
                self._encoder = self._start_encoder()
        return self._encoder

    def _need_generation(self) -> None:
        if not self.generates:
            raise RequestError(f"{self.plan.source.files.name} does not generate text. Use encode or score.")

    def _start_engine(self) -> Engine:
        """Allocate the caches, capture the graphs and run the self-test."""
        program = self.plan.program
        pools = self.plan.sized_pools
        config = self._config
        new_scheduler = schedulers(pools, config, on_gpu=program.device.type == "cuda")
        runner = self._remote if self._ranks else self._resident.warm_runner(pools)
        self_test(self.plan, runner, config)
        if isinstance(self._images, ImageFacts):
            self_test_with_image(self.plan, runner, self._images, self.tokenizer)
        # On a CPU nothing runs beside the host, and a step launched ahead of a stop would be pure waste.
        overlap = program.device.type == "cuda"
        speculation = speculation_of(program)
        return Engine(new_scheduler, runner, overlap, speculation.policy() if speculation else None)

    def _start_encoder(self) -> Encoder:
        if self.plan.program.lora:
            raise RequestError("A model with room for adapters only generates. Encode without enable_lora.")
        if self._ranks:
            raise RequestError("A model that is split over several ranks only generates. Encode with world_size 1.")
        return Encoder(self.plan.source, self.plan.program, self._resident.network, self.tokenizer, self._config)

    def _describe(self) -> ModelFacts:
        source = self.plan.source
        config = self._config
        if not self.generates:
            max_len = self.encoder.facts.max_len
            return ModelFacts({}, source.vocab_size, max_len, capacity=None, chat_config=config.chat_config)
        capacity = self._engine.scheduler.capacity
        vocab_size = self.plan.program.vocab_size
        limits = vocab_size, self.plan.max_seq_len, capacity
        return ModelFacts(self._generation_config, *limits, config.seed, config.chat_config, self._images)

    def stats(self) -> dict[str, Any]:
        scheduler = self.engine.scheduler if self.generates else None
        used = scheduler.blocks_in_use() if scheduler else []
        return {
            "kv_pools": [{**pool, "blocks_in_use": count} for pool, count in zip(self.plan.pools, used, strict=True)],
            "transforms": dict(self.plan.program.matches),
            "slow_paths": self.plan.slow_paths,
            "compiles_after_warmup": self._compiles() - self._compiles_when_ready,
            "max_seq_len": self.facts.max_seq_len,
            **asdict(scheduler.counts if scheduler else Counts()),
            "loaded_adapters": len(self.adapters),
            "sleep_level": self.control.sleep_level if self.generates else 0,
            "running": scheduler.running if scheduler else 0,
            "waiting": scheduler.waiting if scheduler else 0,
        }

    def check_ranks(self) -> None:
        """Raise if a rank has failed, which otherwise only the next step would show."""
        if self._ranks:
            self._ranks.check()

    def close(self) -> None:
        if self._ranks:
            self._ranks.close()

    def _compiles(self) -> int:
        return self._remote.compiles if self._ranks else compiles.total()


def _start_ranks(config: Config) -> Ranks | None:
    if config.world_size == 1:
        return None
    torchrun.claim(config)
    return Ranks(local_placements(config))
