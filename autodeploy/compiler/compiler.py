"""From a traced model and its settings to a Program."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import torch
from torch.fx import Graph

from autodeploy.compiler.op_costs import op_costs
from autodeploy.compiler.verify.verdict import verify
from autodeploy.configs.schema import Config
from autodeploy.custom_ops.attention.attention import attention
from autodeploy.custom_ops.launch.kernel import target_gpu
from autodeploy.errors import ConfigError
from autodeploy.images.extension import Images
from autodeploy.lora.room import lora_room
from autodeploy.model.source import Source
from autodeploy.scheduling.memory import tokens_per_block_for
from autodeploy.speculation.extension import Speculation
from autodeploy.transforms import pipeline
from autodeploy.transforms.graph import argument
from autodeploy.transforms.program import OpCosts, Program, Rank

log = logging.getLogger("autodeploy")


class Rewrite(NamedTuple):
    stage: pipeline.Stage
    seconds: float
    before: Program
    after: Program


def compile_program(
    source: Source, config: Config, device: torch.device, max_seq_len: int, rank: Rank | None = None
) -> Program:
    """Of a split model this is rank 0's part, unless another is asked for. All parts have the same sizes."""
    program = traced_program(source, config, device, max_seq_len, with_marks=True)
    program.rank = rank or program.rank
    if source.vision:
        program.extensions.append(Images(source.vision, program, config))
    if config.speculative_config:
        program.extensions.append(Speculation(config.speculative_config, source, program, config))
    for stage in pipeline.stages(config):
        pipeline.run(stage, program)
    costs = [op_costs(program, config)]
    for extension in program.extensions:
        costs += [op_costs(own, config) for own in extension.programs]
        extension.attach(program)
    slow_paths = dict.fromkeys(line for own in costs for line in own.slow_paths)
    program.costs = OpCosts(max(own.scratch_bytes for own in costs), list(slow_paths))
    return program


def rewrites(source: Source, config: Config, device: torch.device, max_seq_len: int) -> Iterator[Rewrite]:
    """Compile once more, keeping the program from before and after each transform."""
    with quiet():
        program = traced_program(source, config, device, max_seq_len)
    after = _snapshot(program)
    for stage in pipeline.stages(config):
        with quiet():
            started = time.perf_counter()
            pipeline.run(stage, program)
            seconds = time.perf_counter() - started
        before = after
        after = _snapshot(program)
        yield Rewrite(stage, seconds, before, after)


def verify_transforms(source: Source, config: Config, device: torch.device, max_seq_len: int) -> None:
    """Refuse a pipeline in which a transform changes the model's results."""
    for rewrite in rewrites(source, config, device, max_seq_len):
        if (verdict := verify(rewrite.before, rewrite.after, source)).fault:
            raise ConfigError(mismatch_message(rewrite.stage.name, verdict.fault))
        if verdict.compared:
            log.info("Verified %s at %d nodes.", rewrite.stage.name, verdict.compared)


def mismatch_message(transform: str, fault: str) -> str:
    return f"The transform {transform} changes the model: {fault}. Fix it, or set transforms.{transform} to false."


def _snapshot(program: Program) -> Program:
    graph = Graph()
    graph.output(graph.graph_copy(program.graph, {}))
    changeable = {name: deepcopy(getattr(program, name)) for name in ("caches", "tables", "matches")}
    return replace(program, graph=graph, providers=dict(program.providers), **changeable)


@contextmanager
def quiet() -> Iterator[None]:
    """For a second compilation: the first has given this thread's notices already."""
    thread = threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(from_elsewhere)
    try:
        yield
    finally:
        log.removeFilter(from_elsewhere)


def traced_program(
    source: Source, config: Config, device: torch.device, max_seq_len: int, with_marks: bool = False
) -> Program:
    """The program before any transform."""
    kv = config.kv_cache_config
    block = tokens_per_block_for(kv, max_seq_len)
    graph = source.graph(device, with_marks)
    program = Program(graph, device, source.dtype, max_seq_len, block, kv, source.stored_dtype)
    program.fp8_weights = source.fp8_weights
    program.tp_plan = source.trace.tp_plan
    program.gpu = target_gpu(device)
    program.rank = Rank(0, config.world_size) if config.world_size > 1 else None
    program.lora = lora_room(config, source.task)
    program.select_logit_rows()
    if kv.max_attention_window:
        _limit_windows(program, kv.max_attention_window)
    return program


def _limit_windows(program: Program, limits: list[int]) -> None:
    nodes = program.calls(attention)
    if len(limits) > len(nodes):
        raise ConfigError(
            f"kv_cache_config.max_attention_window has {len(limits)} entries, but the model has {len(nodes)} "
            "attention layers. Give at most one for each."
        )
    narrowed = kept = 0
    for node, limit in zip(nodes, cycle(limits)):
        own = min(argument(node, "window") or program.max_seq_len, program.max_seq_len)
        if limit < own:
            node.update_kwarg("window", limit)
        narrowed += limit < own
        kept += own < min(limit, program.max_seq_len)
    if narrowed:
        log.warning("max_attention_window narrows %d layers, which changes results past their new window.", narrowed)
    if kept:
        log.warning("max_attention_window is wider than the model's own window on %d layers, which keep theirs.", kept)
