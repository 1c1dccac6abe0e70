"""A model on its way through the transforms."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import Graph, Node

from autodeploy.configs.schema import KvCacheConfig
from autodeploy.core.cache_spec import CacheSpec, Pool
from autodeploy.core.providers import ProviderFactory
from autodeploy.custom_ops.launch.kernel import NOT_NVIDIA, Gpu
from autodeploy.transforms.graph import TOKENS, call, value


class Rank(NamedTuple):
    """Which part of a split model a program is."""

    number: int
    world_size: int


class LoraRoom(NamedTuple):
    """What a program holds of the adapters that requests bring."""

    slots: int
    max_rank: int
    max_expert_rank: int | None  # None leaves it to the size of the experts.


@dataclass(frozen=True)
class OpCosts:
    """What a compiled program's ops say of themselves on its GPU."""

    scratch_bytes: int = 0  # the most that any one op needs
    # A line for each kind of op that leaves the kernels or the CUDA graphs. Warm-up adds those of plugins.
    slow_paths: list[str] = field(default_factory=list)


class ExtraMemory(NamedTuple):
    weight_bytes: int
    working_bytes: int


class Extension(Protocol):
    """A feature that runs programs or models of its own beside the main one. It is made before any transform."""

    programs: list["Program"]

    def attach(self, program: "Program") -> None:
        """Join the main program, whose transforms have run."""

    def memory(self, program: "Program") -> ExtraMemory: ...


@dataclass
class Program:
    """An FX graph over packed tokens, and what a transform may know about where it will run.

    The graph's inputs are named: `tokens`, `positions` and `logit_rows` at first, and whatever transforms add.
    Its result is the logits of the tokens in `logit_rows`.
    """

    graph: Graph
    device: torch.device
    dtype: torch.dtype
    max_seq_len: int
    tokens_per_block: int
    kv_cache_config: KvCacheConfig
    stored_dtype: torch.dtype  # of the checkpoint
    fp8_weights: frozenset[str] = frozenset()  # the names of the weights whose layers compute in FP8
    rank: Rank | None = None  # None where one device has the whole model
    tp_plan: dict[str, str] = field(default_factory=dict)  # how transformers splits each module
    caches: dict[str, CacheSpec] = field(default_factory=dict)  # by the name of the graph input
    tables: dict[str, list[str]] = field(default_factory=dict)  # each block table input, and the caches it serves
    gpu: Gpu | None = None  # what it is compiled for. One that is not here is planned with `device` the CPU
    lora: LoraRoom | None = None
    capturable: bool = True  # a plugin may clear it, which turns the CUDA graphs off
    providers: dict[str, ProviderFactory] = field(default_factory=dict)  # by the name of the graph input
    extensions: list[Extension] = field(default_factory=list)
    matches: dict[str, int] = field(default_factory=dict)
    costs: OpCosts = field(default_factory=OpCosts)  # known after the last transform

    def calls(self, *targets: Callable[..., Any]) -> list[Node]:
        """The calls of these ops, in the order in which they run."""
        return [node for node in self.graph.nodes if node.op == "call_function" and node.target in targets]

    def input(self, name: str, example: Any = None, provider: ProviderFactory | None = None) -> Node:
        """The graph input `name`. Given an example value, it is added if it is new.

        The runner has the batch and the caches. Any other input needs a `provider`, which makes what will feed it.
        """
        inputs = self.graph.find_nodes(op="placeholder")
        if found := [node for node in inputs if node.target == name]:
            return found[0]
        if example is None:
            raise KeyError(f"The graph has no input {name!r}")
        with self.graph.inserting_after(inputs[-1]):
            node = self.graph.placeholder(name)
        node.meta["val"] = example
        if provider:
            self.providers[name] = provider
        return node

    def select_logit_rows(self) -> None:
        """Narrow a traced graph's result, which has a row for every token, to the rows in `logit_rows`."""
        output = self.graph.output_node()
        rows = self.input("logit_rows", torch.empty(TOKENS, dtype=torch.int32, device="meta"))
        output.args = (call(output, torch.ops.aten.index_select.default, output.all_input_nodes[0], 0, rows),)

    def add_output(self, node: Node) -> None:
        """Have the graph's body also give a value, which must not depend on `logit_rows`. The logits stay first."""
        output = self.graph.output_node()
        output.args = ([*output.all_input_nodes, node],)

    @property
    def takes_cuda_graphs(self) -> bool:
        """On another maker's card, attention and the sampler would wait for the host in every step."""
        on_nvidia = self.device.type == "cuda" and self.gpu is not None and self.gpu.capability != NOT_NVIDIA
        return on_nvidia and self.capturable

    @property
    def vocab_size(self) -> int:
        return value(self.graph.output_node().all_input_nodes[0]).shape[-1]

    @property
    def pools(self) -> list[Pool]:
        """One for each block table, in the order of `tables`."""
        return [Pool(self.caches[names[0]], len(names)) for names in self.tables.values()]
