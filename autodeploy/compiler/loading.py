"""Put a program on its device: the weights, then the caches and the CUDA graphs."""

import torch

from autodeploy.configs.schema import Config
from autodeploy.core.cache_spec import SizedPool
from autodeploy.core.providers import Limits
from autodeploy.model.load import SharedReader, load
from autodeploy.model.source import Source
from autodeploy.model.task import Task
from autodeploy.runtime.batch import Shape, decode_shape, mixed_shape
from autodeploy.runtime.buckets import Buckets, powers_of_two
from autodeploy.runtime.inputs import GraphInputs
from autodeploy.runtime.kv_memory import Allocate, KvMemory
from autodeploy.runtime.network import Network
from autodeploy.runtime.precompile import precompile
from autodeploy.runtime.runner import Runner
from autodeploy.speculation.extension import speculation_of
from autodeploy.transforms.program import Program


def load_network(source: Source, program: Program, config: Config) -> Network:
    graph = program.graph
    if program.device.type == "cuda":
        precompile(graph, _shapes(config, source.task))
    names = [str(node.target) for node in graph.find_nodes(op="get_attr")]
    read = SharedReader(source.weights(names))
    network = Network(load(graph, read), program.device, read.resident, program.costs.slow_paths)
    torch.cuda.empty_cache()  # what loading held in passing
    return network


def warm_runner(
    network: Network, program: Program, pools: list[SizedPool], config: Config, allocate: Allocate | None = None
) -> Runner:
    """`allocate` makes the caches, in place of torch."""
    on_gpu = program.device.type == "cuda"
    graphs = config.cuda_graph_config if program.takes_cuda_graphs else None
    buckets = Buckets(graphs, config.max_batch_size, config.max_num_tokens)
    limits = Limits(program.device, config.max_batch_size, config.max_num_tokens)
    shapes = _shapes(config, Task.GENERATE)
    kv = KvMemory(program, pools, config.max_batch_size, allocate)
    speculation = speculation_of(program)
    new_runner = speculation.runner(program, network, kv, shapes) if speculation else Runner
    runner = new_runner(network, GraphInputs(program, limits, kv), buckets, config, program.device)
    if on_gpu:
        runner.warm_up(shapes)
    return runner


def _shapes(config: Config, task: Task) -> list[Shape]:
    """Kernels are specialised no finer than by powers of two, so these shapes need all that any batch can."""
    tokens = config.max_num_tokens
    batch_size = config.max_batch_size
    if task is not Task.GENERATE:
        return [Shape(count, decodes=0, prefills=1, rows=1) for count in powers_of_two(tokens)]
    mixed = [mixed_shape(count, batch_size) for count in powers_of_two(tokens)]
    return mixed + [decode_shape(size) for size in powers_of_two(min(batch_size, tokens))]
