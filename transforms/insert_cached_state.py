import logging
import math

import torch
from torch.fx import Node

from autodeploy.core.cache_spec import StateSpec
from autodeploy.custom_ops.launch.kernel import current_gpu
from autodeploy.custom_ops.recurrent import causal_conv as conv_ops
from autodeploy.custom_ops.recurrent import scan as scan_ops
from autodeploy.custom_ops.recurrent.causal_conv import cached_causal_conv, causal_conv
from autodeploy.custom_ops.recurrent.scan import cached_scan, scan
from autodeploy.transforms.graph import TOKENS, argument, call, replace, value
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

log = logging.getLogger("autodeploy")

_ALIGNMENT = 32  # values: each op's part starts on a line of the GPU's cache


@transform(after=("cache_latent_attention", "insert_cached_attention"))
def insert_cached_state(program: Program) -> int:
    """Each convolution and scan continues from its own part of the request's state.

    The parts share one row of one cache, so a snapshot holds all of them or none.
    """
    nodes = program.calls(causal_conv, scan)
    if not nodes:
        return 0
    shapes, obstacles = zip(*map(_describe, nodes), strict=True)
    sizes = [size + -size % _ALIGNMENT for size in map(math.prod, shapes)]
    # A layer with a scan may have any number of convolutions ahead of it.
    spec = StateSpec(size=sum(sizes), layers=len(program.calls(scan) or nodes))
    program.caches["states"], program.tables["snapshots"] = spec, ["states"]

    def integers(name: str, *shape: int) -> Node:
        return program.input(name, torch.empty(shape, dtype=torch.int32, device="meta"))

    states = program.input("states", torch.empty(2, spec.size, dtype=torch.float32, device="meta"))
    table = integers("snapshots", 2, -(-program.max_seq_len // program.tokens_per_block))
    batch = states, table, integers("decodes", TOKENS, 4), integers("prefills", TOKENS, 4)
    backend = _choose_backend(program, set(filter(None, obstacles)))
    for index, node in enumerate(nodes):
        target, extra = (cached_scan, []) if node.target == scan else (cached_causal_conv, [integers("slots", TOKENS)])
        options = {"offset": sum(sizes[:index]), "tokens_per_block": program.tokens_per_block, "backend": backend}
        replace(node, call(node, target, *node.args[:-1], *extra, *batch, **node.kwargs, **options))
    return len(nodes)


def _describe(node: Node) -> tuple[tuple[int, ...], str | None]:
    """The shape of the op's state, and why its kernel cannot run, if it cannot."""
    if node.target == scan:
        key, values, decay = (value(argument(node, name)) for name in ("key", "value", "decay"))
        return scan_ops.state_shape(key, values), scan_ops.unsupported(key, decay)
    weight, dilation = value(argument(node, "weight")), argument(node, "dilation")
    return conv_ops.state_shape(weight, dilation), conv_ops.unsupported(weight, dilation)


def _choose_backend(program: Program, obstacles: set[str]) -> str:
    if program.device.type != "cuda":
        return "torch"
    if current_gpu().capability < 80:
        obstacles = {"the kernels need compute capability 8.0"}
    for reason in sorted(obstacles):
        program.capturable = False  # the torch path reads the batch's lengths on the host
        log.warning("Recurrent layers take the slower torch path, without CUDA graphs: %s.", reason)
    return "torch" if obstacles else "cuda"
