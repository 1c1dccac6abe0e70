"""The default deployment on a CPU beside transformers' generate() in float32 and in bfloat16.

python -m benchmarks.cpu HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from autodeploy import LLM, SamplingParams

Generate = Callable[[list[list[int]], list[int]], object]


def ours(llm: LLM, prompts: list[list[int]], lengths: list[int]) -> None:
    llm.generate(prompts, [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in lengths], False)


def theirs(model: AutoModelForCausalLM, prompts: list[list[int]], lengths: list[int]) -> None:
    """One batch, padded on the left, that runs until its longest request is done."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    model.generate(ids, attention_mask=ids != 0, max_new_tokens=max(lengths), do_sample=False, eos_token_id=None)


def measure(name: str, generate: Generate) -> None:
    rng = random.Random(0)

    def seconds(prompt_lengths: list[int], lengths: list[int]) -> float:
        prompts = [rng.choices(range(10, 30000), k=n) for n in prompt_lengths]
        started = time.perf_counter()
        generate(prompts, lengths)
        return time.perf_counter() - started

    seconds([8], [2])
    first_token = statistics.median(seconds([128], [1]) for _ in range(3))
    decode = 64 / (statistics.median(seconds([128], [65]) for _ in range(3)) - first_token)
    prompt_lengths, lengths = ([rng.randint(16, 96) for _ in range(32)] for _ in range(2))
    mixed = sum(lengths) / seconds(prompt_lengths, lengths)
    figures = {"decode_1_tok_s": decode, "first_token_128_ms": 1e3 * first_token, "mixed_32_tok_s": mixed}
    print(json.dumps({"engine": name, **{key: round(figure, 1) for key, figure in figures.items()}}), flush=True)


def main(model: str) -> None:
    measure("autodeploy", partial(ours, LLM(model, device="cpu")))
    for dtype in "float32", "bfloat16":
        measure(f"transformers {dtype}", partial(theirs, AutoModelForCausalLM.from_pretrained(model, dtype=dtype)))


if __name__ == "__main__":
    main(*sys.argv[1:])
