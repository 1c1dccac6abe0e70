"""Start a model: plan it, load it, warm it up."""

import logging
import time
from typing import Any

import torch

from autodeploy.configs.schema import Config
from autodeploy.custom_ops import compiles
from autodeploy.devices import running_on
from autodeploy.engine import Engine
from autodeploy.intake import Intake
from autodeploy.model.load import load
from autodeploy.planner import Plan, plan
from autodeploy.runtime.batch import decode_shape, mixed_shape
from autodeploy.runtime.buckets import Buckets, powers_of_two
from autodeploy.runtime.kv_memory import KvMemory
from autodeploy.runtime.network import Network
from autodeploy.runtime.precompile import precompile
from autodeploy.runtime.runner import Runner
from autodeploy.scheduling.settings import schedulers

log = logging.getLogger("autodeploy")


class Deployment:
    """A warmed-up engine and the intake for it. Dropping the last reference frees its device memory."""

    def __init__(self, model: str, config: Config) -> None:
        started = time.perf_counter()
        self.plan = plan(model, config)
        source, program = self.plan.source, self.plan.program
        self.device = program.device
        tokenizer, generation_config = source.tokenizer(), source.generation_config()
        with running_on(self.device), compiles.warming_up():
            runner = _start_runner(self.plan, config)
        # On a CPU nothing runs beside the host, and a step launched ahead of a stop would be pure waste.
        self.engine = Engine(schedulers(self.plan.sized_pools, config), runner, overlap=self.device.type == "cuda")
        self.intake = Intake(
            tokenizer, generation_config, program.vocab_size, program.max_seq_len, self.engine.scheduler
        )
        self._compiles_when_ready = compiles.total()
        log.info(
            "%s is ready on %s in %s after %.1f s.", model, self.device, self.plan.dtype, time.perf_counter() - started
        )

    def stats(self) -> dict[str, Any]:
        scheduler = self.engine.scheduler
        return {
            "kv_pools": [
                {**pool, "blocks_in_use": used}
                for pool, used in zip(self.plan.pools, scheduler.blocks_in_use(), strict=True)
            ],
            "transforms": dict(self.plan.program.matches),
            "compiles_after_warmup": compiles.total() - self._compiles_when_ready,
            "preemptions": scheduler.preemptions,
            "prefix_hit_tokens": scheduler.prefix_hit_tokens,
            "running": scheduler.running,
            "waiting": scheduler.waiting,
            "max_seq_len": self.plan.max_seq_len,
        }


def _start_runner(planned: Plan, config: Config) -> Runner:
    program, batch_size = planned.program, config.max_batch_size
    on_gpu = program.device.type == "cuda"
    buckets = Buckets(
        config.cuda_graph_config if on_gpu and program.capturable else None, batch_size, config.max_num_tokens
    )
    # Kernels are specialised no finer than by powers of two, so these shapes need all that any step can.
    shapes = [mixed_shape(tokens, batch_size) for tokens in powers_of_two(config.max_num_tokens)]
    shapes += [decode_shape(size) for size in powers_of_two(min(batch_size, config.max_num_tokens))]
    if on_gpu:
        precompile(program.graph, shapes)
    names = [str(node.target) for node in program.graph.find_nodes(op="get_attr")]
    network = Network(load(program.graph, planned.source.weights(names)))
    if on_gpu:
        torch.cuda.empty_cache()  # what loading held in passing
    runner = Runner(network, KvMemory(program, planned.sized_pools, batch_size), buckets, config, program.device)
    if on_gpu:
        runner.warm_up(shapes)
    return runner
