"""Compare a deployment with transformers, through packed prefill and cached decode."""

import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autodeploy.core.outputs import RequestOutput
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.errors import UnsupportedModelError
from autodeploy.llm import LLM
from autodeploy.model.formats.fp8_reference import RoundedProducts, rounded_cache
from autodeploy.model.task import Task
from autodeploy.runtime.devices import running_on

FLOAT32_TOLERANCE = 1e-3  # for the largest difference of any log-probability
HALF_PRECISION_RATIO = 1.5  # for our root mean square error over that of transformers in the same dtype, or FP8
_NEW_TOKENS, _TOP = 16, 20


@dataclass(frozen=True)
class Report:
    dtype: str
    prompt_lengths: list[int]
    compared: int  # log-probabilities
    measure: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


def check(llm: LLM, longest: int) -> Report:
    """Closes `llm` on the way, so that the reference has the device to itself."""
    source, dtype = llm._deployment.plan.source, llm._deployment.plan.dtype
    fp8_cache = llm._deployment.plan.config.kv_cache_config.dtype == "fp8"
    if source.task is not Task.GENERATE:
        raise UnsupportedModelError(f"{source.files.name} does not generate text, and check compares only generation.")
    new_tokens = min(_NEW_TOKENS, llm.max_seq_len // 2)
    lengths = sorted({min(length, longest, llm.max_seq_len - new_tokens) for length in (1, 9, 70, longest)})
    rng = random.Random(0)
    prompts = [rng.choices(range(llm.vocab_size), k=length) for length in lengths]
    neutral = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=_TOP, prompt_logprobs=_TOP)
    results = llm.generate(prompts, neutral, use_tqdm=False)
    llm.close()

    ours = torch.cat([reported(result)[2] for result in results])
    with running_on(source.device):
        exact = _expected(source.reference(torch.float32), results)
        fp8 = source.fp8_weights or fp8_cache
        if source.dtype == torch.float32 and not fp8:
            error = (ours - exact).abs().max().item()
            return Report(dtype, lengths, len(ours), "largest error", error, FLOAT32_TOLERANCE)
        model = source.reference(source.dtype)
        with RoundedProducts(model, source.quantized):
            theirs = _expected(model, results, fp8_cache)
    error, their_error = ((values - exact).square().mean().sqrt().item() for values in (ours, theirs))
    dtype += " and FP8" if fp8 else ""
    return Report(dtype, lengths, len(ours), "root mean square error", error, HALF_PRECISION_RATIO * their_error)


def reported(result: RequestOutput) -> list[Tensor]:
    """Each log-probability in a result: the rows of the logits, the token ids, and the values."""
    prompt_rows = enumerate((result.prompt_logprobs or [None])[1:])
    output_rows = enumerate(result.outputs[0].logprobs or (), len(result.prompt_token_ids) - 1)
    rows = [(row, top) for row, top in (*prompt_rows, *output_rows) if top]
    entries = [(row, token, entry.logprob) for row, top in rows for token, entry in top.items()]
    return [torch.tensor(column) for column in zip(*entries, strict=True)]


@torch.no_grad()
def _expected(model: Any, results: list[RequestOutput], fp8_cache: bool = False) -> Tensor:
    values = []
    for result in results:
        tokens = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]], device=model.device)
        rows, ids, _ = reported(result)
        cache = rounded_cache(model) if fp8_cache else {"use_cache": False}
        values.append(model(tokens, **cache).logits[0].float().log_softmax(-1)[rows, ids].cpu())
    return torch.cat(values)
