"""Compile a model and divide the device's memory, before any weight is read."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autodeploy.compiler.compiler import compile_program
from autodeploy.configs.schema import Config, KvCacheConfig
from autodeploy.core.cache_spec import SizedPool, StateSpec
from autodeploy.custom_ops.host_table import host_table
from autodeploy.custom_ops.launch.gpus import CARDS, Card
from autodeploy.custom_ops.launch.kernel import planning_for
from autodeploy.errors import ConfigError
from autodeploy.model.load import resident
from autodeploy.model.source import Source
from autodeploy.model.task import Task
from autodeploy.runtime.devices import choose_device, free_memory, running_on
from autodeploy.runtime.kv_memory import table_shape
from autodeploy.runtime.runner import SCORED_ROWS
from autodeploy.runtime.sampler import Sampler
from autodeploy.scheduling.memory import concurrent_requests, longest_context, pool_bytes, size_pools, with_host_blocks
from autodeploy.scheduling.settings import check_snapshots
from autodeploy.transforms import pipeline
from autodeploy.transforms.graph import TOKENS, constants, token_axis, value
from autodeploy.transforms.insert_cached_state import require_cached_state
from autodeploy.transforms.plugins import load_plugins, note_unlisted_transforms
from autodeploy.transforms.program import Program
from autodeploy.transforms.quantized import note_dequantized

log = logging.getLogger("autodeploy")

# On a CPU, the KV cache is by default the smaller of these two.
_CPU_CACHE_BYTES = 2 << 30
_CPU_CACHE_TOKENS = 65_536

# Working memory is the sum of the following.
_LIBRARY_BYTES = 512 << 20  # This is for CUDA graphs, loaded kernels and cuBLAS's workspaces.
# The widest activation counts this many times: several are alive at once, and graphs have a pool of their own.
_LIVE_ACTIVATIONS = 6
# The largest scratch memory of any op is needed once in the graphs' pool, and once outside it.
_LIVE_SCRATCH = 2
# The logits, in float32, are held as each sampling graph's result, and twice more for log-probabilities.
_LIVE_LOGITS = 4


@dataclass(frozen=True)
class Plan:
    """What a deployment allocates on each of its devices."""

    source: Source
    program: Program
    sized_pools: list[SizedPool]
    config: Config
    memory: int | None  # free on the device, before loading
    weight_bytes: int
    working_bytes: int
    longest_context: int

    @property
    def device(self) -> str:
        # A GPU that is not here is planned on the CPU.
        return "cuda" if self.memory and self.program.device.type == "cpu" else str(self.program.device)

    @property
    def dtype(self) -> str:
        return str(self.program.dtype).removeprefix("torch.")

    @property
    def world_size(self) -> int:
        return self.config.world_size

    @property
    def max_seq_len(self) -> int:
        return self.program.max_seq_len

    @property
    def host_weight_bytes(self) -> int:
        """The tables that stay in the host's memory, which `weight_bytes` leaves out."""
        return sum(value(node).nbytes for node in self.program.calls(host_table))

    @property
    def slow_paths(self) -> list[str]:
        """A line for each kind of op that leaves the kernels or the CUDA graphs. A CPU has neither."""
        return list(self.program.costs.slow_paths)

    @property
    def quantization(self) -> list[str]:
        """A line for each format of the weights."""
        return self.source.quantized.describe(self.dtype)

    @property
    def request_len(self) -> int:
        return min(self.config.kv_cache_config.avg_seq_len or self.max_seq_len, self.max_seq_len)

    @property
    def pools(self) -> list[dict[str, Any]]:
        return [self._describe(sized) for sized in self.sized_pools]

    @property
    def limiting_pool(self) -> int | None:
        """The index of the pool that holds the fewest requests. An encoder has none."""
        requests = [pool["concurrent_requests"] for pool in self.pools]
        return requests.index(min(requests)) if requests else None

    def _describe(self, sized: SizedPool) -> dict[str, Any]:
        spec = sized.pool.spec
        chunk = self.config.max_num_tokens
        facts = {
            "kind": spec.kind,
            "window": spec.window,
            "layers": sized.pool.layers,
            "bytes_per_token": sized.pool.bytes_per_token,
            "share": sized.share,
            "blocks": sized.blocks + sized.states,
            "tokens": sized.blocks * sized.tokens_per_block,
            "bytes": pool_bytes(sized),
            "concurrent_requests": concurrent_requests(sized, self.request_len, max_num_tokens=chunk),
        }
        if isinstance(spec, StateSpec):
            facts.update(layers=spec.layers, tokens=0, bytes_per_state=spec.bytes_per_state, snapshots=sized.blocks)
        return facts


def plan(
    model: str,
    config: Config,
    memory: int | None = None,
    ask_ranks: Callable[[], int] | None = None,
    card: Card | None = None,
) -> Plan:
    """The plan for the configured device, with as much free memory as it has, or as the ranks have.

    Given a `card` or its free `memory`, the plan is for that, and no GPU is needed. Memory alone means an H100.
    """
    if memory and not card:
        card = CARDS["H100"]
    if card and not memory:
        memory = card.memory
    load_plugins(config)
    note_unlisted_transforms(config)
    _check_transforms(config)
    device = torch.device("cpu") if memory else choose_device(config.device)
    with running_on(device), planning_for(card.gpu if card else None):
        source = Source(model, config, device, for_gpu=memory is not None, with_images=True)
        _check_task(source, config)
        program = compile_program(source, config, device, config.max_seq_len or source.context_length)
        require_cached_state(program)
        note_dequantized(program)
        check_snapshots(program.pools, config.kv_cache_config)
        memory = memory or (ask_ranks() if ask_ranks and device.type == "cuda" else free_memory(device))
        extras = [extension.memory(program) for extension in program.extensions]
        weights = _weight_bytes(program) + sum(extra.weight_bytes for extra in extras)
        working = _working_bytes(program, config) + sum(extra.working_bytes for extra in extras)
        if source.task is not Task.GENERATE:
            return Plan(source, program, [], config, memory, weights, working, source.context_length)
        kv, kv_bytes = _kv_budget(program, config, _allowed_memory(config, device, memory), weights, working)
        chunk = config.max_num_tokens
        longest = longest_context(program.pools, kv_bytes, kv, limit=source.context_length, max_num_tokens=chunk)
        if not config.max_seq_len and longest < program.max_seq_len:
            log.warning(
                "max_seq_len is %d, the most that the KV cache holds, not the model's %d.", longest, program.max_seq_len
            )
            program = compile_program(source, config, device, longest)  # windows are normalised against it
    limits = {"max_seq_len": program.max_seq_len, "max_num_tokens": chunk, "max_batch_size": config.max_batch_size}
    pools = size_pools(program.pools, kv_bytes, kv, **limits)
    pools = with_host_blocks(pools, kv.host_cache_size // config.world_size)
    return Plan(source, program, pools, config, memory, weights, working, longest)


def _check_transforms(config: Config) -> None:
    enabled = [stage.name for stage in pipeline.stages(config)]
    if "insert_cached_attention" not in enabled:
        raise ConfigError("Attention needs the KV cache. Enable transforms.insert_cached_attention.")
    if config.world_size > 1 and "shard" not in enabled:
        raise ConfigError(f"world_size is {config.world_size}, which needs the model split. Enable transforms.shard.")
    if config.world_size > 1 and config.verify:
        raise ConfigError(
            "verify runs a graph in one process, which a split one cannot do. Verify with world_size 1, "
            "and compare the split model with transformers by `autodeploy check`."
        )


def _check_task(source: Source, config: Config) -> None:
    if source.task is Task.GENERATE:
        return
    if config.world_size > 1:
        raise ConfigError(f"{source.files.name} does not generate text, so it cannot be split. Set world_size to 1.")
    if config.kv_cache_config.dtype == "fp8":
        raise ConfigError(
            f"{source.files.name} does not generate text, so it has no KV cache. Set kv_cache_config.dtype to auto."
        )


def _allowed_memory(config: Config, device: torch.device, free: int | None) -> int | None:
    """What is free, or what gpu_memory_utilization allows. A card that is only planned for is taken to be empty."""
    if free is None or config.gpu_memory_utilization is None:
        return free
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else free
    allowed = int(total * config.gpu_memory_utilization)
    if allowed > free:
        raise ConfigError(
            f"gpu_memory_utilization asks for {allowed / 2**30:.1f} GiB, but {free / 2**30:.1f} GiB is free. "
            "Lower it, or free the GPU."
        )
    return allowed


def _kv_budget(
    program: Program, config: Config, memory: int | None, weights: int, working: int
) -> tuple[KvCacheConfig, int | None]:
    """What limits the cache: its settings, with the CPU's default cap filled in, and its bytes on a GPU."""
    kv = config.kv_cache_config
    if memory is None:
        per_token = sum(pool.bytes_per_token for pool in program.pools)
        modest = min(_CPU_CACHE_TOKENS, _CPU_CACHE_BYTES // max(per_token, 1))
        return kv.model_copy(update={"max_tokens": kv.max_tokens or max(modest, config.max_seq_len or 0)}), None
    if weights + working >= memory:
        limit = "is free. Free the GPU"
        if config.gpu_memory_utilization:
            limit = "is allowed. Raise gpu_memory_utilization"
        raise ConfigError(
            f"The model needs {weights / 2**30:.1f} GiB for weights and {working / 2**30:.1f} GiB to work in, but "
            f"{memory / 2**30:.1f} GiB {limit}, lower max_num_tokens, raise world_size, "
            "or use a smaller model or dtype."
        )
    fraction = 1 if config.gpu_memory_utilization else kv.free_gpu_memory_fraction
    return kv, int((memory - weights - working) * fraction)


def _weight_bytes(program: Program) -> int:
    held = [value(node) for node in resident(program.graph) if node.target is not host_table]
    return sum(tensor.nbytes for tensor in held if isinstance(tensor, torch.Tensor))


def _working_bytes(program: Program, config: Config) -> int:
    """An estimate from the graph's shapes, so that `plan` needs no weights and start-up no trial run."""
    graph = program.graph
    batch_size = config.max_batch_size
    [selection] = program.input("logit_rows").users
    varying = set(graph.nodes) - constants(graph)
    body = [node for node in varying if node < selection and token_axis(node) is not None]
    activations = max(value(node).nbytes for node in body) // TOKENS * config.max_num_tokens
    logits = max(batch_size, SCORED_ROWS) * program.vocab_size * 4
    state = Sampler.memory(batch_size, program.vocab_size) + 4 * math.prod(table_shape(program, batch_size))
    scratch = _LIVE_SCRATCH * program.costs.scratch_bytes
    return _LIVE_ACTIVATIONS * activations + _LIVE_LOGITS * logits + state + scratch + _LIBRARY_BYTES
