"""Routers, experts and gated delta layers: on transformers' own models, and on what is almost their pattern."""

import pytest
import torch
import torch.nn.functional as F

from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.experts.experts import expert_linear, mix_experts
from autodeploy.custom_ops.recurrent.causal_conv import cached_causal_conv
from autodeploy.custom_ops.recurrent.scan import cached_scan
from autodeploy.model.load import resident
from autodeploy.model.tracing.canonical import canonicalize
from autodeploy.transforms import pipeline
from autodeploy.transforms.fuse_recurrent import fuse_recurrent
from autodeploy.transforms.graph import TOKENS, call, constants, value
from autodeploy.transforms.program import Program
from tests.compiler.verify.test_verdict import verdicts
from tests.custom_ops.fusion_checks import assert_rounded
from tests.helpers import compiled
from tests.transforms.test_fusions import VIEWS, assert_equals_transformers, without

aten = torch.ops.aten
FUSIONS = ["fuse_routing", "fuse_experts", "fuse_recurrent"]
ONE_LAYER = {"num_hidden_layers": 1}
ONE_FULL_LAYER = {**ONE_LAYER, "layer_types": ["full_attention"]}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DEEPSEEK = {**ONE_LAYER, "first_k_dense_replace": 0, "n_shared_experts": 2, "routed_scaling_factor": 1.5}
MODELS = {
    "mixtral": (ONE_LAYER, [1, 1, 0]),
    "minimax_m2": (ONE_LAYER, [1, 1, 0]),
    "gpt_oss": ({**ONE_FULL_LAYER, "swiglu_limit": 1.0}, [1, 1, 0]),
    "nemotron_h": ({"moe_shared_expert_intermediate_size": 64}, [1, 2, 0]),
    "llama4_text": ({**ONE_FULL_LAYER, "num_experts_per_tok": 2}, [1, 2, 0]),
    "gemma4_text": ({**ONE_FULL_LAYER, **GEMMA4_EXPERTS}, [1, 1, 0]),
    "deepseek_v2": ({**DEEPSEEK, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}, [1, 2, 0]),
    "deepseek_v3": ({**DEEPSEEK, "n_group": 4, "topk_group": 2}, [1, 2, 0]),
    "qwen3_next": (HYBRID, [2, 4, 1]),
    "qwen3_5_text": (HYBRID, [0, 0, 1]),
}


@pytest.mark.parametrize("model_type", MODELS)
def test_they_fire_and_keep_the_result(tiny, model_type):
    overrides, counts = MODELS[model_type]
    folder, model = tiny(model_type, **overrides)
    source, program = compiled(folder, dtype="float32")
    assert [program.matches[name] for name in FUSIONS] == counts
    assert_equals_transformers(model, source, program)


@pytest.mark.parametrize("name", [*FUSIONS, "merge_linears"])
def test_each_can_be_switched_off(tiny, name):
    folder, model = tiny("qwen3_next", **HYBRID)
    assert_equals_transformers(model, *compiled(folder, dtype="float32", transforms=without(name)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_is_verified(tiny, device):
    folder, _ = tiny("qwen3_next", **HYBRID, linear_key_head_dim=64, linear_value_head_dim=64)
    for name in FUSIONS:
        verdict = verdicts(folder, name, dtype="bfloat16", device=device)[name]
        assert verdict.compared and not verdict.fault


def test_a_hybrid_layer_is_six_ops_and_holds_no_matrix_twice(tiny):
    folder, model = tiny("qwen3_next", **HYBRID)
    _, program = compiled(folder, dtype="bfloat16", transforms=without("tabulate_positions"))
    constant = constants(program.graph)
    names = [
        n.target.__name__.split(".")[0] for n in program.graph.nodes if n.op == "call_function" and n not in constant
    ]
    ops = [name for name in names[names.index("fused_linear") :] if name not in VIEWS]
    assert ops[:6] == ["fused_linear", "cached_gated_delta", "fused_linear", "add_norm", "route", "fused_experts"]
    held = sum(value(node).numel() for node in resident(program.graph) if value(node).ndim > 1)
    padding = 2 * 7 * model.config.hidden_size  # of the routers
    assert held <= sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers())) + padding


def retarget(old, new, index=0):
    return lambda program: setattr(program.calls(old)[index], "target", new)


def option(target, name, setting):
    return lambda program: program.calls(target)[0].update_kwarg(name, setting)


def swap_query_and_key(program):
    [scan] = program.calls(cached_scan)
    scan.args = scan.args[1], scan.args[0], *scan.args[2:]


def use_the_convolution_later(program):
    call(program.graph.output_node(), aten.sin.default, program.calls(cached_causal_conv)[0])


def scale_the_input(program):
    [conv] = program.calls(cached_causal_conv)
    conv.update_arg(0, call(conv, aten.mul.Tensor, conv.args[0], 2))


def project_in_two_halves(program):
    [conv] = program.calls(cached_causal_conv)
    linear = program.calls(aten.linear.default)[0]
    (x, weight, *_), channels = linear.args, value(conv).shape[1]
    halves = call(conv, aten.reshape.default, x, [-1, 2, value(x).shape[-1] // 2])
    rows = call(linear, aten.slice.Tensor, weight, 0, 0, channels // 2)
    small = call(linear, aten.slice.Tensor, rows, 1, 0, value(halves).shape[-1])
    mixed = call(conv, aten.transpose.int, call(conv, aten.linear.default, halves, small), 1, 2)
    conv.update_arg(0, call(conv, aten.reshape.default, mixed, [-1, channels]))


CHANGES = {
    "none": lambda program: None,
    "other step": retarget(aten.sigmoid.default, aten.tanh.default),
    "other gate": retarget(aten.silu.default, aten.sigmoid.default),
    "other decay": lambda program: setattr(node := program.calls(aten.softplus.default)[0], "args", (node.args[0], 2)),
    "no activation": option(cached_causal_conv, "silu", False),
    "dilated": option(cached_causal_conv, "dilation", 2),
    "no delta rule": option(cached_scan, "delta_rule", False),
    "no norm of keys": option(cached_scan, "normalize", False),
    "too small for the kernel": option(cached_scan, "backend", "cuda"),
    "keys first": swap_query_and_key,
    "convolution used again": use_the_convolution_later,
    "not straight from a projection": scale_the_input,
    "several rows for each token": project_in_two_halves,
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_recurrent_layers_are_left_alone(tiny, change):
    later = without("fuse_recurrent", "pack_cpu_weights", "fuse_linears")
    _, program = compiled(tiny("qwen3_5_text", **HYBRID)[0], dtype="bfloat16", transforms=later)
    CHANGES[change](program)
    assert fuse_recurrent(program) == (change == "none")


def best(scores, **options):
    return scores.topk(2, **options)


def normalized(scores, axis=-1):
    weights, choices = best(scores)
    return weights / weights.sum(axis, keepdim=True), choices


def biased(scores, bias, keep_bias=False):
    choices = best(scores + bias)[1]
    return (scores + bias if keep_bias else scores).gather(1, choices), choices


def in_groups(scores, closed):
    ranks = scores.view(-1, 2, 2).topk(2, dim=-1)[0].sum(-1)
    is_open = torch.zeros_like(ranks).scatter(1, ranks.topk(1)[1], 1)
    is_open = is_open.unsqueeze(-1).expand(-1, 2, 2).reshape(-1, 4)
    choices = best(scores.masked_fill(~is_open.bool(), closed))[1]
    return scores.gather(1, choices), choices


def kept_scores(module, logits):
    scores, choices = best(logits.softmax(-1), sorted=False)
    module.kept.append(scores)
    return 2 * scores, choices


def kept_logits(module, logits):
    kept, choices = best(logits, sorted=False)
    module.kept.append(kept)
    return kept.softmax(-1), choices


def kept_merits(module, logits):
    merits, choices = best((scores := logits.sigmoid()) + module.bias, sorted=False)
    module.kept.append(merits)
    return scores.gather(1, choices), choices


class Sparse(torch.nn.Module):
    """Four experts of 8 beside an MLP of `width`. Each function may be replaced."""

    def __init__(self, width=16, dtype=torch.float32, **functions):
        super().__init__()
        self.kept = []
        shapes = {"router": (4, 16), "bias": (4,), "up": (4, 16, 16), "down": (4, 16, 8), "up_bias": (4, 16)}
        shapes |= {"gate": (1, 16), "wide_gate": (16, 16), "shared_up": (2 * width, 16), "shared_down": (16, width)}
        for name, shape in shapes.items():
            setattr(self, name, torch.nn.Parameter(0.3 * torch.randn(shape, dtype=dtype)))
        for name, function in functions.items():
            setattr(self, name, function.__get__(self))

    def choose(self, logits):
        return best(logits.softmax(-1))

    def first(self, x, choices):
        return expert_linear(x, self.up, None, choices)

    def second(self, inner, choices):
        return expert_linear(inner, self.down, None, choices)

    def mlp(self, x, activation=F.silu):
        gate, up = F.linear(x, self.shared_up).chunk(2, -1)
        return F.linear(activation(gate) * up, self.shared_down)

    def activate(self, gate, up):
        return F.silu(gate) * up

    def join(self, routed, x):
        return routed + self.mlp(x)

    def forward(self, x):
        weights, choices = self.choose(F.linear(x, self.router))
        gate, up = self.first(x, choices).chunk(2, -1)
        return self.join(mix_experts(self.second(self.activate(gate, up), choices), weights), x)


CASES = {  # and the matches of fuse_routing and fuse_experts
    "plain": ({}, 1, 2),
    "normalised sigmoid": ({"choose": lambda m, z: normalized(z.sigmoid())}, 1, 2),
    "bias for the choice": ({"choose": lambda m, z: biased(z.sigmoid(), m.bias)}, 1, 2),
    "closed groups count as zero": ({"choose": lambda m, z: in_groups(z.softmax(-1), 0.0)}, 1, 2),
    "closed groups compete": ({"choose": lambda m, z: in_groups(z.softmax(-1), 0.3)}, 1, 2),
    "scores in half precision": ({"choose": lambda m, z: in_groups(z.softmax(-1), 0.0), "dtype": torch.bfloat16}, 1, 2),
    "a float32 bias on rounded scores": (
        {"choose": lambda m, z: biased(z.sigmoid(), m.bias.float()), "dtype": torch.bfloat16},
        1,
        2,
    ),
    "rounded merits": ({"choose": lambda m, z: biased(z.sigmoid(), m.bias), "dtype": torch.bfloat16}, 0, 1),
    "the sigmoid of the best": (
        {"choose": lambda m, z: ((s := (top := best(z))[0].sigmoid()) / s.sum(-1, True), top[1])},
        1,
        2,
    ),
    "bias in the weights": ({"choose": lambda m, z: biased(z.sigmoid(), m.bias, True)}, 0, 1),
    "bias from the input": ({"choose": lambda m, z: biased(z.sigmoid(), z[0])}, 0, 1),
    "softmax over tokens": ({"choose": lambda m, z: best(z.softmax(0))}, 0, 1),
    "normalised over tokens": ({"choose": lambda m, z: normalized(z.softmax(-1), 0)}, 0, 1),
    "the worst": ({"choose": lambda m, z: best(z.softmax(-1), largest=False)}, 0, 1),
    "a temperature": ({"choose": lambda m, z: best((2 * z).softmax(-1))}, 0, 1),
    "a scale for each token": ({"choose": lambda m, z: ((top := best(z.sigmoid()))[0] * z[:, :1], top[1])}, 0, 1),
    "scores used again": ({"choose": kept_scores, "join": lambda m, y, x: y * m.kept.pop()[:, :1]}, 0, 1),
    "logits used again": ({"choose": kept_logits, "join": lambda m, y, x: y * m.kept.pop()[:, :1]}, 0, 1),
    "merits used again": ({"choose": kept_merits, "join": lambda m, y, x: y * m.kept.pop()[:, :1]}, 0, 1),
    "a number for a bias": ({"choose": lambda m, z: biased(z.sigmoid(), 0.0)}, 0, 1),
    "choices that are shifted": ({"choose": lambda m, z: ((top := best(z.softmax(-1)))[0], top[1] - 2)}, 1, 1),
    "experts with a bias": ({"first": lambda m, x, c: expert_linear(x, m.up, m.up_bias, c)}, 1, 1),
    "a bias from the input": ({"first": lambda m, x, c: expert_linear(x, m.up, x[:4], c)}, 1, 0),
    "a scale for each expert": (
        {"choose": lambda m, z: ((top := best(z.sigmoid()))[0] * m.bias[top[1]], top[1])},
        1,
        2,
    ),
    "another expert's scale": ({"choose": lambda m, z: (best(z.sigmoid())[0] * m.bias[best(-z)[1]], best(z)[1])}, 0, 1),
    "clamped": ({"activate": lambda m, g, u: F.silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5)}, 1, 1),
    "clamped afterwards": ({"activate": lambda m, g, u: F.silu(g).clamp(max=0.5) * (u + 1)}, 1, 1),
    "clamped unevenly": ({"activate": lambda m, g, u: F.silu(g) * u.clamp(-0.5, 1)}, 1, 0),
    "clamped from below": ({"activate": lambda m, g, u: F.silu(g.clamp(min=0.5)) * u}, 1, 0),
    "half clamped": ({"activate": lambda m, g, u: g * (2 * g.clamp(max=0.5)).sigmoid() * u}, 1, 0),
    "an offset for each column": ({"activate": lambda m, g, u: F.silu(g) * (u + m.gate[:, :8])}, 1, 0),
    "the second half is the gate": ({"activate": lambda m, g, u: F.silu(u) * g}, 1, 0),
    "scaled routed": ({"join": lambda m, y, x: 2.5 * y + m.mlp(x)}, 1, 2),
    "two sets of choices": ({"second": lambda m, x, c: expert_linear(x, m.down, None, 3 - c)}, 1, 0),
    "gated shared": ({"join": lambda m, y, x: F.linear(x, m.gate).sigmoid() * m.mlp(x) + y}, 1, 2),
    "a gate for each column": ({"join": lambda m, y, x: F.linear(x, m.wide_gate).sigmoid() * m.mlp(x) + y}, 1, 1),
    "a gate of another input": ({"join": lambda m, y, x: F.linear(y, m.gate).sigmoid() * m.mlp(x) + y}, 1, 1),
    "shared of another input": ({"join": lambda m, y, x: y + m.mlp(x.sin())}, 1, 1),
    "another activation": ({"join": lambda m, y, x: y + m.mlp(x, F.gelu)}, 1, 1),
    "scaled shared": ({"join": lambda m, y, x: torch.add(y, m.mlp(x), alpha=2)}, 1, 1),
    "routed used again": ({"join": lambda m, y, x: (y + m.mlp(x)) * y}, 1, 1),
    "not whole experts": ({"width": 12}, 1, 1),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_routers_and_experts_fire_only_on_their_pattern(case):
    torch.manual_seed(0)
    changes, *counts = CASES[case]
    layer = Sparse(**changes)
    x = torch.randn(5, 16, dtype=layer.up.dtype)
    module = torch.export.export(layer, (x,)).module(check_guards=False)
    for node in module.graph.nodes:
        if isinstance(example := node.meta.get("val"), torch.Tensor):
            shape = [size // len(x) * TOKENS if size % len(x) == 0 else size for size in example.shape]
            node.meta["val"] = torch.empty(shape, dtype=example.dtype, device="meta")
    canonicalize(module.graph)
    config = load_config("none", None, {})
    program = Program(module.graph, x.device, x.dtype, 8, 8, config.kv_cache_config, x.dtype)
    for stage in pipeline.stages(config):
        if stage.name in (*FUSIONS, "fuse_activations"):
            pipeline.run(stage, program)
    module.recompile()
    assert [program.matches[name] for name in FUSIONS[:2]] == counts
    if x.dtype == torch.float32:
        torch.testing.assert_close(module(x), layer(x))
    else:
        assert_rounded(module(x), layer(x).float(), 3)
