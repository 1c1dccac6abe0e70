"""Time a layer of experts inside CUDA graphs: python -m benchmarks.experts"""

from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from autodeploy.custom_ops.experts.fp8_experts import fp8_experts
from autodeploy.custom_ops.experts.fused_experts import fused_experts
from autodeploy.custom_ops.linear.fp8 import FP8
from benchmarks.attention import microseconds

LAYERS = 4


class Experts(NamedTuple):
    count: int
    top_k: int
    hidden: int
    inner: int


SIZES = {
    "Qwen3-30B-A3B": Experts(128, 8, 2048, 768),
    "DeepSeek-V2-Lite": Experts(64, 6, 2048, 1408),
    "Qwen3-Next": Experts(512, 10, 2048, 512),
}
TOKEN_COUNTS = 1, 4, 16, 64, 256, 1024, 8192


def matrices(sizes: Experts, dtype: torch.dtype) -> list[list[torch.Tensor]]:
    """Each layer has weights of its own, so none is in L2."""
    count, _, hidden, inner = sizes
    layers: list[list[torch.Tensor]] = [[] for _ in range(LAYERS)]
    for layer in layers:
        for shape in (count, 2 * inner, hidden), (count, hidden, inner):
            weight = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
            layer += (
                [weight.to(FP8), torch.full(shape[:2], 0.02, device="cuda")] if dtype == FP8 else [weight.mul_(0.02)]
            )
    return layers


def measure(sizes: Experts, layers: list[list[torch.Tensor]], tokens: int) -> str:
    """Tokens choose their experts uniformly."""
    count, top_k, hidden, inner = sizes
    x, dtype = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16), layers[0][0].dtype
    weights, choices = torch.rand(tokens, count, device="cuda").topk(top_k)

    def run() -> None:
        for layer in layers:
            (fp8_experts if dtype == FP8 else fused_experts)(x, *layer, choices, weights, "silu")

    time, size = microseconds(run, LAYERS), 3 * hidden * inner
    read, computed = 1e-6 * dtype.itemsize * size * len(choices.unique()), 2e-6 * size * choices.numel()
    return f"{time:.0f} us, {read / time:.2f} TB/s, {computed / time:.0f} TFLOP/s"


def column(sizes: Experts, dtype: torch.dtype) -> list[str]:
    layers = matrices(sizes, dtype)
    return [measure(sizes, layers, tokens) for tokens in TOKEN_COUNTS]


def main() -> None:
    for dtype in torch.bfloat16, FP8:
        table = Table("Tokens", *SIZES, title=f"{torch.cuda.get_device_name()}, {dtype}")
        for row in zip(map(str, TOKEN_COUNTS), *(column(sizes, dtype) for sizes in SIZES.values()), strict=True):
            table.add_row(*row)
        Console(width=140).print(table)


if __name__ == "__main__":
    main()
