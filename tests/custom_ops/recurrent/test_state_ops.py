"""Spans that continue from a cached state give what whole sequences give, and leave the right snapshots."""

import random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from autodeploy.core.step import Step
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.library import cuda_paths
from autodeploy.custom_ops.recurrent.causal_conv import cached_causal_conv, causal_conv
from autodeploy.custom_ops.recurrent.gated_delta import cached_gated_delta
from autodeploy.custom_ops.recurrent.scan import cached_scan, scan
from autodeploy.runtime.batch import BatchLayout, decode_shape, mixed_shape
from tests.custom_ops.fusion_checks import CAPABILITIES, assert_rounded, compiling, device_work

OFFSET, SLOTS = 32, 80


class Case:
    offsets = (("offset", OFFSET),)

    def compare(self, result, expected):
        torch.testing.assert_close(result, expected, atol=1e-3, rtol=2 * torch.finfo(result.dtype).eps)


class Convolution(Case):
    whole, cached = causal_conv, cached_causal_conv

    def __init__(self, channels, taps=4, dilation=1, silu=True, bias=True):
        self.channels, self.taps, self.bias = channels, taps, bias
        self.size, self.options = (taps - 1) * dilation * channels, {"dilation": dilation, "silu": silu}

    def weights(self, dtype):
        return torch.randn(self.channels, self.taps).to(dtype), torch.randn(self.channels).to(
            dtype
        ) if self.bias else None

    def inputs(self, tokens, dtype):
        return [torch.randn(tokens, self.channels).to(dtype)]


class Float32Convolution(Convolution):
    def weights(self, dtype):
        return super().weights(torch.float32)


class Scan(Case):
    whole, cached = scan, cached_scan

    def __init__(self, groups, heads, key_dim, value_dim, decays=1, rates=0):
        self.shapes = (groups, key_dim), (groups, key_dim), (heads, value_dim)
        self.heads, self.decays, self.rates, self.size = heads, decays, rates, heads * key_dim * value_dim
        self.options = {"delta_rule": not rates, "normalize": not rates, "scale": 0.5}

    def weights(self, dtype):
        return (-torch.rand(self.heads, self.rates), torch.randn(self.heads)) if self.rates else (None, None)

    def inputs(self, tokens, dtype):
        decay = torch.rand(tokens, self.heads, self.decays) * (0.2 if self.rates else -0.1)
        return [
            *(torch.randn(tokens, *shape).to(dtype) for shape in self.shapes),
            torch.rand(tokens, self.heads),
            decay,
        ]


class ChunkedScan(Scan):
    def compare(self, result, expected):
        """Tensor cores take the state and the changes in bfloat16, so errors are relative to a whole token's values."""
        assert_rounded(result.flatten(1), expected.flatten(1).float(), 2)


class SuddenDecays(ChunkedScan):
    def inputs(self, tokens, dtype):
        """Some values forget all at once, so that the exponential of a sum with the wrong sign would overflow."""
        *others, decay = super().inputs(tokens, dtype)
        return [*others, decay.masked_fill(torch.rand_like(decay) < 0.05, -100)]


class GatedDelta(Case):
    cached = cached_gated_delta

    def __init__(self, groups, heads, key_dim, value_dim):
        self.heads, self.value_dim, self.widths = heads, value_dim, [groups * key_dim] * 2 + [heads * value_dim]
        history = 3 * sum(self.widths)
        self.size = history + heads * value_dim * key_dim
        self.offsets = ("conv_offset", OFFSET), ("scan_offset", OFFSET + history)
        self.options = {"groups": groups, "key_dim": key_dim, "eps": 1e-3, "scale": 0.5}

    def weights(self, dtype):
        taps, norm = torch.rand(sum(self.widths), 4).to(dtype), torch.randn(self.value_dim).to(dtype).float()
        return taps, torch.randn(self.heads), -0.1 * torch.rand(self.heads), norm

    def inputs(self, tokens, dtype):
        """Mostly positive. Were a first query at right angles to its key, the norm would leave only rounding."""
        widths = sum(self.widths), self.widths[2], self.heads, self.heads
        return [torch.randn(tokens, width).add(0.5).to(dtype) for width in widths]

    def whole(self, *args, groups, key_dim, eps, scale):
        x, gate, b, a, taps, decay_bias, rate, norm, positions = (arg.float() for arg in args)
        mixed = causal_conv(x, taps, None, positions, dilation=1, silu=True).split(self.widths, 1)
        inputs = (part.unflatten(1, (n, -1)) for part, n in zip(mixed, (groups, groups, self.heads), strict=True))
        gates = b.sigmoid(), (rate * F.softplus(a + decay_bias))[..., None]
        heads = scan(*inputs, *gates, None, None, positions, delta_rule=True, normalize=True, scale=scale)
        return F.rms_norm(heads, norm.shape, norm, eps).flatten(1) * F.silu(gate)

    def compare(self, result, expected):
        if result.dtype == torch.float32:
            super().compare(result, expected)
        else:  # a prompt's convolution, steps and scan are rounded too
            assert_rounded(result, expected, 4)


SMALL = {
    "conv": Convolution(5),
    "dilated conv": Convolution(300, taps=3, dilation=3, silu=False, bias=False),
    "conv with float32 weights": Float32Convolution(70),
    "delta rule": Scan(2, 4, 8, 3),
    "delta rule by key": Scan(2, 2, 36, 40, decays=36),
    "ssm by key and rate": Scan(3, 3, 12, 7, decays=12, rates=12),
    "ssm": Scan(2, 6, 4, 5, rates=1),
    "ssm by key": Scan(1, 70, 16, 1, rates=16),
    "gated delta": GatedDelta(2, 4, 8, 4),
}
REAL = {
    "wide conv": Convolution(2048),
    "wide delta rule": ChunkedScan(2, 4, 128, 128),
    "narrower delta rule": ChunkedScan(3, 3, 64, 192),
    "wide gated delta": GatedDelta(2, 4, 128, 128),
    "uneven gated delta": GatedDelta(1, 3, 64, 256),
    "wide delta rule by key": ChunkedScan(2, 2, 128, 128, decays=128),
    "sudden decays by key": SuddenDecays(2, 2, 64, 64, decays=64),
    "wide ssm by key": ChunkedScan(2, 2, 128, 64, decays=128, rates=1),
    "wide ssm": ChunkedScan(1, 4, 128, 64, rates=1),
    "widest ssm": Scan(2, 2, 256, 64, rates=1),
}
CASES = SMALL | REAL


def run_step(case, weights, rows, step, states, table, block):
    """One padded step. Its inputs are slices of wider tensors, as they are of a merged projection."""
    tokens, device = len(step.tokens), states.device
    shape = decode_shape(tokens + 1) if tokens == len(step.slots) else mixed_shape(tokens + 3, SLOTS)
    layout = BatchLayout(SLOTS)
    batch = layout.views(torch.from_numpy(layout.pack(step, shape)).to(device), shape)
    padded = [torch.cat([x, x.new_full((shape.tokens - tokens, *x.shape[1:]), torch.nan)]).to(device) for x in rows]
    inputs = [torch.cat([x, x], 1)[:, x.shape[1] :] for x in padded]
    inputs += [None if weight is None else weight.to(device) for weight in weights]
    inputs += [batch["slots"]] if case.cached != cached_scan else []
    options = {**case.options, **dict(case.offsets), "tokens_per_block": block, "backend": "cuda"}
    run = cuda_paths[case.cached] if states.is_meta else case.cached
    return run(*inputs, states, table.to(device), batch["decodes"], batch["prefills"], **options)


def check(case, lengths, block, seed=0, dtype=torch.float32, device="cpu"):
    torch.manual_seed(seed)
    rng, weights, columns = random.Random(seed), case.weights(dtype), -(-max(lengths) // block)
    sequences = [case.inputs(length, dtype) for length in lengths]
    positions = torch.cat([torch.arange(length) for length in lengths])
    expected = case.whole(*map(torch.cat, zip(*sequences, strict=True)), *weights, positions, **case.options)
    expected = expected.split(lengths)
    # Each sequence that fills a block has one snapshot. Whatever is read but was never written shows as NaN.
    points = {slot: rng.randint(1, length // block) for slot, length in enumerate(lengths) if length >= block}
    table = torch.zeros(SLOTS + 1, columns, dtype=torch.int32)
    for slot, point in points.items():
        table[slot, point - 1] = 1 + slot
    states = torch.full((1 + 2 * len(lengths), 2 * OFFSET + case.size + -case.size % 32), torch.nan, device=device)

    def finish(done):
        while left := {slot: lengths[slot] - start for slot, start in done.items() if start < lengths[slot]}:
            decoding = rng.random() < 0.3
            chosen = {slot: rng.choice([1, 1 if decoding else rng.randint(1, rest)]) for slot, rest in left.items()}
            slots = sorted(chosen, key=chosen.get)
            step = Step(slots, [done[s] for s in slots], [chosen[s] for s in slots], [0] * sum(chosen.values()))
            spans = [slice(done[slot], done[slot] + chosen[slot]) for slot in slots]
            pieces = [[x[span] for x in sequences[slot]] for slot, span in zip(slots, spans, strict=True)]
            result = run_step(case, weights, map(torch.cat, zip(*pieces, strict=True)), step, states, table, block)
            wanted = torch.cat([expected[slot][span] for slot, span in zip(slots, spans, strict=True)])
            case.compare(result[: len(wanted)].cpu(), wanted)
            done = {slot: span.stop for slot, span in zip(slots, spans, strict=True)}

    finish(dict.fromkeys(range(len(lengths)), 0))
    written = ~states.isnan().cpu()
    assert written[:, OFFSET : OFFSET + case.size].all(1)[: 1 + len(lengths)].nonzero().flatten().tolist() == [
        1 + slot for slot in points
    ]
    assert written.sum() == case.size * (len(points) + len(lengths))
    for slot in points:
        states[-1 - slot] = states[1 + slot]
    finish({slot: point * block for slot, point in points.items()})


@pytest.mark.parametrize("name", SMALL)
@settings(max_examples=10)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.sampled_from([1, 4, 128]), st.integers(0, 99))
def test_references_continue_from_states_and_snapshots(name, lengths, block, seed):
    check(SMALL[name], lengths, block, seed)


@CAPABILITIES
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("wide conv", ["causal_conv"]),
        ("sudden decays by key", ["prepare_chunks", "scan", "scan_chunks"]),
        ("widest ssm", ["scan"]),
        ("wide ssm", ["prepare_chunks", "scan", "scan_chunks"]),
        ("uneven gated delta", ["causal_conv", "gated_delta_step", "gated_norm", "prepare_chunks", "scan_chunks"]),
    ],
)
def test_each_kernel_has_one_variant(capability, name, kernels):
    case, dtype = CASES[name], torch.bfloat16
    states, table = torch.empty(2, OFFSET + case.size, device="meta"), torch.zeros(2, 4, dtype=torch.int32)
    with compiling(capability), patch.object(kernel, "_start_compiling", wraps=kernel._start_compiling) as start:
        for count in (1, 2, 100):
            step = Step([0], [0], [count], [0] * count)
            run_step(case, case.weights(dtype), case.inputs(count, dtype), step, states, table, 32)
        variants = {call.args for call in start.call_args_list}
        assert sorted(variant.name for variant, _ in variants) == kernels
        assert all(start(*variant).result() for variant in variants)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if name != "gated delta"])
def test_kernels(name):
    kernel.launches.clear()
    check(CASES[name], [1, 2, 150, 64, 33], 48, dtype=torch.bfloat16, device="cuda")
    check(CASES[name], [3] * 70 + [40], 4, dtype=torch.float16 if name in REAL else torch.float32, device="cuda")
    assert kernel.launches
    assert ("scan_chunks" in kernel.launches) == isinstance(CASES[name], ChunkedScan | GatedDelta)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wide delta rule", "wide delta rule by key", "wide ssm", "wide gated delta"])
def test_long_and_many_prompts(name):
    check(CASES[name], [700, 129], 32, dtype=torch.bfloat16, device="cuda")
    check(CASES[name], [9] * 50, 1, dtype=torch.bfloat16, device="cuda")


def test_gated_delta_refuses_what_it_would_misread():
    case, step = REAL["wide gated delta"], Step([0], [0], [1], [0])
    states, table = torch.empty(2, OFFSET + case.size, device="meta"), torch.zeros(2, 4, dtype=torch.int32)
    weights, (x, *rest) = case.weights(torch.bfloat16), case.inputs(1, torch.bfloat16)
    for wrong in x[:, 8:], x.half():
        with compiling(90), pytest.raises(ValueError, match="cannot take"):
            run_step(case, weights, [wrong, *rest], step, states, table, 32)


@pytest.mark.parametrize(("name", "spoiled"), [("wide conv", 0), ("wide ssm", 1), ("wide ssm", 3)])
def test_a_dtype_that_would_be_misread_is_refused(name, spoiled):
    case, step = REAL[name], Step([0], [0], [1], [0])
    states, table = torch.empty(2, OFFSET + case.size, device="meta"), torch.zeros(2, 4, dtype=torch.int32)
    inputs = case.inputs(1, torch.bfloat16)
    inputs[spoiled] = inputs[spoiled].half()
    with compiling(90), pytest.raises(ValueError, match="need"):
        run_step(case, case.weights(torch.bfloat16), inputs, step, states, table, 32)


def test_a_gated_delta_decode_is_one_kernel_and_no_copy():
    case, spans = REAL["wide gated delta"], torch.zeros(1, 4, dtype=torch.int32)
    tensors = *case.inputs(1, torch.bfloat16), *case.weights(torch.bfloat16)
    batch = spans[0, :1], torch.empty(2, OFFSET + case.size), spans, spans, spans[:0]
    options = {**case.options, **dict(case.offsets), "tokens_per_block": 32, "backend": "cuda"}
    with device_work() as work:
        cuda_paths[cached_gated_delta](*tensors, *batch, **options)
    assert work == ["gated_delta_step"]
