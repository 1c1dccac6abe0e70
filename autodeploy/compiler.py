"""From a traced model and its settings to a Program."""

import logging
from itertools import cycle

import torch

from autodeploy.configs.schema import Config
from autodeploy.custom_ops.attention import attention
from autodeploy.errors import ConfigError
from autodeploy.model.source import Source
from autodeploy.transforms import pipeline
from autodeploy.transforms.graph import TOKENS, argument, call
from autodeploy.transforms.program import Program

log = logging.getLogger("autodeploy")

_SLAB_ALIGNMENT = 128


def compile_program(source: Source, config: Config, device: torch.device, max_seq_len: int) -> Program:
    program = traced_program(source, config, device, max_seq_len)
    for stage in pipeline.stages(config):
        pipeline.run(stage, program)
    return program


def traced_program(source: Source, config: Config, device: torch.device, max_seq_len: int) -> Program:
    """The program before any transform."""
    kv = config.kv_cache_config
    block = kv.tokens_per_block if kv.layout == "paged" else max_seq_len + -max_seq_len % _SLAB_ALIGNMENT
    program = Program(source.trace.graph(device), device, source.dtype, max_seq_len, block, kv)
    output = program.graph.output_node()
    rows = program.input("logit_rows", torch.empty(TOKENS, dtype=torch.int32, device="meta"))
    output.args = (call(output, torch.ops.aten.index_select.default, output.all_input_nodes[0], 0, rows),)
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
