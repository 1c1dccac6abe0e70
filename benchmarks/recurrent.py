"""The recurrent kernels' time for one layer of Qwen3-Next. From the repository root: python -m benchmarks.recurrent"""

from collections.abc import Callable
from statistics import median

import torch

from autodeploy.core.step import Step
from autodeploy.custom_ops.recurrent.causal_conv import cached_causal_conv
from autodeploy.custom_ops.recurrent.gated_delta import cached_gated_delta
from autodeploy.custom_ops.recurrent.scan import cached_scan
from autodeploy.runtime.batch import BatchLayout, decode_shape, mixed_shape

SLOTS, GROUPS, HEADS, DIM, TAPS, REPEATS = 256, 16, 32, 128, 4, 5
CHANNELS, SCAN_STATE = (2 * GROUPS + HEADS) * DIM, HEADS * DIM * DIM


def microseconds(call: Callable[[], object]) -> float:
    call()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(REPEATS):
            call()
    for _ in range(REPEATS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / REPEATS)
    return median(times)


def measure(spans: int, length: int) -> tuple[float, float, float]:
    tokens, layout = spans * length, BatchLayout(SLOTS)
    shape = decode_shape(spans) if length == 1 else mixed_shape(tokens, SLOTS)
    step = Step(list(range(spans)), [32] * spans, [length] * spans, [0] * tokens)
    batch = layout.views(torch.from_numpy(layout.pack(step, shape)).cuda(), shape)
    states = torch.zeros(1 + SLOTS, SCAN_STATE + (TAPS - 1) * CHANNELS, device="cuda")
    cache = states, torch.zeros(1 + SLOTS, 512, dtype=torch.int32, device="cuda"), batch["decodes"], batch["prefills"]
    x, weight = (torch.randn(size, device="cuda").bfloat16() for size in ((tokens, CHANNELS), (CHANNELS, TAPS)))
    beta = torch.rand(tokens, HEADS, device="cuda")
    inputs = *x.unflatten(1, (-1, DIM)).split([GROUPS, GROUPS, HEADS], 1), beta, -beta[..., None], None, None
    common = {"tokens_per_block": 32, "backend": "cuda"}
    conv = {"dilation": 1, "silu": True, "offset": SCAN_STATE, **common}
    scan = {"delta_rule": True, "normalize": True, "scale": DIM**-0.5, "offset": 0, **common}
    gate, b = (torch.randn(tokens, size, device="cuda").bfloat16() for size in (HEADS * DIM, HEADS))
    layer = x, gate, b, b, weight, beta[0], -beta[0], torch.ones(DIM, device="cuda"), batch["slots"]
    sizes = {"groups": GROUPS, "key_dim": DIM, "eps": 1e-6, "scale": DIM**-0.5}
    offsets = {"conv_offset": SCAN_STATE, "scan_offset": 0}
    return (
        microseconds(lambda: cached_causal_conv(x, weight, None, batch["slots"], *cache, **conv)),
        microseconds(lambda: cached_scan(*inputs, *cache, **scan)),
        microseconds(lambda: cached_gated_delta(*layer, *cache, **sizes, **offsets, **common)),
    )


if __name__ == "__main__":
    print("| Requests | Tokens each | `causal_conv` (µs) | `scan` (µs) | `gated_delta` (µs) |\n|--:|--:|--:|--:|--:|")
    for case in (1, 1), (32, 1), (256, 1), (1, 512), (8, 1024), (1, 8192):
        print("| {:,} | {:,} | {:,.1f} | {:,.1f} | {:,.1f} |".format(*case, *measure(*case)), flush=True)
