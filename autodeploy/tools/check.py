"""Compare a deployment with transformers, through packed prefill and cached decode."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature, PreTrainedModel

from autodeploy.core.outputs import RequestOutput
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.llm import LLM
from autodeploy.model.calling import call_model
from autodeploy.model.formats.fp8_reference import RoundedProducts, rounded_cache
from autodeploy.model.source import Source
from autodeploy.model.task import Task
from autodeploy.model.vision.probe import dummy_image
from autodeploy.model.vision.processor import Processor
from autodeploy.runtime.devices import running_on

FLOAT32_TOLERANCE = 1e-3  # for the largest difference of any log-probability
_SPREAD_RATIO = 2  # for that difference over transformers' own, where this is the larger bound
_MOST_ROUNDING = 1e-2  # A larger difference in float32 is never put down to rounding.
HALF_PRECISION_RATIO = 1.5  # for our root mean square error over that of transformers in the same dtype, or FP8
_NEW_TOKENS = 16
_TOP = 20
_ROWS_APART = 37  # A model that gives only its last token's logits needs a pass for each row that is compared.


@dataclass(frozen=True)
class Report:
    dtype: str
    prompt_lengths: list[int]
    compared: int
    measure: str
    error: float
    allowed: float
    quantity: str = "log-probabilities"
    used_tensors: int | None = None  # of the checkpoint's; None for random weights
    unused_tensors: dict[str, list[str]] = field(default_factory=dict)  # by reason
    images: str | None = None  # whether a prompt with one was compared; None for a model that reads only text
    chat_format: dict[str, str] = field(default_factory=dict)  # what was learned from the chat template

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


@dataclass(frozen=True)
class _Run:
    """What a deployment gave for some prompts."""

    quantity: str
    lengths: list[int]
    # From a reference model and whether to round its cache to FP8, to our values and its own.
    compare: Callable[[Any, bool], tuple[Tensor, Tensor]]
    has_image: bool = False


def check(llm: LLM, longest: int) -> Report:
    """Closes `llm` on the way, so that the reference has the device to itself."""
    plan = llm._deployment.plan
    source, dtype = plan.source, plan.dtype
    fp8_cache = plan.config.kv_cache_config.dtype == "fp8"
    run = _generate(llm, source, longest) if source.task is Task.GENERATE else _encode(llm, source, longest)
    chats = source.task is Task.GENERATE and llm._deployment.intake.tokenizer is not None
    chat_format = llm._deployment.intake.chats.describe() if chats else {}
    images = _describe_images(llm, source, run)
    llm.close()
    with running_on(source.device), torch.no_grad():
        report = replace(_judge(run, source, dtype, fp8_cache), images=images, chat_format=chat_format)
    if ledger := source.ledger():
        return replace(report, used_tensors=len(ledger.used), unused_tensors=ledger.unused)
    return report


def _describe_images(llm: LLM, source: Source, run: _Run) -> str | None:
    if run.has_image:
        return "the last prompt has one"
    cause = llm._deployment.facts.images
    return (f"refused, since {cause}" if isinstance(cause, str) else "not compared") if source.is_image_text else None


def _judge(run: _Run, source: Source, dtype: str, fp8_cache: bool) -> Report:
    model = source.reference(torch.float32, run.has_image)
    ours, exact = run.compare(model, False)
    fp8 = source.fp8_weights or fp8_cache
    if source.dtype == torch.float32 and not fp8:
        error = (ours - exact).abs().max().item()
        allowed = FLOAT32_TOLERANCE
        if FLOAT32_TOLERANCE < error <= _MOST_ROUNDING:
            allowed = min(max(allowed, _SPREAD_RATIO * _spread(run, model, exact)), _MOST_ROUNDING)
        return Report(dtype, run.lengths, len(ours), "largest error", error, allowed, run.quantity)
    del model  # The device may not hold two.
    model = source.reference(source.dtype, run.has_image)
    with RoundedProducts(model, source.quantized):
        _, theirs = run.compare(model, fp8_cache)
    error, their_error = ((values - exact).square().mean().sqrt().item() for values in (ours, theirs))
    dtype += " and FP8" if fp8 else ""
    allowed = HALF_PRECISION_RATIO * their_error
    return Report(dtype, run.lengths, len(ours), "root mean square error", error, allowed, run.quantity)


def _spread(run: _Run, model: PreTrainedModel, eager: Tensor) -> float:
    """How far transformers is from itself when it sums in another order. A trained model can magnify that rounding."""
    try:
        model.set_attn_implementation("sdpa")
        _, other = run.compare(model, False)
    except ValueError:  # It has only eager attention.
        return 0.0
    spread = (other - eager).abs().max().item()
    return spread if spread <= _MOST_ROUNDING else 0.0


def _prompts(tokens: list[int] | range, longest: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(tokens, k=length) for length in sorted({min(each, longest) for each in (1, 9, 70, longest)})]


def _generate(llm: LLM, source: Source, longest: int) -> _Run:
    new_tokens = min(_NEW_TOKENS, llm.max_seq_len // 2)
    prompts = _prompts(range(llm.vocab_size), min(longest, llm.max_seq_len - new_tokens))
    neutral = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=_TOP, prompt_logprobs=_TOP)
    results = llm.generate(prompts, neutral, use_tqdm=False)
    with_image = _with_an_image(llm, source, neutral)

    def compare(model: PreTrainedModel, fp8_cache: bool) -> tuple[Tensor, Tensor]:
        pairs = [_logprobs(model, result, fp8_cache) for result in results]
        if with_image:
            pairs.append(_image_logprobs(model, *with_image, fp8_cache))
        ours, theirs = zip(*pairs, strict=True)
        return torch.cat(ours), torch.cat(theirs)

    lengths = [len(prompt) for prompt in prompts] + ([len(with_image[0].prompt_token_ids)] if with_image else [])
    return _Run("log-probabilities", lengths, compare, has_image=bool(with_image))


def _with_an_image(llm: LLM, source: Source, params: SamplingParams) -> tuple[RequestOutput, dict[str, Any]] | None:
    """A result for a prompt with a picture, and what the processor makes of that prompt."""
    facts = llm._deployment.facts.images
    if isinstance(facts, str) or not source.has_reference_for_images:
        return None
    text = f"Look at {facts.needs.spelling} and say what it shows."
    image = dummy_image()
    _, inputs = Processor(replace(facts.processor, dtype="float32"), llm.get_tokenizer())(text, [image])
    tokens = inputs["input_ids"][0].tolist()
    if len(tokens) + _NEW_TOKENS > llm.max_seq_len:
        return None
    # transformers would take a generated image token for a part of the picture.
    params = params.unchecked(logit_bias=dict.fromkeys(facts.needs.image_tokens, -100.0))
    [result] = llm.generate({"prompt_token_ids": tokens, "multi_modal_data": {"image": image}}, params, use_tqdm=False)
    return result, inputs


def _image_logprobs(
    model: PreTrainedModel, result: RequestOutput, inputs: dict[str, Any], fp8_cache: bool
) -> tuple[Tensor, Tensor]:
    prompt = inputs["input_ids"]
    generated = prompt.new_tensor([result.outputs[0].token_ids[:-1]])
    longer = {"input_ids": torch.cat([prompt, generated], 1)}
    for name, item in inputs.items():
        if name not in longer and getattr(item, "shape", None) == prompt.shape:
            # The prompt ends in text, so what says of each token what it is goes on as it ends.
            longer[name] = torch.cat([item, item[:, -1:].expand_as(generated)], 1)
    keywords = BatchFeature(inputs | longer).to(model.device, model.dtype)
    logits = model(**keywords, **(rounded_cache(model) if fp8_cache else {})).logits[0]
    rows, ids, ours = reported(result)
    return ours, logits.float().log_softmax(-1)[rows, ids].cpu()


def _logprobs(model: PreTrainedModel, result: RequestOutput, fp8_cache: bool) -> tuple[Tensor, Tensor]:
    """Those in a result, and the model's for the same tokens."""
    tokens = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]], device=model.device)
    rows, ids, ours = reported(result)

    def logprobs(length: int) -> Tensor:
        logits = call_model(model, tokens[:, :length], **(rounded_cache(model) if fp8_cache else {}))
        return logits.flatten(0, -2).float().log_softmax(-1)

    length = tokens.shape[1]
    if len(every_row := logprobs(length)) == length:
        return ours, every_row[rows, ids].cpu()
    chosen = [row for row in range(length) if row % _ROWS_APART == 0 or row >= length - _NEW_TOKENS]
    theirs = [logprobs(row + 1)[-1, ids[rows == row]].cpu() for row in chosen]
    return torch.cat([ours[rows == row] for row in chosen]), torch.cat(theirs)


def _encode(llm: LLM, source: Source, longest: int) -> _Run:
    """Every token's hidden state and, from a classifier, the logits too."""
    # A decoder's classifier takes the padding token for the end of its input.
    padding = getattr(source.model_config.get_text_config(), "pad_token_id", None)
    tokens = [token for token in range(source.vocab_size) if token != padding]
    prompts = _prompts(tokens, min(longest, llm._deployment.encoder.facts.max_len))
    classifies = source.task is Task.CLASSIFY
    outputs = llm.encode(prompts, pooling="none", normalize=False) + (llm.encode(prompts) if classifies else [])
    ours = torch.cat([output.data.flatten() for output in outputs])
    size = ours.square().mean().sqrt().clamp(min=1)  # Some models' states are in the hundreds.

    def compare(model: PreTrainedModel, fp8_cache: bool) -> tuple[Tensor, Tensor]:
        parts = [model.base_model, model] if classifies else [model]
        theirs = [call_model(part, torch.tensor([prompt], device=model.device)) for part in parts for prompt in prompts]
        return ours / size, torch.cat([each.flatten() for each in theirs]).float().cpu() / size

    return _Run("hidden values", [len(prompt) for prompt in prompts], compare)


def reported(result: RequestOutput) -> list[Tensor]:
    """Each log-probability in a result: the rows of the logits, the token ids, and the values."""
    prompt_rows = enumerate((result.prompt_logprobs or [None])[1:])
    output_rows = enumerate(result.outputs[0].logprobs or (), len(result.prompt_token_ids) - 1)
    rows = [(row, top) for row, top in (*prompt_rows, *output_rows) if top]
    entries = [(row, token, entry.logprob) for row, top in rows for token, entry in top.items()]
    return [torch.tensor(column) for column in zip(*entries, strict=True)]
