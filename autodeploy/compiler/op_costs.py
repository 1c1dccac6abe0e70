"""Ask each op of a program what it will do on its GPU: its scratch memory, and whether it is a slow path.

No op is named here. Ours describe themselves (custom_ops/launch/dry_run.py), and torch's carry tags.
"""

from collections import Counter
from typing import NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.configs.schema import Config
from autodeploy.custom_ops.launch.dry_run import Description, describe
from autodeploy.custom_ops.launch.kernel import planning_for
from autodeploy.custom_ops.launch.library import cuda_paths
from autodeploy.runtime.batch import Shape, decode_shape, mixed_shape
from autodeploy.runtime.examples import alike_calls, example_arguments
from autodeploy.runtime.waiting import WAITS, torch_op_waits
from autodeploy.transforms.graph import constants, value
from autodeploy.transforms.program import OpCosts, Program

_MOST_BLOCKS = 2**16  # in an example of a cache, whose real size is not known yet. Some scratch grows with it


class SlowPath(NamedTuple):
    op: str
    obstacle: str | None  # why it leaves our kernels
    waits: bool  # for the GPU, so that the CUDA graphs are split around it
    source: str | None  # the model's line, for one of torch's ops

    def line(self, calls: int) -> str:
        place = f"{calls} call{'s' * (calls > 1)}" + (f", at {self.source}" if self.source else "")
        if not self.obstacle:
            return f"{self.op} ({place}) waits for the GPU, so it runs outside the CUDA graphs."
        graphs = ", outside the CUDA graphs" if self.waits else ""
        return f"{self.op} ({place}) takes the slower torch path{graphs}: {self.obstacle}."


def op_costs(program: Program, config: Config) -> OpCosts:
    """Also marks the nodes that wait for the GPU, so that the CUDA graphs leave them out."""
    if program.gpu is None:
        return OpCosts()
    constant = constants(program.graph)
    calls = [node for node in program.graph.nodes if node.op == "call_function" and node not in constant]
    slow_paths = {node: path for node in calls if (path := _torch_op_that_waits(node))}
    scratch_bytes = 0
    for nodes in alike_calls([node for node in calls if node.target in cuda_paths]):
        with planning_for(program.gpu):
            descriptions = [_describe(nodes[0], shape, program, config) for shape in _extremes(config)]
        scratch_bytes = max(scratch_bytes, *(each.scratch_bytes for each in descriptions))
        if obstacles := [each.obstacle for each in descriptions if each.obstacle]:
            waits = any(each.waits for each in descriptions)
            slow_paths |= dict.fromkeys(nodes, SlowPath(_name(nodes[0]), obstacles[0], waits, None))
    for node, path in slow_paths.items():
        node.meta[WAITS] = path.waits
    lines = [path.line(count) for path, count in Counter(slow_paths.values()).items()]
    if not program.capturable:
        lines.append("A transform has set program.capturable to False, so the model runs without CUDA graphs.")
    return OpCosts(scratch_bytes, lines)


def _extremes(config: Config) -> list[Shape]:
    """The smallest step, the largest decode step, and the largest of all."""
    batch_size = min(config.max_batch_size, config.max_num_tokens)
    return [decode_shape(1), decode_shape(batch_size), mixed_shape(config.max_num_tokens, batch_size)]


def _describe(node: Node, shape: Shape, program: Program, config: Config) -> Description:
    if node.kwargs.get("backend") == "torch":
        assert program.gpu
        old = program.gpu.capability < 80
        return Description([], 0, "the kernels need compute capability 8.0" if old else "its backend is torch", True)
    [selection] = program.input("logit_rows").users
    if node > selection:
        shape = decode_shape(shape.rows)  # only the sampled rows reach the head
    sizes = {name: spec.shape(_MOST_BLOCKS, program.tokens_per_block) for name, spec in program.caches.items()}
    sizes |= {name: (config.max_batch_size + 1, value(program.input(name)).shape[1]) for name in program.tables}
    args, kwargs = example_arguments(node, shape, sizes)
    return describe(node.target, *args, **kwargs)  # type: ignore[arg-type]


def _torch_op_that_waits(node: Node) -> SlowPath | None:
    waits = torch_op_waits(node.target, map_arg(node.args, value))
    return SlowPath(_name(node), None, True, node.meta.get("source")) if waits else None


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]
