"""Time a layer of experts inside CUDA graphs: python -m benchmarks.experts"""

from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from autodeploy.custom_ops.activation import gated_activation
from autodeploy.custom_ops.experts import expert_linear, mix_experts
from benchmarks.attention import microseconds

LAYERS = 4


class Experts(NamedTuple):
    count: int
    top_k: int
    hidden: int
    inner: int


SIZES = {"Qwen3-30B-A3B": Experts(128, 8, 2048, 768), "DeepSeek-V2-Lite": Experts(64, 6, 2048, 1408)}
TOKEN_COUNTS = 1, 4, 16, 64, 256, 1024, 8192


def measure(sizes: Experts, tokens: int) -> str:
    """Each call has weights of its own, so none is in L2. Tokens choose their experts uniformly."""
    count, top_k, hidden, inner = sizes
    x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
    ups = x.new_empty(LAYERS, count, 2 * inner, hidden).normal_(std=0.02)
    downs = x.new_empty(LAYERS, count, hidden, inner).normal_(std=0.02)
    weights, choices = x.new_empty(tokens, count).uniform_().topk(top_k)

    def run() -> None:
        for up, down in zip(ups, downs, strict=True):
            activated = gated_activation(expert_linear(x, up, None, choices), "silu")
            mix_experts(expert_linear(activated, down, None, choices), weights)

    time, size = microseconds(run, LAYERS), 3 * hidden * inner
    read, computed = 2e-6 * size * len(choices.unique()), 2e-6 * size * choices.numel()
    return f"{time:.0f} us, {read / time:.2f} TB/s, {computed / time:.0f} TFLOP/s"


def main() -> None:
    table = Table("Tokens, bfloat16", *SIZES, title=torch.cuda.get_device_name())
    for tokens in TOKEN_COUNTS:
        table.add_row(str(tokens), *(measure(sizes, tokens) for sizes in SIZES.values()))
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
