"""Time a model's first token on a long prompt, and its decoding on a short and a long context.

python -m benchmarks.sparse_decode MODEL_FOLDER

Decoding reads caches that hold random values, since computing eight long prompts would only take time.
"""

import json
import random
import statistics
import sys
import time
from itertools import pairwise
from typing import Any

import torch

from autodeploy import LLM, SamplingParams
from autodeploy.core.step import Step
from benchmarks.run_peer import load_format

BATCH = 8
CONTEXTS = 4096, 65536
CHUNK = 2048
TIMED_STEPS = 100


def generate(llm: LLM, prompts: int, context: int, new_tokens: int) -> None:
    tokens = [random.choices(range(10, 200), k=context) for _ in range(prompts)]
    llm.generate(tokens, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True), use_tqdm=False)


def skip_prompts(llm: Any) -> list[float]:
    """From now on only decode steps run. The list gets the time of each that has the whole batch."""
    runner = llm._deployment.engine._runner
    with torch.inference_mode():
        for name in llm._deployment.plan.program.caches:
            runner._inputs._providers[0].tensors[name].normal_()
    launch = runner._launch
    times = []

    def decode_only(step: Step) -> None:
        if len(step.tokens) == len(step.slots):
            launch(step)
            if len(step.slots) == BATCH:
                times.append(time.perf_counter())

    runner._launch = decode_only
    return times


def main(folder: str) -> None:
    longest = max(CONTEXTS) + 512
    limits = {"max_seq_len": longest, "max_batch_size": BATCH, "max_num_tokens": CHUNK}
    cache = {"max_tokens": BATCH * longest}
    llm = LLM(folder, load_format=load_format(folder), skip_tokenizer_init=True, kv_cache_config=cache, **limits)
    generate(llm, 1, 3, 2)
    started = time.perf_counter()
    generate(llm, 1, max(CONTEXTS), 1)
    figures = {"first_token_s": time.perf_counter() - started}
    times = skip_prompts(llm)
    for context in CONTEXTS:
        times.clear()
        # The first requests decode while the others' prompts are still being scheduled.
        generate(llm, BATCH, context, TIMED_STEPS + (BATCH - 1) * context // CHUNK)
        step = statistics.median(later - earlier for earlier, later in pairwise(times))
        figures[f"decode_{BATCH}_on_{context}_tok_s"] = BATCH / step
    print(json.dumps({name: round(figure, 3) for name, figure in figures.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
