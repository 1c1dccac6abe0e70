"""Before any traffic, show on the real weights and kernels that packing and caching change nothing."""

import logging
import random
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from transformers import PreTrainedTokenizerBase

from autodeploy.compiler.planner import Plan
from autodeploy.configs.schema import Config, SchedulerConfig
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine.engine import Engine, StepRunner
from autodeploy.engine.in_process import run_requests
from autodeploy.engine.intake import Intake, ModelFacts
from autodeploy.engine.request import Request
from autodeploy.errors import UnsupportedModelError
from autodeploy.images.prompts import ImageFacts, ImagePrompts
from autodeploy.model.formats.fp8_reference import rounded_arguments
from autodeploy.model.formats.quantized_model import QuantizedModel
from autodeploy.model.source import Source
from autodeploy.model.tracing.obstacles import at
from autodeploy.model.vision.probe import dummy_image
from autodeploy.scheduling.settings import schedulers
from autodeploy.transforms.graph import TOKENS, token_axis, value

log = logging.getLogger("autodeploy")

_LENGTH = 10
_SMALL_STEP = 3  # Two prompts then advance by one token and by two, so decode and prefill run side by side.
# The bounds are fractions of the log-probabilities' own spread.
# Half precision rounds differently in each batch, and experts amplify that.
# With FP8, the least difference can move a value to the next code. Unrelated results would be 0.95 apart.
_FLOAT32_BOUND = 0.01
_HALF_BOUND = 0.25
_FP8_BOUND = 0.5
# Each pass is about as far from the unrounded model as any other rounding to FP8 is. A fault takes it further.
_ERROR_RATIO = 2.5
_TOP = 20
_MOST_IMAGE_TOKENS_ON_CPU = 128  # A tower that makes more of a small picture would delay the start by many seconds.

_Scores = dict[tuple[int, int], float]  # log-probabilities, by the row of the logits and the token


def self_test(plan: Plan, runner: StepRunner, config: Config) -> None:
    """Score a prompt whole and alone, then in small cached steps beside another."""
    rng = random.Random(0)
    length = min(_LENGTH, plan.max_seq_len - 1)
    if length < _SMALL_STEP:
        return
    other, prompt = ([rng.randrange(plan.program.vocab_size) for _ in range(length)] for _ in range(2))
    runs = ([prompt], config.max_num_tokens), ([other, prompt], min(_SMALL_STEP, config.max_num_tokens))
    whole, stepwise = (torch.tensor(list(_score(plan, runner, config, *run).values())) for run in runs)
    if any(not len(scores) or scores.isnan().any() for scores in (whole, stepwise)):
        if plan.program.dtype == torch.float16:
            return  # It overflows on some inputs only, and that is reported to the request that meets it.
        raise _failure(plan, "its results are not numbers. Check its weights with `autodeploy check`")
    difference = (whole - stepwise).abs().median()
    spread = whole.std()
    bound = _dtype_bound(plan)
    fp8_weights = bool(plan.program.fp8_weights)
    fp8_cache = config.kv_cache_config.dtype == "fp8"
    if fp8_weights:
        allowed = _HALF_BOUND  # Past it, the closer comparison below decides.
    elif fp8_cache:
        allowed = _FP8_BOUND
    else:
        allowed = bound
    if not difference > allowed * spread:
        return

    recorder = _Recorder(plan.source)
    logits, alone = recorder.record([prompt])
    if culprit := _first_difference(alone, recorder.record([other, prompt])[1], bound):
        place = at(culprit.meta["source"])
        raise _failure(plan, f"{culprit.target} mixes one sequence into the next{place}. Run it with transformers")
    if fp8_weights:
        # A deep model can amplify FP8's rounding past any bound, so an independent rounding of it is the yardstick.
        top = min(_TOP, plan.program.vocab_size)
        scores = [_score(plan, runner, config, *run, top) for run in runs]
        rounded = _Recorder(plan.source, rounds=True, fp8_cache=fp8_cache).record([prompt])[0].log_softmax(-1).cpu()
        # Each is judged on its own likeliest tokens, since those are the ones that its errors have raised.
        likeliest = rounded[:-1].topk(top).indices.tolist()
        places = [(row, token) for row, tokens in enumerate(likeliest) for token in tokens]
        explained = _error({place: rounded[place].item() for place in places}, logits)
        whole_error, stepwise_error = (_error(each, logits) for each in scores)
        log.debug(
            "Self-test: FP8 explains an error of %.3g. The passes have %.3g and %.3g.",
            explained,
            whole_error,
            stepwise_error,
        )
        if whole_error > _ERROR_RATIO * explained:
            raise _failure(
                plan, "its FP8 layers are further off than rounding explains. Set transforms.quantize_fp8 to false"
            )
        if stepwise_error <= _ERROR_RATIO * min(explained, whole_error):
            return
    raise _failure(
        plan, "cached steps do not give what one whole pass gives. Find the cause with `autodeploy explain --verify`"
    )


def self_test_with_image(
    plan: Plan, runner: StepRunner, images: ImageFacts, tokenizer: PreTrainedTokenizerBase | None
) -> None:
    """The same for a prompt with a picture, which also warms up the tower."""
    prompts = ImagePrompts(images, tokenizer, is_own=True)
    pictures = prompts.read([dummy_image()])
    config = plan.config
    size = len(pictures[0].tokens)
    if plan.program.device.type == "cpu" and size > _MOST_IMAGE_TOKENS_ON_CPU:
        return
    rng = random.Random(0)
    words = rng.choices(range(plan.program.vocab_size), k=2 * _LENGTH)
    words = [token for token in words if token not in images.needs.image_tokens]
    prompt = words[:2] + pictures[0].tokens + words[2:]
    is_whole = bool(images.needs.bidirectional_layers)
    if len(prompt) >= plan.max_seq_len or (is_whole and size > config.max_num_tokens):
        return

    def scores(step_tokens: int) -> Tensor:
        engine, intake = _throwaway_engine(plan, runner, config, step_tokens)
        request = intake.prepare(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
        [completion] = request.completions
        completion.sequence = prompts.attach(completion.sequence, pictures)
        return torch.tensor(list(_run(engine, [request]).values())[size + 1 :])

    whole = scores(config.max_num_tokens)
    stepwise = scores(size if is_whole else min(size, config.max_num_tokens) // 2 + 1)
    remedy = "Compare it with transformers by `autodeploy check`, or set multimodal_config.max_images to 0"
    if any(not len(each) or each.isnan().any() for each in (whole, stepwise)):
        if plan.program.dtype != torch.float16:
            raise _failure(plan, f"its results for a picture are not numbers. {remedy}")
        return
    is_fp8 = plan.program.fp8_weights or config.kv_cache_config.dtype == "fp8"
    bound = _FP8_BOUND if is_fp8 else _dtype_bound(plan)
    if (whole - stepwise).abs().median() > bound * whole.std():
        raise _failure(plan, f"a picture gives other results in several steps than in one. {remedy}")


def _dtype_bound(plan: Plan) -> float:
    return _FLOAT32_BOUND if plan.program.dtype == torch.float32 else _HALF_BOUND


def _failure(plan: Plan, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{plan.source.files.name} fails the start-up self-test: {cause}.")


def _score(
    plan: Plan, runner: StepRunner, config: Config, prompts: list[list[int]], step_tokens: int, top: int = 0
) -> _Scores:
    """Of the last prompt's tokens and the `top` likeliest in their places."""
    engine, intake = _throwaway_engine(plan, runner, config, step_tokens)
    # The penalty is only there to warm up its kernels.
    params = SamplingParams(max_tokens=1, prompt_logprobs=top, repetition_penalty=1.1)
    return _run(engine, [intake.prepare(prompt, params) for prompt in prompts])


def _throwaway_engine(plan: Plan, runner: StepRunner, config: Config, step_tokens: int) -> tuple[Engine, Intake]:
    changes = {
        "max_num_tokens": step_tokens,
        "enable_chunked_prefill": True,
        "scheduler_config": SchedulerConfig(context_chunking_policy="EQUAL_PROGRESS"),
        "kv_cache_config": config.kv_cache_config.model_copy(update={"enable_block_reuse": False}),
    }
    engine = Engine(schedulers(plan.sized_pools, config.model_copy(update=changes)), runner, overlap=False)
    return engine, Intake(None, ModelFacts({}, plan.program.vocab_size, plan.max_seq_len, engine.scheduler.capacity))


def _run(engine: Engine, requests: list[Request]) -> _Scores:
    for _ in run_requests(engine, requests):
        pass
    rows = enumerate((requests[-1].output.prompt_logprobs or [])[1:])
    return {(row, token): entry.logprob for row, entries in rows if entries for token, entry in entries.items()}


def _error(scores: _Scores, logits: Tensor) -> float:
    exact = logits.log_softmax(-1).cpu()
    return torch.stack([exact[place] - score for place, score in scores.items()]).abs().median().item()


class _Recorder(Interpreter):
    """Runs the traced graph, which has no cache, with one weight in memory at a time. It has FP8 if it `rounds`."""

    def __init__(self, source: Source, rounds: bool = False, fp8_cache: bool = False) -> None:
        super().__init__(torch.nn.Module(), graph=source.trace.graph(source.device))
        self._read = source.weights([])
        self._device = source.device
        self._quantized = source.quantized if rounds else QuantizedModel()
        self._fp8_cache = fp8_cache
        self._values: dict[Node, Tensor] = {}

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return lambda: self._read(target)

    def fetch_args_kwargs_from_env(self, node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = super().fetch_args_kwargs_from_env(node)
        return tuple(rounded_arguments(node, args, self._quantized, self._fp8_cache)), kwargs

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
