"""How long a model takes to change its weights, to sleep and to wake, and how much memory its sleep gives back.

    python benchmarks/live_weights.py tests/models/llama-3.1-8b

The weights are random. New ones of equal shape are one tensor, so that the GPU need not hold the model twice.
"""

import argparse
import json
import time
from collections.abc import Callable

import torch

from autodeploy import LLM, SamplingParams


def start(model: str, cache_tokens: int | None) -> LLM:
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "max_seq_len": 2048}
    settings |= {"max_batch_size": 8, "max_num_tokens": 64}  # They shorten the start, and change no figure here.
    llm = LLM(model, enable_sleep_mode=True, kv_cache_config={"max_tokens": cache_tokens}, **settings)
    llm.sleep()  # The first sleep also pins its host memory.
    llm.wake_up()
    return llm


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return round(time.perf_counter() - began, 3)


def measure(llm: LLM) -> dict[str, object]:
    def answer() -> list[int]:
        return llm.generate([5, 6, 7], SamplingParams(temperature=0, max_tokens=8), False)[0].outputs[0].token_ids

    shapes = {name: weight.shape for name, weight in llm._deployment.plan.source.skeleton.named_parameters()}
    by_shape = {shape: 0.02 * torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in set(shapes.values())}
    figures: dict[str, object] = {"device": torch.cuda.get_device_name()}
    figures["update_s"] = seconds(lambda: llm.update_weights((name, by_shape[shapes[name]]) for name in shapes))
    by_shape.clear()
    before = answer()
    torch.cuda.empty_cache()
    free_awake, _ = torch.cuda.mem_get_info()
    figures["sleep_s"] = seconds(llm.sleep)
    figures["freed_gib"] = round((torch.cuda.mem_get_info()[0] - free_awake) / 2**30, 2)
    figures["still_in_torch_gib"] = round(torch.cuda.memory_reserved() / 2**30, 2)
    figures["wake_s"] = seconds(llm.wake_up)
    return figures | {"same_answer": answer() == before, "compiles": llm.stats()["compiles_after_warmup"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cache-tokens", type=int)
    options = parser.parse_args()
    print(json.dumps(measure(start(options.model, options.cache_tokens))))
