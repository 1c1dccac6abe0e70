"""Time the sampling kernel inside a CUDA graph: python -m benchmarks.sampler"""

from itertools import pairwise, product
from statistics import median
from typing import Any

import torch

from autodeploy.core.sampling_params import SamplingParams
from autodeploy.core.step import Admission
from autodeploy.runtime.sampler import Sampler

CASES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.8},
    "+ top_p 0.95": {"temperature": 0.8, "top_p": 0.95},
    "+ top_k 50": {"temperature": 0.8, "top_p": 0.95, "top_k": 50},
    "+ penalty": {"temperature": 0.8, "top_p": 0.95, "top_k": 50, "repetition_penalty": 1.1},
}
SPREADS = {"flat": 0.6, "peaked": 5.0}  # the logits' standard deviation; random weights give flat ones
STEPS = 20  # in one graph, each at another position, since the draw decides how many passes top_p takes


def microseconds(logits: torch.Tensor, fields: dict[str, Any]) -> float:
    rows, vocab = logits.shape
    sampler, prompt = Sampler(rows, vocab, "cuda"), list(range(0, vocab, vocab // 500))
    params = [SamplingParams(seed=slot, **fields).with_defaults({}) for slot in range(rows)]
    sampler.admit([Admission(slot, own, prompt, len(prompt)) for slot, own in enumerate(params)])
    slots = torch.arange(rows, dtype=torch.int32, device="cuda")
    positions = [torch.full_like(slots, len(prompt) + step) for step in range(STEPS)]
    sampler.sample(logits, slots, positions[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step_positions in positions:
            sampler.sample(logits, slots, step_positions)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return median(start.elapsed_time(end) for start, end in pairwise(events)) * 1000 / STEPS


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, bfloat16, microseconds a step")
    print("vocabulary", "batch", "logits", *CASES, sep=" | ")
    for vocab, rows, (shape, spread) in product([128256, 262144], [1, 64, 256], SPREADS.items()):
        logits = (spread * torch.randn(rows, vocab, device="cuda")).bfloat16()
        print(vocab, rows, shape, *(f"{microseconds(logits, fields):.1f}" for fields in CASES.values()), sep=" | ")


if __name__ == "__main__":
    main()
