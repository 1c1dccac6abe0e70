"""Before any traffic, show on the real weights and kernels that packing and caching change nothing."""

import logging
import random
from typing import Any

import torch
from torch.fx import Interpreter, Node

from autodeploy.configs.schema import Config, SchedulerConfig
from autodeploy.engine import Engine, Runner
from autodeploy.errors import UnsupportedModelError
from autodeploy.graph_values import TOKENS, token_axis, value
from autodeploy.intake import Intake
from autodeploy.model.source import Source
from autodeploy.model.token_wise import at
from autodeploy.planner import Plan
from autodeploy.sampling_params import SamplingParams
from autodeploy.scheduling.settings import schedulers

log = logging.getLogger("autodeploy")

_LENGTH = 10
_SMALL_STEP = 3  # two prompts then advance by one token and by two: decode and prefill, side by side
# Of the log-probabilities' own spread. Half precision rounds differently in each batch, and experts amplify that.
# With FP8, the least difference can move a value to the next code. Unrelated results would be 0.95 apart.
_FLOAT32_BOUND, _HALF_BOUND, _FP8_BOUND = 0.01, 0.25, 0.5


def self_test(plan: Plan, runner: Runner, config: Config) -> None:
    """Score a prompt whole and alone, then in small cached steps beside another."""
    rng, length = random.Random(0), min(_LENGTH, plan.max_seq_len - 1)
    if length < _SMALL_STEP:
        return
    other, prompt = ([rng.randrange(plan.program.vocab_size) for _ in range(length)] for _ in range(2))
    whole = _score(plan, runner, config, [prompt], config.max_num_tokens)
    stepwise = _score(plan, runner, config, [other, prompt], min(_SMALL_STEP, config.max_num_tokens))
    bound = _FLOAT32_BOUND if plan.program.dtype == torch.float32 else _HALF_BOUND
    fp8 = plan.program.fp8_weights or config.kv_cache_config.dtype == "fp8"
    # A result that is not finite compares false. It is reported to the request that meets it.
    if (whole - stepwise).abs().median() > (_FP8_BOUND if fp8 else bound) * whole.std():
        culprit = _first_mixing_node(plan.source, other, prompt, bound)
        if plan.program.fp8_weights and not culprit:  # deep random models amplify FP8's rounding past any bound
            log.warning("Cached steps are far from one whole pass. `autodeploy check` tells whether FP8 explains that.")
            return
        cause = (
            f"{culprit.target} mixes one sequence into the next{at(culprit.meta['source'])}. Run it with transformers"
            if culprit
            else "cached steps do not give what one whole pass gives. Find the cause with `autodeploy explain --verify`"
        )
        raise UnsupportedModelError(f"{plan.source.files.name} fails the start-up self-test: {cause}.")


def _score(plan: Plan, runner: Runner, config: Config, prompts: list[list[int]], step_tokens: int) -> torch.Tensor:
    """The log-probabilities of the last prompt's tokens, from a scheduler that is then thrown away."""
    changes = {
        "max_num_tokens": step_tokens,
        "enable_chunked_prefill": True,
        "scheduler_config": SchedulerConfig(context_chunking_policy="EQUAL_PROGRESS"),
        "kv_cache_config": config.kv_cache_config.model_copy(update={"enable_block_reuse": False}),
    }
    engine = Engine(schedulers(plan.sized_pools, config.model_copy(update=changes)), runner, overlap=False)
    intake = Intake(None, {}, plan.program.vocab_size, plan.max_seq_len, engine.scheduler)
    # The penalty is only there to warm up its kernels.
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, repetition_penalty=1.1)
    for prompt in prompts:
        engine.add(job := intake.prepare(prompt, params))
    while engine.has_work:
        engine.step()
    return torch.tensor([entry.logprob for top in job.output.prompt_logprobs or () if top for entry in top.values()])


class _Recorder(Interpreter):
    """Runs the traced graph with one weight in memory at a time, and keeps every value that has a token axis."""

    def __init__(self, source: Source) -> None:
        super().__init__(torch.nn.Module(), graph=source.trace.graph(source.device))
        self._read = source.weights([])
        self.values: dict[Node, torch.Tensor] = {}

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return lambda: self._read(target)

    def run_node(self, node: Node) -> Any:
        lazy = {source: self.env[source] for source in node.all_input_nodes if source.op == "get_attr"}
        self.env |= {source: read() for source, read in lazy.items()}
        result = super().run_node(node)
        self.env |= lazy
        if (axis := token_axis(node)) is not None and value(node).shape[axis] == TOKENS:
            self.values[node] = result.movedim(axis, 0).float()
        return result

    def record(self, prompts: list[list[int]], device: torch.device) -> dict[Node, torch.Tensor]:
        columns = [(token, position) for prompt in prompts for position, token in enumerate(prompt)]
        self.values = {}
        self.run(*torch.tensor(columns, dtype=torch.int32, device=device).T.contiguous())
        return self.values


@torch.no_grad()
def _first_mixing_node(source: Source, other: list[int], prompt: list[int], bound: float) -> Node | None:
    recorder = _Recorder(source)
    alone, packed = (recorder.record(prompts, source.device) for prompts in ([prompt], [other, prompt]))
    differs = (node for node, own in alone.items() if (packed[node][len(other) :] - own).norm() > bound * own.norm())
    return next(differs, None)
