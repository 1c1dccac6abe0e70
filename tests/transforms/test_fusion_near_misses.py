"""Small graphs that are almost a fusion's pattern. Whether or not it fires, the result must stay."""

import math

import pytest
import torch
import torch.nn.functional as F

from autodeploy.configs.layers import load_config
from autodeploy.model.tracing.canonical import canonicalize
from autodeploy.transforms import pipeline
from autodeploy.transforms.program import Program
from tests.transforms.test_fusions import FUSIONS

SIZE = 16


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.square = (torch.nn.Parameter(torch.randn(SIZE, SIZE)) for _ in range(3))
        self.v, self.w = (torch.nn.Parameter(torch.randn(SIZE)) for _ in range(2))

    def forward(self, x):
        return self.function(self, x)


def rms(x, weight, power=2, axis=-1, eps=0.1):
    return weight * (x * torch.rsqrt(x.pow(power).mean(axis, keepdim=True) + eps))


def gelu(x, cubic):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x.pow(3))))


def reused_norm(m, x):
    normed = rms(x + x.sin(), m.w)
    return F.linear(normed, m.a) * normed


def early_use_of_the_total(m, x):
    total = x + x.sin()
    return total.cos() * F.linear(rms(total, 1 + m.w), m.a * 2)


def reused_projection(m, x):
    projected = F.linear(x, m.a)
    return F.silu(projected) - projected


def gated(m, x):
    x = x * 0.1
    return F.silu(F.linear(x, m.a)) * F.linear(x, m.b)


CASES = {
    "rms": (lambda m, x: rms(x, m.w), {"fuse_norms": 1}),
    "built-in rms": (lambda m, x: F.rms_norm(x, [SIZE], m.w, 0.1), {"fuse_norms": 1}),
    "no weight": (lambda m, x: rms(x, 1.0), {"fuse_norms": 1}),
    "a number after": (lambda m, x: rms(x, m.w) * 0.3, {"fuse_norms": 1}),
    "fourth power": (lambda m, x: rms(x, m.w, power=4), {}),
    "other axis": (lambda m, x: rms(x, m.w, axis=0), {}),
    "weight for each row": (lambda m, x: rms(x, m.square), {"fuse_norms": 1}),
    "weight from the input": (lambda m, x: rms(x, x[0]), {"fuse_norms": 1}),
    "variance of another": (lambda m, x: m.w * (x * torch.rsqrt(x.sin().pow(2).mean(-1, True) + 0.1)), {}),
    "layer norm of two axes": (lambda m, x: F.layer_norm(x, [SIZE, SIZE], m.square), {}),
    "scaled add": (lambda m, x: rms(torch.add(x, x.sin(), alpha=2), m.w), {"fuse_norms": 1}),
    "broadcast add": (lambda m, x: rms(x + x[:1], m.w), {"fuse_norms": 1}),
    "two epsilons": (lambda m, x: rms(x + rms(x.sin(), m.v, eps=0.5), m.w), {"fuse_norms": 2, "fuse_residuals": 1}),
    "reused norm": (reused_norm, {"fuse_norms": 1, "fuse_residuals": 1, "fuse_linears": 1}),
    "early total": (early_use_of_the_total, {"fuse_norms": 1, "fuse_residuals": 1, "fuse_linears": 1}),
    "gelu": (lambda m, x: gelu(x, 0.044715), {"fuse_activations": 1}),
    "other cubic": (lambda m, x: gelu(x, 0.05), {}),
    "gate": (lambda m, x: x[:, 8:] * F.silu(x[:, :8]), {"fuse_activations": 1}),
    "gate second": (lambda m, x: F.silu(x[:, 8:]) * x[:, :8], {}),
    "gate of a part": (lambda m, x: F.silu(x[:, :4]) * x[:, 4:8], {}),
    "interleaved gate": (lambda m, x: F.silu(x[:, ::2]) * x[:, 1::2], {}),
    "gate along rows": (lambda m, x: F.silu(x[:8]) * x[8:], {}),
    "reused projection": (reused_projection, {"fuse_linears": 1}),
    "up first, one bias": (
        lambda m, x: F.linear(x, m.a, m.v) * F.silu(F.linear(x, m.b)),
        {"merge_linears": 1, "fuse_activations": 1, "fuse_linears": 1},
    ),
    "shared weight": (lambda m, x: F.linear(x, m.a) * F.linear(x, m.b) - m.b * x, {"fuse_linears": 2}),
    "looped weights": (
        lambda m, x: gated(m, gated(m, x)),
        {"merge_linears": 2, "fuse_activations": 2, "fuse_linears": 2},
    ),
    "weight in other company": (lambda m, x: F.linear(gated(m, x), m.a), {"fuse_linears": 3}),
    "squared relu": (lambda m, x: F.relu(F.linear(x, m.a)).square(), {"fuse_linears": 1}),
    "cubed relu": (lambda m, x: F.relu(F.linear(x, m.a)).pow(3), {"fuse_linears": 1}),
    "computed weight": (lambda m, x: F.linear(x, x.sin()) * F.linear(x, x.cos()), {}),
    "scaled addmm": (lambda m, x: torch.addmm(m.v, x, m.a, beta=2), {}),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_fires_only_on_its_pattern(case):
    torch.manual_seed(0)
    function, expected = CASES[case]
    layer, x = Layer(function), torch.randn(SIZE, SIZE)
    module = torch.export.export(layer, (x,)).module(check_guards=False)
    for node in module.graph.nodes:
        if isinstance(example := node.meta.get("val"), torch.Tensor):
            node.meta["val"] = torch.empty(example.shape, device="meta")
    canonicalize(module.graph)
    config = load_config("none", None, {"transforms": {"tabulate_positions": {"enabled": False}}})
    program = Program(module.graph, x.device, x.dtype, 8, 8, config.kv_cache_config, x.dtype)
    for stage in pipeline.stages(config):
        if stage.name in FUSIONS:
            pipeline.run(stage, program)
    module.recompile()
    assert {name: count for name, count in program.matches.items() if count} == expected
    torch.testing.assert_close(module(x), layer(x), atol=1e-4, rtol=1e-4)
