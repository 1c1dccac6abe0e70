"""Time a layer of experts inside CUDA graphs: python -m benchmarks.experts"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from autodeploy.custom_ops.experts.fp8_experts import fp8_experts
from autodeploy.custom_ops.experts.fused_experts import fused_experts
from autodeploy.custom_ops.experts.packed_experts import packed_experts
from autodeploy.custom_ops.launch.vectors import ceil_div
from autodeploy.custom_ops.linear.fp8 import FP8
from autodeploy.custom_ops.quantized.scheme import Parts, Scheme
from autodeploy.custom_ops.quantized.slabs import arrange
from benchmarks.attention import microseconds

LAYERS = 4


class Experts(NamedTuple):
    count: int
    top_k: int
    hidden: int
    inner: int


class Format(NamedTuple):
    """An op, and a function from a shape and whether it is gated to the op's arguments for one weight."""

    op: Callable[..., Tensor]
    weight: Callable[[tuple[int, int, int], bool], list[Tensor | str]]


SIZES = {
    "Qwen3-30B-A3B": Experts(128, 8, 2048, 768),
    "gpt-oss-20b": Experts(32, 4, 2880, 2880),
    "Qwen3-Next": Experts(512, 10, 2048, 512),
}
TOKEN_COUNTS = 1, 4, 16, 64, 256, 1024, 8192


def half(shape: tuple[int, int, int], gated: bool) -> list[Tensor | str]:
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(0.02)]


def fp8(shape: tuple[int, int, int], gated: bool, blocks: bool) -> list[Tensor | str]:
    experts, outputs, inputs = shape
    scales = (experts, outputs // 8, ceil_div(inputs, 128)) if blocks else (experts, outputs)
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(FP8), torch.full(scales, 0.02, device="cuda")]


def packed(shape: tuple[int, int, int], gated: bool, scheme: Scheme) -> list[Tensor | str]:
    """All experts are copies of one."""
    experts, outputs, inputs = shape
    scheme = replace(scheme, columns=inputs)
    codes = torch.randint(256, (1, outputs, scheme.field_bytes[0]), dtype=torch.uint8, device="cuda")
    scales = torch.full((1, outputs, scheme.groups), 2.0**-7, device="cuda")
    slabs, row_scales = arrange(Parts(codes, scales).packed(), str(scheme), gated)
    return [slabs.repeat(experts, 1, 1, 1), row_scales.repeat(experts, 1), str(scheme)]


FORMATS = {
    "bfloat16": Format(fused_experts, half),
    "FP8": Format(fp8_experts, partial(fp8, blocks=False)),
    "FP8 blocks": Format(fp8_experts, partial(fp8, blocks=True)),
    "MXFP4": Format(packed_experts, partial(packed, scheme=Scheme("e2m1", 0, 32, scale_dtype="float8_e8m0fnu"))),
    "int4": Format(packed_experts, partial(packed, scheme=Scheme("int4", 0, 128, scale_dtype="bfloat16"))),
}


class Layers:
    """Each layer has weights of its own, so none is in L2."""

    def __init__(self, sizes: Experts, stored: Format) -> None:
        count, _, hidden, inner = sizes
        self._sizes = sizes
        self._op = stored.op
        self._weights = [
            [*stored.weight((count, 2 * inner, hidden), True), *stored.weight((count, hidden, inner), False)]
            for _ in range(LAYERS)
        ]

    def measure(self, tokens: int) -> str:
        """Tokens choose their experts uniformly."""
        count, top_k, hidden, inner = self._sizes
        torch.manual_seed(0)
        x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
        weights, choices = torch.rand(tokens, count, device="cuda").topk(top_k)

        def run() -> None:
            for layer in self._weights:
                self._op(x, *layer, choices, weights, "silu")

        time = microseconds(run, LAYERS)
        expert_bytes = sum(tensor.nbytes for tensor in self._weights[0] if isinstance(tensor, Tensor)) / count
        read = 1e-6 * expert_bytes * len(choices.unique())
        computed = 6e-6 * hidden * inner * choices.numel()
        return f"{time:.0f} us, {read / time:.2f} TB/s, {computed / time:.0f} TFLOP/s"


def column(sizes: Experts, stored: Format) -> list[str]:
    return list(map(Layers(sizes, stored).measure, TOKEN_COUNTS))


def main() -> None:
    for name, stored in FORMATS.items():
        table = Table("Tokens", *SIZES, title=f"{torch.cuda.get_device_name()}, {name}")
        for row in zip(map(str, TOKEN_COUNTS), *(column(sizes, stored) for sizes in SIZES.values()), strict=True):
            table.add_row(*row)
        Console(width=140).print(table)


if __name__ == "__main__":
    main()
