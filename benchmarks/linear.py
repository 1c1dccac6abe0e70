"""Time the layers and the logits head of a decode step, in a CUDA graph, on random weights.

python benchmarks/linear.py tests/models/llama-3.1-8b --rows 1 4 16 64 [--fp8]
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.custom_ops.attention.rope_write_kv import rope_write_kv
from autodeploy.custom_ops.linear.fp8 import stored_fp8
from autodeploy.custom_ops.linear.fp8_linear import fp8_linear
from autodeploy.custom_ops.linear.fp8_mlp import fp8_mlp
from autodeploy.custom_ops.linear.fused_linear import NO_NORMS, fused_linear
from autodeploy.custom_ops.quantized.linear import quantized_linear
from autodeploy.custom_ops.quantized.slabs import arrange
from autodeploy.model.formats.fp4 import Mxfp4, Nvfp4
from autodeploy.model.formats.fp8 import Fp8
from autodeploy.model.formats.integers import Awq, PackQuantized
from autodeploy.model.formats.packed_weights import PackedWeight

FORMATS = {
    "bf16": None,
    "fp8": Fp8(),
    "fp8-blocks": Fp8((128, 128)),
    "int4": PackQuantized(4, 128, symmetric=True, scale_dtype="bfloat16"),
    "int8": PackQuantized(8, None, symmetric=True),
    "awq": Awq(4, 128, symmetric=False),
    "nvfp4": Nvfp4(),
    "mxfp4": Mxfp4(),
}
CONTEXT = 256  # tokens in each sequence


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") / shape[-1] ** 0.5


def layer(weights: str, outputs: int, inputs: int, gated: bool) -> tuple[Any, ...]:
    """The arguments that stand for a linear layer with no bias in its op."""
    if not (stored := FORMATS[weights]):
        return random(outputs, inputs), None
    scheme = stored.scheme(outputs, inputs)
    weight = PackedWeight(stored, scheme, (outputs, scheme.row_bytes), transposed=False)
    packed = weight.random(inputs**-0.5, torch.Generator("cuda").manual_seed(0))
    if isinstance(stored, Fp8):
        return *stored_fp8(packed, str(scheme)), None
    return *arrange(packed, str(scheme), gated), None, str(scheme), outputs


class Decoder:
    """The fused ops that a Llama-like model of these sizes compiles to."""

    def __init__(self, config: dict[str, Any], weights: str) -> None:
        self.hidden, inner = config["hidden_size"], config["intermediate_size"]
        self.heads = [config["num_attention_heads"], *2 * [config["num_key_value_heads"]]]
        self.head_dim = config.get("head_dim", self.hidden // self.heads[0])
        qkv, output = (sum(self.heads) * self.head_dim, self.hidden), (self.hidden, self.heads[0] * self.head_dim)
        shapes = (*qkv, False), (*output, False), (2 * inner, self.hidden, True), (self.hidden, inner, False)
        self.op = {"bf16": fused_linear, "fp8": fp8_linear, "fp8-blocks": fp8_linear}.get(weights, quantized_linear)
        self.layers = [[layer(weights, *shape) for shape in shapes] for _ in range(config["num_hidden_layers"])]
        self.norm = random(self.hidden)
        self.head = random(config["vocab_size"], self.hidden)
        self.bytes = self.head.nbytes + sum(weight[0].nbytes for weights in self.layers for weight in weights)

    def step(self, rows: int) -> Callable[[], object]:
        embedded, angles = random(rows, self.hidden), random(2, rows, 1, self.head_dim)
        spans = torch.tensor([[row, row, 1, CONTEXT] for row in range(rows)], dtype=torch.int32, device="cuda")
        slots, positions = spans[:, 0].contiguous(), spans[:, 3] - 1
        table = torch.arange(rows * CONTEXT // 32, dtype=torch.int32, device="cuda").view(rows, -1)
        caches = [random(2, table.numel(), 32, self.heads[1], self.head_dim) for _ in self.layers]
        options = {"scale": 1.0, "window": 0, "softcap": 0.0, "backend": "cuda"}

        op, plain, gated = self.op, ("identity", False), ("silu", True)
        hints = {"before_attention": True} if op is fp8_linear else {}
        norm = None, self.norm, None, 1e-5, False

        def run() -> object:
            x = total = embedded
            for (qkv, output, gate_up, down), cache in zip(self.layers, caches, strict=True):
                x, total = op(x, *qkv, *plain, total, *norm, **hints)
                heads = x.view(rows, -1, self.head_dim).split(self.heads, 1)
                x = rope_write_kv(*heads, *angles, None, None, 0.0, cache, table, slots, positions)
                x = cached_attention(x, cache, table, spans, spans[:0], None, **options)
                x, _ = op(x.flatten(1), *output, *plain, *NO_NORMS)
                if op is fp8_linear:
                    x, total = fp8_mlp(x, *gate_up, *down, *gated, total, *norm)
                else:
                    x, total = op(x, *gate_up, *gated, total, *norm)
                    x, _ = op(x, *down, *plain, *NO_NORMS)
            return fused_linear(x, self.head, None, *plain, *NO_NORMS)

        return run


def milliseconds(run: Callable[[], object], repeats: int = 15) -> float:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a decode step without its sampling.")
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64])
    formats = parser.add_argument_group("the format of the layers").add_mutually_exclusive_group()
    for name in FORMATS:
        formats.add_argument(f"--{name}", dest="weights", action="store_const", const=name, default="bf16")
    arguments = parser.parse_args()
    decoder = Decoder(json.loads((arguments.model / "config.json").read_text()), arguments.weights)
    for rows in arguments.rows:
        time = milliseconds(decoder.step(rows))
        print(f"{rows:4} rows  {time:7.3f} ms  {decoder.bytes / time / 1e9:.2f} TB/s of weights")


if __name__ == "__main__":
    main()
