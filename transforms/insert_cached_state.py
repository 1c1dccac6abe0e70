import math

import torch
from torch.fx import Node

from autodeploy.core.cache_spec import StateSpec
from autodeploy.custom_ops.recurrent import causal_conv as conv_ops
from autodeploy.custom_ops.recurrent import scan as scan_ops
from autodeploy.custom_ops.recurrent.causal_conv import cached_causal_conv, causal_conv
from autodeploy.custom_ops.recurrent.scan import cached_scan, scan
from autodeploy.errors import ConfigError
from autodeploy.transforms.graph import TOKENS, argument, call, replace, value
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

_ALIGNMENT = 32  # values: each op's part starts on a line of the GPU's cache


@transform(after=("cache_latent_attention", "insert_cached_attention"))
def insert_cached_state(program: Program) -> int:
    """Each convolution and scan continues from its own part of the request's state.

    The parts share one row of one cache, so a snapshot holds all of them or none.
    """
    nodes = program.calls(causal_conv, scan)
    if not nodes:
        return 0
    shapes = [_state_shape(node) for node in nodes]
    sizes = [size + -size % _ALIGNMENT for size in map(math.prod, shapes)]
    # A layer with a scan may have any number of convolutions ahead of it.
    spec = StateSpec(size=sum(sizes), layers=len(program.calls(scan) or nodes))
    program.caches["states"] = spec
    program.tables["snapshots"] = ["states"]

    def integers(name: str, *shape: int) -> Node:
        return program.input(name, torch.empty(shape, dtype=torch.int32, device="meta"))

    states = program.input("states", torch.empty(2, spec.size, dtype=torch.float32, device="meta"))
    table = integers("snapshots", 2, -(-program.max_seq_len // program.tokens_per_block))
    batch = states, table, integers("decodes", TOKENS, 4), integers("prefills", TOKENS, 4)
    backend = "cuda" if program.gpu and program.gpu.capability >= 80 else "torch"
    for index, node in enumerate(nodes):
        target, extra = (cached_scan, []) if node.target == scan else (cached_causal_conv, [integers("slots", TOKENS)])
        options = {"offset": sum(sizes[:index]), "tokens_per_block": program.tokens_per_block, "backend": backend}
        replace(node, call(node, target, *node.args[:-1], *extra, *batch, **node.kwargs, **options))
    return len(nodes)


def require_cached_state(program: Program) -> None:
    if program.calls(causal_conv, scan):
        raise ConfigError("This model needs its recurrent state cached. Enable transforms.insert_cached_state.")


def _state_shape(node: Node) -> tuple[int, ...]:
    if node.target == scan:
        return scan_ops.state_shape(value(argument(node, "key")), value(argument(node, "value")))
    return conv_ops.state_shape(value(argument(node, "weight")), argument(node, "dilation"))
