"""Before any traffic, show on the real weights and kernels that packing and caching change nothing."""

import logging
import random
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from autodeploy.compiler.planner import Plan
from autodeploy.configs.schema import Config, SchedulerConfig
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine.engine import Engine, StepRunner
from autodeploy.engine.in_process import run_requests
from autodeploy.engine.intake import Intake, ModelFacts
from autodeploy.errors import UnsupportedModelError
from autodeploy.model.source import Source
from autodeploy.model.tracing.obstacles import at
from autodeploy.scheduling.settings import schedulers
from autodeploy.transforms.graph import TOKENS, token_axis, value

log = logging.getLogger("autodeploy")

_LENGTH = 10
_SMALL_STEP = 3  # two prompts then advance by one token and by two: decode and prefill, side by side
# Of the log-probabilities' own spread. Half precision rounds differently in each batch, and experts amplify that.
# With FP8, the least difference can move a value to the next code. Unrelated results would be 0.95 apart.
_FLOAT32_BOUND, _HALF_BOUND, _FP8_BOUND = 0.01, 0.25, 0.5
# FP8 takes cached steps as far from the unrounded model as it takes a whole pass. A fault takes them further.
_ERROR_RATIO, _TOP = 2.5, 20

_Scores = dict[tuple[int, int], float]  # log-probabilities, by the row of the logits and the token


def self_test(plan: Plan, runner: StepRunner, config: Config) -> None:
    """Score a prompt whole and alone, then in small cached steps beside another."""
    rng, length = random.Random(0), min(_LENGTH, plan.max_seq_len - 1)
    if length < _SMALL_STEP:
        return
    other, prompt = ([rng.randrange(plan.program.vocab_size) for _ in range(length)] for _ in range(2))
    runs = ([prompt], config.max_num_tokens), ([other, prompt], min(_SMALL_STEP, config.max_num_tokens))
    whole, stepwise = (torch.tensor(list(_score(plan, runner, config, *run).values())) for run in runs)
    difference, spread = (whole - stepwise).abs().median(), whole.std()
    bound = _FLOAT32_BOUND if plan.program.dtype == torch.float32 else _HALF_BOUND
    fp8_weights, fp8_cache = bool(plan.program.fp8_weights), config.kv_cache_config.dtype == "fp8"
    # A result that is not finite compares false. It is reported to the request that meets it.
    if not difference > (_HALF_BOUND if fp8_weights else _FP8_BOUND if fp8_cache else bound) * spread:
        return

    recorder = _Recorder(plan.source)
    logits, alone = recorder.record([prompt])
    only_rounding = False
    if fp8_weights:  # deep random models amplify its rounding past any bound, so each model is its own yardstick
        top = min(_TOP, plan.program.vocab_size)
        whole_error, stepwise_error = (_error(_score(plan, runner, config, *run, top), logits) for run in runs)
        only_rounding = not stepwise_error > _ERROR_RATIO * whole_error
        if only_rounding and difference <= _FP8_BOUND * spread:
            return
    culprit = _first_difference(alone, recorder.record([other, prompt])[1], bound)
    if only_rounding and not culprit:
        log.warning("FP8's rounding moves this model's results so far that the start-up self-test can miss a fault.")
        return
    cause = (
        f"{culprit.target} mixes one sequence into the next{at(culprit.meta['source'])}. Run it with transformers"
        if culprit
        else "cached steps do not give what one whole pass gives. Find the cause with `autodeploy explain --verify`"
    )
    raise UnsupportedModelError(f"{plan.source.files.name} fails the start-up self-test: {cause}.")


def _score(
    plan: Plan, runner: StepRunner, config: Config, prompts: list[list[int]], step_tokens: int, top: int = 0
) -> _Scores:
    """Of the last prompt's tokens and the `top` likeliest in their places, from a scheduler that is thrown away."""
    changes = {
        "max_num_tokens": step_tokens,
        "enable_chunked_prefill": True,
        "scheduler_config": SchedulerConfig(context_chunking_policy="EQUAL_PROGRESS"),
        "kv_cache_config": config.kv_cache_config.model_copy(update={"enable_block_reuse": False}),
    }
    engine = Engine(schedulers(plan.sized_pools, config.model_copy(update=changes)), runner, overlap=False)
    intake = Intake(None, ModelFacts({}, plan.program.vocab_size, plan.max_seq_len, engine.scheduler.capacity))
    # The penalty is only there to warm up its kernels.
    params = SamplingParams(max_tokens=1, prompt_logprobs=top, repetition_penalty=1.1)
    requests = [intake.prepare(prompt, params) for prompt in prompts]
    for _ in run_requests(engine, requests):
        pass
    rows = enumerate((requests[-1].output.prompt_logprobs or [])[1:])
    return {(row, token): entry.logprob for row, entries in rows if entries for token, entry in entries.items()}


def _error(scores: _Scores, logits: Tensor) -> float:
    exact = logits.log_softmax(-1).cpu()
    return torch.stack([exact[place] - score for place, score in scores.items()]).abs().median().item()


class _Recorder(Interpreter):
    """Runs the traced graph, which has no cache and no FP8, with one weight in memory at a time."""

    def __init__(self, source: Source) -> None:
        super().__init__(torch.nn.Module(), graph=source.trace.graph(source.device))
        self._read, self._device = source.weights([]), source.device
        self._values: dict[Node, Tensor] = {}

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return lambda: self._read(target)

    def run_node(self, node: Node) -> Any:
        lazy = {source: self.env[source] for source in node.all_input_nodes if source.op == "get_attr"}
        self.env |= {source: read() for source, read in lazy.items()}
        result = super().run_node(node)
        self.env |= lazy
        if (axis := token_axis(node)) is not None and value(node).shape[axis] == TOKENS:
            self._values[node] = result.movedim(axis, 0).float()
        return result

    @torch.no_grad()
    def record(self, prompts: list[list[int]]) -> tuple[Tensor, dict[Node, Tensor]]:
        """The logits, and every value that has a token axis, with that axis first."""
        columns = [(token, position) for prompt in prompts for position, token in enumerate(prompt)]
        self._values = {}
        self.run(*torch.tensor(columns, dtype=torch.int32, device=self._device).T.contiguous())
        return self._values[self.graph.output_node().all_input_nodes[0]], self._values


def _first_difference(alone: dict[Node, Tensor], packed: dict[Node, Tensor], bound: float) -> Node | None:
    """The first node at which a prompt's values change when it follows another."""
    differs = (node for node, own in alone.items() if (packed[node][-len(own) :] - own).norm() > bound * own.norm())
    return next(differs, None)
