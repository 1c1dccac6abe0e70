"""Start a model: plan it, load it, warm it up."""

import logging
import time
from functools import cached_property
from typing import Any

import torch

from autodeploy.compiler import verify_transforms
from autodeploy.configs.schema import Config
from autodeploy.custom_ops import compiles
from autodeploy.devices import running_on
from autodeploy.encoder import Encoder
from autodeploy.engine import Engine
from autodeploy.errors import RequestError
from autodeploy.intake import Intake
from autodeploy.model.load import load
from autodeploy.model.task import Task
from autodeploy.planner import plan
from autodeploy.runtime.batch import Shape, decode_shape, mixed_shape
from autodeploy.runtime.buckets import Buckets, powers_of_two
from autodeploy.runtime.kv_memory import KvMemory
from autodeploy.runtime.network import Network
from autodeploy.runtime.precompile import precompile
from autodeploy.runtime.runner import Runner
from autodeploy.scheduling.settings import schedulers
from autodeploy.self_test import self_test

log = logging.getLogger("autodeploy")


class Deployment:
    """A loaded model, warmed up for what it is for. Dropping the last reference frees its device memory."""

    def __init__(self, model: str, config: Config) -> None:
        started = time.perf_counter()
        self.plan, self._config = plan(model, config), config
        self.device, self.generates = self.plan.program.device, self.plan.source.task is Task.GENERATE
        self._tokenizer = self.plan.source.tokenizer()
        with running_on(self.device), compiles.warming_up():
            if config.verify:
                verify_transforms(self.plan.source, config, self.device, self.plan.max_seq_len)
            self._network = self._load()
            _ = self.intake if self.generates else self.encoder
        self._compiles_when_ready = compiles.total()
        seconds = time.perf_counter() - started
        log.info("%s is ready on %s in %s after %.1f s.", model, self.device, self.plan.dtype, seconds)

    @cached_property
    def engine(self) -> Engine:
        if not self.generates:
            raise RequestError(f"{self.plan.source.files.name} does not generate text. Use encode or score.")
        program, pools, config = self.plan.program, self.plan.sized_pools, self._config
        new_scheduler, on_gpu = schedulers(pools, config), self.device.type == "cuda"
        graphs = config.cuda_graph_config if on_gpu and program.capturable else None
        buckets = Buckets(graphs, config.max_batch_size, config.max_num_tokens)
        runner = Runner(self._network, KvMemory(program, pools, config.max_batch_size), buckets, config, self.device)
        if on_gpu:
            runner.warm_up(self._shapes())
        self_test(self.plan, runner, config)
        # On a CPU nothing runs beside the host, and a step launched ahead of a stop would be pure waste.
        return Engine(new_scheduler, runner, overlap=on_gpu)

    @cached_property
    def intake(self) -> Intake:
        program, generation_config = self.plan.program, self.plan.source.generation_config()
        return Intake(
            self._tokenizer, generation_config, program.vocab_size, program.max_seq_len, self.engine.scheduler
        )

    @cached_property
    def encoder(self) -> Encoder:
        """A language model warms this up on first use, since most never encode."""
        with running_on(self.device), compiles.warming_up():
            return Encoder(self.plan.source, self.plan.program, self._network, self._tokenizer, self._config)

    def stats(self) -> dict[str, Any]:
        scheduler = self.engine.scheduler if self.generates else None
        used = scheduler.blocks_in_use() if scheduler else []
        counts = "preemptions", "prefix_hit_tokens", "running", "waiting"
        return {
            "kv_pools": [{**pool, "blocks_in_use": count} for pool, count in zip(self.plan.pools, used, strict=True)],
            "transforms": dict(self.plan.program.matches),
            "compiles_after_warmup": compiles.total() - self._compiles_when_ready,
            "max_seq_len": self.plan.max_seq_len if self.generates else self.encoder.max_len,
            **{name: getattr(scheduler, name, 0) for name in counts},
        }

    def _load(self) -> Network:
        graph = self.plan.program.graph
        if self.device.type == "cuda":
            precompile(graph, self._shapes())
        names = [str(node.target) for node in graph.find_nodes(op="get_attr")]
        network = Network(load(graph, self.plan.source.weights(names)), self.device)
        torch.cuda.empty_cache()  # what loading held in passing
        return network

    def _shapes(self) -> list[Shape]:
        """Kernels are specialised no finer than by powers of two, so these shapes need all that any batch can."""
        tokens, batch_size = self._config.max_num_tokens, self._config.max_batch_size
        if not self.generates:
            return [Shape(count, decodes=0, prefills=1, rows=1) for count in powers_of_two(tokens)]
        mixed = [mixed_shape(count, batch_size) for count in powers_of_two(tokens)]
        return mixed + [decode_shape(size) for size in powers_of_two(min(batch_size, tokens))]
