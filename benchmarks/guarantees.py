"""Measure what the engine promises beyond raw speed, on a GPU.

python -m benchmarks.guarantees MODEL_FOLDER
"""

import json
import random
import statistics
import sys
import time

import torch

from autodeploy import LLM, SamplingParams
from autodeploy.compiler import loading
from benchmarks.run_peer import load_format

rng = random.Random(0)


def tokens(count: int) -> list[int]:
    return rng.choices(range(10, 30000), k=count)


def seconds(llm: LLM, prompts: list[list[int]], new_tokens: int, **sampling: float) -> float:
    params = SamplingParams(**{"temperature": 0, **sampling}, max_tokens=new_tokens, ignore_eos=True)
    started = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - started


def decode_rate(llm: LLM, batch: int, length: int, steps: int = 128, **sampling: float) -> float:
    first, whole = (seconds(llm, [tokens(length) for _ in range(batch)], n, **sampling) for n in (1, steps + 1))
    return batch * steps / (whole - first)


def start(folder: str, max_seq_len: int | None, figures: dict[str, float]) -> LLM:
    def watched_load(*args: object) -> object:
        before = torch.cuda.memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        module = load(*args)
        peaks.append(torch.cuda.max_memory_reserved() - before)
        return module

    load, peaks = loading.load, []
    loading.load = watched_load
    llm = LLM(folder, load_format=load_format(folder), skip_tokenizer_init=True, max_seq_len=max_seq_len)
    loading.load = load
    figures.setdefault("peak_memory_over_weights", peaks[0] / llm._deployment.plan.weight_bytes)
    for batch, length in (1, 128), (1, 8192), (64, 1024):
        figures[f"decode_{batch}x{length}_tok_s_at_{llm.max_seq_len}"] = decode_rate(llm, batch, length)
    return llm


def main(folder: str) -> None:
    figures: dict[str, float] = {}
    start(folder, None, figures).close()
    with start(folder, 8448, figures) as llm:
        prefixes = [tokens(8192) for _ in range(3)]
        for name in "first_token_cold_ms", "first_token_shared_prefix_ms":
            figures[name] = 1e3 * statistics.median(seconds(llm, [prefix + tokens(32)], 1) for prefix in prefixes)
        figures["compiles_after_warmup"] = llm.stats()["compiles_after_warmup"]
    print(json.dumps({name: round(figure, 3) for name, figure in figures.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
