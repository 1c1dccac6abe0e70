"""A drafter is a few small programs, compiled by the same transforms as any model, that share weights and caches."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Graph

from autodeploy.configs.schema import Config
from autodeploy.runtime.network import Network
from autodeploy.transforms import pipeline
from autodeploy.transforms.program import Program


@dataclass(frozen=True)
class LoadedPart:
    network: Network
    caches: Mapping[str, Tensor]  # These are the drafter's caches and block tables, by their names in its graphs.

    def run(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The graph's result for every row."""
        return self.network.body({**self.caches, **inputs})


def blank_program(target: Program, graph: Graph) -> Program:
    """A program for the target's device, dtype and cache settings. Every rank of a split model has all of it."""
    program = Program(
        graph,
        target.device,
        target.dtype,
        target.max_seq_len,
        target.tokens_per_block,
        target.kv_cache_config,
        target.stored_dtype,
        gpu=target.gpu,
    )
    program.select_logit_rows()
    return program


def compile_part(program: Program, config: Config, *, has_head: bool = False, only_writes: bool = False) -> Program:
    """With `only_writes`, the program fills the caches and computes nothing that those do not need."""
    for stage in pipeline.stages(config):
        if stage.name != "gather_logits" or has_head:
            pipeline.run(stage, program)
    # This comes last, because a fusion may reorder a key's values along with its query's. Every program that uses the
    # cache must then do the same.
    if only_writes:
        pipeline.run(pipeline.Stage("drop_the_result", _drop_the_result, {}), program)
    return program


def _drop_the_result(program: Program) -> int:
    [selection] = program.input("logit_rows").users
    tokens = program.input("tokens")
    selection.replace_input_with(selection.all_input_nodes[0], tokens)
    selection.meta["val"] = tokens.meta["val"]
    return 1
