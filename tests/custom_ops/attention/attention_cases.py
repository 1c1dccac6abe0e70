"""Batches for the attention tests, with all that a kernel must not read poisoned."""

from dataclasses import dataclass

import torch

from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.custom_ops.linear.fp8 import FP8
from tests.custom_ops.fusion_checks import launching

SLOTS = 300


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    softcap: float = 0.0
    sinks: torch.dtype | None = None
    tokens_per_block: int = 32
    dtype: torch.dtype = torch.bfloat16
    value_dim: int = 0  # of a latent cache, unless `joined`
    fp8: bool = False
    joined: bool = False  # each key is followed by its value
    chunk: int = 0
    two_way: bool = False  # not causal

    def __str__(self):
        names = "window", "softcap", "sinks", "value_dim", "fp8", "joined", "chunk", "two_way"
        extras = [f"{name}={getattr(self, name)}" for name in names if getattr(self, name)]
        shape = f"{self.heads}/{self.kv_heads}x{self.head_dim}-block{self.tokens_per_block}"
        return "-".join([shape, str(self.dtype), *extras]).replace("torch.", "")


class Batch:
    """Sequences of (tokens in this step, tokens in all), in shuffled slots and blocks. `room` fixes the shapes.

    A sequence may go on with (an earlier one's index, tokens): it then shares the blocks that those tokens fill.
    Spans of up to `drafts` more tokens than one are in `decodes`.
    """

    def __init__(self, layer, sequences, device="cpu", room=None, seed=0, drafts=0):
        torch.manual_seed(seed)
        size, heads = layer.tokens_per_block, layer.heads
        shape = layer.kv_heads, layer.head_dim + layer.joined * layer.value_dim
        tokens, spans, longest, cached = room or (
            sum(count for count, *_ in sequences),
            len(sequences) + 2,
            max(length for _, length, *_ in sequences),
            sum(length + size for _, length, *_ in sequences),
        )
        self.layer = layer
        self.options = {"scale": layer.head_dim**-0.5, "window": layer.window, "softcap": layer.softcap}
        self.options |= {"value_dim": layer.value_dim, "chunk": layer.chunk} | (
            {"causal": False} if layer.two_way else {}
        )
        parts = 1 if layer.value_dim else 2
        merged = 2 * torch.randn(tokens, heads + 2, layer.head_dim)  # wide scores, so that the weights are uneven
        self.query = merged.to(device, layer.dtype)[:, 1:-1]
        self.sinks = (2 + 2 * torch.randn(heads)).to(device, layer.sinks) if layer.sinks else None
        stored = FP8 if layer.fp8 else layer.dtype
        cache = torch.full((parts, 1 + cached // size, size, *shape), torch.nan, dtype=stored)
        table = torch.zeros(max(SLOTS, len(sequences)), -(-longest // size), dtype=torch.int32)
        free = (1 + torch.randperm(cached // size)).int()

        self.sequences, decodes, prefills, row = [], [], [], 0
        slots = torch.randperm(len(table)).tolist()
        for slot, (count, length, *sharing) in zip(slots, sequences, strict=False):
            first = max(0, length - count - layer.window + 1) if layer.window else 0
            columns = torch.arange(first // size, -(-length // size))
            table[slot, columns], free = free[: len(columns)], free[len(columns) :]
            if sharing:
                earlier, shared_tokens = sharing
                shared = columns[columns < shared_tokens // size]
                shared = shared[table[slots[earlier], shared] > 0]  # its window may have passed the others
                table[slot, shared] = table[slots[earlier], shared]
            positions = torch.arange(first, length)
            places = slice(None), table[slot, positions // size], positions % size
            known = cache[places].float()
            visible = torch.where(known.isnan(), torch.randn(known.shape), known).to(stored)
            cache[places] = visible
            self.sequences.append((slice(row, row + count), visible.to(device), first))
            (decodes if count <= 1 + drafts else prefills).append((slot, row, count, length))
            row += count
        self.spans = decodes + prefills
        padded = [torch.tensor(rows + [(0,) * 4] * (spans - len(rows))).int() for rows in (decodes, prefills)]
        self.cache, self.table, self.decodes, self.prefills = (t.to(device) for t in (cache, table, *padded))

    def slots_and_positions(self):
        """Of each token. Padding is at the start of the last slot."""
        places = torch.tensor([len(self.table) - 1, 0]).repeat(len(self.query), 1).int()
        for slot, row, count, length in self.spans:
            places[row : row + count, 0] = slot
            places[row : row + count, 1] = torch.arange(length - count, length)
        return [column.contiguous().to(self.query.device) for column in places.T]

    def select(self, width, lists=1):
        """Lets each token see only so many random keys."""
        slots, _ = self.slots_and_positions()
        selected = torch.full((len(slots), lists, width), -1, dtype=torch.int32)
        for _, row, count, length in self.spans:
            for token, keys in enumerate(range(length - count + 1, length + 1), row):
                selected[token, :, :keys] = torch.rand(lists, keys).argsort()[:, :width]
        self.options |= {"selected": selected.to(slots.device), "slots": slots}
        return self

    def with_bias(self, distances):
        bias = 2 * torch.randn(*self.query.shape[:2], distances)
        self.options |= {"bias": bias.to(self.query), "positions": self.slots_and_positions()[1]}
        return self

    @property
    def tensors(self):
        return self.query, self.cache, self.table, self.decodes, self.prefills

    def run(self, backend="cuda", path=cached_attention):
        return path(*self.tensors, self.sinks, **self.options, backend=backend)

    def keys_and_values(self, visible):
        stored = visible.repeat_interleave(self.layer.heads // self.layer.kv_heads, dim=2)
        if self.layer.joined:
            return stored[0].tensor_split([self.layer.head_dim], dim=2)
        return stored[0], stored[-1, ..., : self.layer.value_dim or None]

    def exact(self):
        """The textbook formula in float64, which never looks at the cache or the table."""
        results = []
        for rows, visible, first in self.sequences:
            query, (key, value) = self.query[rows].double(), self.keys_and_values(visible.double())
            scores = torch.einsum("qhd,khd->hqk", query, key) * self.options["scale"]
            if self.layer.softcap:
                scores = self.layer.softcap * torch.tanh(scores / self.layer.softcap)
            positions = torch.arange(len(key), device=key.device)
            distance = positions[-len(query) :, None] - positions
            if (bias := self.options.get("bias")) is not None:
                padded = torch.nn.functional.pad(bias[rows].double(), (0, len(key))).transpose(0, 1)
                scores += padded[:, torch.arange(len(query))[:, None], distance] * (distance >= 0)
            distance = distance.abs() if self.layer.two_way else distance
            weights = scores.exp() * ((distance >= 0) & (distance < (self.layer.window or len(key))))
            if self.layer.chunk:
                chunks = (first + positions) // self.layer.chunk
                weights *= chunks[-len(query) :, None] == chunks
            if "selected" in self.options:
                seen = (self.options["selected"][rows, ..., None] == positions).any(2).transpose(0, 1)
                weights *= seen.repeat_interleave(len(weights) // len(seen), 0)
            total = weights.sum(-1, keepdim=True)
            if self.sinks is not None:
                total += self.sinks.double().exp()[:, None, None]
            results.append(torch.einsum("hqk,khd->qhd", weights / total, value))
        return torch.cat(results)

    def check(self, result, roundings=2):
        """Every head of every token is within so many roundings: usually one of the weights, and one of the result."""
        exact = self.exact()
        assert result.shape == (*self.query.shape[:2], exact.shape[2])
        assert result.dtype == self.query.dtype and result.is_contiguous()
        # A sink can take nearly all the weight, and leave a result that float16 holds only as a subnormal.
        error = (result[: len(exact)] - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-2)
        assert error.max() <= max(roundings * torch.finfo(result.dtype).eps / 2, 2e-5)


def check_replays(make_batch, traffic, names):
    """One graph of two calls, which each launch `names`, serves every batch of `traffic`."""
    static = make_batch([])
    static.run()
    graph = torch.cuda.CUDAGraph()
    with launching(*names, *names), torch.cuda.graph(graph):
        results = static.run(), static.run()
    for seed, sequences in enumerate(traffic):
        batch = make_batch(sequences, seed=seed)
        for target, source in zip(static.tensors, batch.tensors, strict=True):
            target.copy_(source)
        graph.replay()
        batch.check(results[0])
        rows = sum(count for count, *_ in sequences)
        assert torch.equal(results[0][:rows], results[1][:rows])
