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
from autodeploy.custom_ops.attention.plan_attention import plan_attention
from autodeploy.custom_ops.linear.fp8 import FP8

TOKENS_PER_BLOCK = 32
MOST_DECODED = 8  # a span up to this long is in `decodes`, as in a step that verifies drafts
LAYERS = 8  # calls in one graph, each with its own cache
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
    max_seq_len: int = 131072
    shared: int = 0  # tokens at the start of all sequences, in the same blocks


GEOMETRIES = {
    "32/8 x 128": Geometry(32, 8, 128),
    "32/8 x 64": Geometry(32, 8, 64),
    "4/1 x 256": Geometry(4, 1, 256),
    "8/2 x 512": Geometry(8, 2, 512),
    "16 x latent": Geometry(16, 1, 192, latent=True),
}
_lengths = random.Random(0).choices(range(32, 1025), k=16)
CASES = {
    "decode 1 x 128": Case([(1, 128)]),
    "decode 1 x 400": Case([(1, 400)]),
    "decode 1 x 8,192": Case([(1, 8192)]),
    "the same, max_seq_len 8,448": Case([(1, 8192)], max_seq_len=8448),
    "decode 1 x 32,768": Case([(1, 32768)]),
    "decode 8 x 400": Case([(1, 400)] * 8),
    "decode 64 x 1,024": Case([(1, 1024)] * 64),
    "the same, max_seq_len 8,448, among 256 spans": Case([(1, 1024)] * 64, spans=256, max_seq_len=8448),
    "decode 32 that share 32,768": Case([(1, 32768 + 80)] * 32, shared=32768),
    "verify 4 tokens, 1 x 400": Case([(4, 400)]),
    "verify 4 tokens, 1 x 32,768": Case([(4, 32768)]),
    "verify 8 tokens, 1 x 32,768": Case([(8, 32768)]),
    "verify 4 tokens, 64 x 1,024": Case([(4, 1024)] * 64),
    "verify 8 tokens, 64 x 1,024": Case([(8, 1024)] * 64),
    "prefill 64 after 32,768": Case([(64, 32768 + 64)]),
    "prefill 128": Case([(128, 128)]),
    "prefill 16 x 32 to 1,024": Case([(length, length) for length in _lengths]),
    "prefill 8,192": Case([(8192, 8192)]),
    "prefill 2,048 after 30,720": Case([(2048, 32768)]),
}


def layers(geometry: Geometry, case: Case) -> Callable[[], object]:
    """A function that attends once in each of LAYERS caches, whose blocks are shuffled, with one plan for all."""
    heads, kv_heads, head_dim, window, latent, stored = geometry
    columns = -(-max(length for _, length in case.sequences) // TOKENS_PER_BLOCK)
    shared_columns = case.shared // TOKENS_PER_BLOCK
    blocks = shared_columns + len(case.sequences) * (columns - shared_columns)
    shuffled = torch.randperm(blocks)
    table = torch.zeros(len(case.sequences), case.max_seq_len // TOKENS_PER_BLOCK, dtype=torch.int32)
    table[:, :shared_columns] = shuffled[:shared_columns]
    table[:, shared_columns:columns] = shuffled[shared_columns:].view(len(table), -1)
    decodes: list[list[int]] = []
    prefills: list[list[int]] = []
    tokens = 0
    for slot, (count, length) in enumerate(case.sequences):
        (decodes if count <= MOST_DECODED else prefills).append([slot, tokens, count, length])
        tokens += count
    spans = [torch.tensor(rows + [[0] * 4] * (case.spans - len(rows))).view(-1, 4) for rows in (decodes, prefills)]
    metadata = [part.to("cuda", torch.int32) for part in (table, *spans)]
    query = torch.randn(tokens, heads + 2 * kv_heads, head_dim, device="cuda", dtype=torch.bfloat16)[:, :heads]
    shape = (
        (1, blocks, TOKENS_PER_BLOCK, 1, RANK + SHARED) if latent else (2, blocks, TOKENS_PER_BLOCK, kv_heads, head_dim)
    )
    caches = query.new_empty(LAYERS, *shape, dtype=stored).copy_(query.new_empty(shape).normal_())
    weights = query.new_empty(LAYERS, heads, head_dim - SHARED + VALUE_DIM, RANK).normal_(std=RANK**-0.5)
    options = {"scale": head_dim**-0.5, "window": window, "softcap": 0.0, "backend": "cuda"}
    sizes = {"key_dim": shape[-1], "value_dim": RANK if latent else 0}

    def run() -> None:
        plan = plan_attention(query, caches[0], *metadata, window=window, chunk=0, **sizes)
        for cache, weight in zip(caches, weights, strict=True):
            if latent:
                latent_attention(query, cache, *metadata, None, weight, **options, plan=plan)
            else:
                cached_attention(query, cache, *metadata, None, **options, plan=plan)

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


def rate(geometry: Geometry, case: Case, time: float) -> str:
    """Cache bytes for short spans, a shared one counted once, and arithmetic for prefill. Only visible keys count."""
    if all(count <= MOST_DECODED for count, _ in case.sequences):
        keys = sum(min(length, geometry.window or length) for _, length in case.sequences)
        keys -= 0 if geometry.window else case.shared * (len(case.sequences) - 1)
        values = RANK + SHARED if geometry.latent else 2 * geometry.kv_heads * geometry.head_dim
        return f"{1e-6 * keys * values * geometry.cache.itemsize / time:.2f} TB/s"
    positions = (position for count, length in case.sequences for position in range(length - count, length))
    pairs = sum(min(position + 1, geometry.window or position + 1) for position in positions)
    columns = geometry.head_dim + (VALUE_DIM if geometry.latent else geometry.head_dim)
    return f"{2e-6 * pairs * geometry.heads * columns / time:.0f} TFLOP/s"


def main() -> None:
    for cache in (torch.bfloat16, FP8):
        table = Table(str(cache), *GEOMETRIES, title=torch.cuda.get_device_name())
        geometries = [geometry._replace(cache=cache) for geometry in GEOMETRIES.values()]
        for name, case in CASES.items():
            times = {geometry: microseconds(layers(geometry, case)) for geometry in geometries}
            table.add_row(name, *(f"{time:.1f} us, {rate(g, case, time)}" for g, time in times.items()))
        Console(width=170).print(table)


if __name__ == "__main__":
    main()
