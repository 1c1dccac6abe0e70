"""Time the attention kernels inside CUDA graphs: python benchmarks/attention.py"""

import random
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.custom_ops.attention.latent_attention import latent_attention
from autodeploy.custom_ops.linear.fp8 import FP8

TOKENS_PER_BLOCK = 32
LAYERS = 16  # calls in one graph, each with its own cache
RANK, SHARED, VALUE_DIM = 512, 64, 128  # of latent attention
Sequences = list[tuple[int, int]]  # (tokens in this step, tokens in all)


class Geometry(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    latent: bool = False  # with DeepSeek's sizes, and its projections
    cache: torch.dtype = torch.bfloat16


class Case(NamedTuple):
    sequences: Sequences
    spans: int = 0  # pad both span tables to this many rows, as a graph for mixed batches does
    max_kv_len: int = 131072


GEOMETRIES = {
    "32/8 x 128": Geometry(32, 8, 128),
    "32/8 x 64": Geometry(32, 8, 64),
    "4/1 x 256": Geometry(4, 1, 256),
    "4/1 x 256, window 512": Geometry(4, 1, 256, 512),
    "16 x latent": Geometry(16, 1, 192, latent=True),
}
_lengths = random.Random(0).choices(range(32, 1025), k=256)
CASES = {
    "decode 1 x 128": Case([(1, 128)]),
    "decode 1 x 256": Case([(1, 256)]),
    "decode 1 x 400": Case([(1, 400)]),
    "decode 1 x 8,192": Case([(1, 8192)]),
    "the same, max_kv_len 8,448": Case([(1, 8192)], max_kv_len=8448),
    "decode 1 x 32,768": Case([(1, 32768)]),
    "the same among 256 empty spans": Case([(1, 32768)], spans=256),
    "decode 64 x 1,024": Case([(1, 1024)] * 64),
    "decode 256 x 1,024": Case([(1, 1024)] * 256),
    "decode 256 x 32 to 1,024": Case([(1, length) for length in _lengths]),
    "prefill 128": Case([(128, 128)]),
    "prefill 16 x 32 to 1,024": Case([(length, length) for length in _lengths[:16]]),
    "prefill 8,192": Case([(8192, 8192)]),
    "prefill 2,048 after 30,720": Case([(2048, 32768)]),
}


def layers(geometry: Geometry, case: Case) -> Callable[[], object]:
    """A function that attends once in each of LAYERS caches, whose blocks are shuffled."""
    heads, kv_heads, head_dim, window, latent, stored = geometry
    columns = -(-max(length for _, length in case.sequences) // TOKENS_PER_BLOCK)
    blocks = len(case.sequences) * columns
    table = torch.zeros(len(case.sequences), case.max_kv_len // TOKENS_PER_BLOCK, dtype=torch.int32)
    table[:, :columns] = torch.randperm(blocks).view(-1, columns)
    decodes: list[list[int]] = []
    prefills: list[list[int]] = []
    tokens = 0
    for slot, (count, length) in enumerate(case.sequences):
        (decodes if count == 1 else prefills).append([slot, tokens, count, length])
        tokens += count
    spans = [torch.tensor(rows + [[0] * 4] * (case.spans - len(rows))).view(-1, 4) for rows in (decodes, prefills)]
    metadata = [part.to("cuda", torch.int32) for part in (table, *spans)]
    query = torch.randn(tokens, heads + 2 * kv_heads, head_dim, device="cuda", dtype=torch.bfloat16)[:, :heads]
    shape = (
        (1, blocks, TOKENS_PER_BLOCK, 1, RANK + SHARED) if latent else (2, blocks, TOKENS_PER_BLOCK, kv_heads, head_dim)
    )
    caches = query.new_empty(LAYERS, *shape, dtype=stored).copy_(query.new_empty(shape).normal_())
    weights = query.new_empty(LAYERS, heads, head_dim - SHARED + VALUE_DIM, RANK).normal_(std=RANK**-0.5)
    options = {"scale": head_dim**-0.5, "window": window, "softcap": 0.0, "max_kv_len": case.max_kv_len}

    def run() -> None:
        for cache, weight in zip(caches, weights, strict=True):
            if latent:
                latent_attention(query, cache, *metadata, None, weight, **options, backend="cuda")
            else:
                cached_attention(query, cache, *metadata, None, **options, backend="cuda")

    return run


def microseconds(run: Callable[[], object], calls: int = LAYERS, replays: int = 7) -> float:
    """The median time of one layer. L2 is flushed before each replay, as a model's weights would flush it."""
    run()
    graph = torch.cuda.CUDAGraph()
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    flush = torch.zeros(1 << 26, device="cuda")
    with torch.cuda.graph(graph):
        flush.sum()
        start.record()
        run()
        end.record()
    times = []
    for _ in range(replays):
        graph.replay()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end))
    return 1000 * statistics.median(times) / calls


def rate(geometry: Geometry, sequences: Sequences, time: float) -> str:
    """Cache bytes for decode and arithmetic for prefill, of visible keys only."""
    positions = (position for count, length in sequences for position in range(length - count, length))
    pairs = sum(min(position + 1, geometry.window or position + 1) for position in positions)
    if all(count == 1 for count, _ in sequences):
        values = RANK + SHARED if geometry.latent else 2 * geometry.kv_heads * geometry.head_dim
        return f"{1e-6 * pairs * values * geometry.cache.itemsize / time:.2f} TB/s"
    columns = geometry.head_dim + (VALUE_DIM if geometry.latent else geometry.head_dim)
    return f"{2e-6 * pairs * geometry.heads * columns / time:.0f} TFLOP/s"


def main() -> None:
    for cache in (torch.bfloat16, FP8):
        table = Table(str(cache), *GEOMETRIES, title=torch.cuda.get_device_name())
        geometries = [geometry._replace(cache=cache) for geometry in GEOMETRIES.values()]
        for name, case in CASES.items():
            times = {geometry: microseconds(layers(geometry, case)) for geometry in geometries}
            table.add_row(name, *(f"{time:.1f} us, {rate(g, case.sequences, time)}" for g, time in times.items()))
        Console(width=170).print(table)


if __name__ == "__main__":
    main()
