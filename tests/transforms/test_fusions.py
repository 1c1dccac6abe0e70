"""The fusions on transformers' own models, together and with each switched off."""

from collections import Counter

import pytest
import torch

from autodeploy.model.load import resident
from autodeploy.transforms.fuse_latent_rope import fuse_latent_rope
from autodeploy.transforms.fuse_rope import fuse_rope
from autodeploy.transforms.graph import call, constants, replace, reshape, value
from tests.helpers import compiled, random_tokens, reference_logits, run_program, save_tiny

aten = torch.ops.aten
FUSIONS = [
    "addmm_to_linear",
    "merge_linears",
    "fuse_activations",
    "fuse_norms",
    "fuse_rope",
    "fuse_residuals",
    "fuse_linears",
    "tabulate_positions",
]
MATCHES = {  # of four layers
    "llama": [0, 8, 4, 9, 4, 8, 17, 2],
    "mistral": [0, 8, 4, 9, 4, 8, 17, 2],
    "qwen2": [0, 8, 4, 9, 4, 8, 17, 2],
    "qwen3": [0, 8, 4, 17, 4, 8, 17, 2],
    "gemma2": [0, 8, 4, 17, 4, 8, 17, 2],
    "gemma3_text": [0, 8, 4, 25, 4, 8, 17, 4],
    "phi3": [0, 0, 4, 9, 4, 8, 17, 2],
    "olmo2": [0, 8, 4, 17, 4, 8, 17, 2],
    "gpt_neox": [0, 0, 0, 9, 4, 4, 17, 2],
    "gpt2": [16, 0, 4, 9, 0, 9, 17, 0],
}
VIEWS = {"getitem", "reshape", "select", "split_with_sizes", "unsqueeze"}
TOKENS = random_tokens(20)
LLAMA4_ROPE_ONLY = {"use_qk_norm": False, "attention_chunk_size": 64}
SCALED_QUERIES = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "llama_4_scaling_beta": 0.5,
    "original_max_position_embeddings": 4,
}


def without(*names):
    return {name: {"enabled": False} for name in names}


def assert_equals_transformers(model, source, program):
    torch.testing.assert_close(run_program(source, program, TOKENS), reference_logits(model, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", MATCHES)
def test_fusions_fire_and_keep_the_result(tmp_path, model_type):
    model = save_tiny(tmp_path, model_type)
    source, program = compiled(tmp_path, dtype="float32")
    assert [program.matches[name] for name in FUSIONS] == MATCHES[model_type]
    assert_equals_transformers(model, source, program)


@pytest.mark.parametrize("model_type", MATCHES)
def test_bfloat16_fuses_alike_and_is_as_accurate(tmp_path, model_type):
    exact = reference_logits(save_tiny(tmp_path, model_type), TOKENS)
    fused, unfused = (compiled(tmp_path, dtype="bfloat16", transforms=off) for off in ({}, without(*FUSIONS)))
    assert [fused[1].matches[name] for name in FUSIONS] == MATCHES[model_type]
    assert (run_program(*fused, TOKENS) - exact).norm() <= 1.25 * (run_program(*unfused, TOKENS) - exact).norm()


@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt2"])
def test_each_can_be_switched_off(tmp_path, model_type):
    model = save_tiny(tmp_path, model_type)
    for name in FUSIONS:
        source, program = compiled(tmp_path, dtype="float32", transforms=without(name))
        assert name not in program.matches
        assert_equals_transformers(model, source, program)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text"])
def test_a_layer_is_six_ops(tmp_path, model_type):
    save_tiny(tmp_path, model_type)
    _, program = compiled(tmp_path, dtype="bfloat16")
    constant = constants(program.graph)
    calls = [node for node in program.graph.nodes if node.op == "call_function" and node not in constant]
    ops = Counter(node.target.__name__.split(".")[0] for node in calls)
    repeated = {name: count for name, count in ops.items() if count > 1 and name not in {*VIEWS, "index_select"}}
    assert repeated == {"fused_linear": 4 * 4 + 1, "rope_write_kv": 4, "cached_attention": 4}


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_no_weight_is_held_twice(tmp_path, model_type):
    model = save_tiny(tmp_path, model_type, tie_word_embeddings=True)
    _, program = compiled(tmp_path, dtype="float32", transforms=without("tabulate_positions"))
    held = sum(value(node).numel() for node in resident(program.graph))
    assert held <= sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize(
    ("model_type", "overrides", "name", "count"),
    [
        ("cohere", {}, "fuse_rope", 1),  # it pairs neighbours, in float32
        ("glm", {}, "fuse_rope", 1),  # neighbours, in a part of the head
        ("gpt_oss", {"layer_types": ["full_attention"]}, "fuse_rope", 1),  # as two halves
        ("llama4_text", {"num_hidden_layers": 4, **LLAMA4_ROPE_ONLY}, "fuse_rope", 3),  # as complex numbers
        ("ministral3", {"rope_parameters": SCALED_QUERIES}, "fuse_rope", 1),
        ("gemma4_text", {"num_hidden_layers": 4}, "fuse_rope", 4),  # before the transposition, with normed values
        ("falcon", {}, "fuse_linears", 4),  # as x @ weight.T, and two of them merge
        ("opt", {}, "fuse_residuals", 3),  # with reshapes before its norms, and a ReLU
        ("olmo", {}, "fuse_norms", 3),  # with no weights
        ("phi3", {"partial_rotary_factor": 0.5}, "fuse_rope", 1),
        ("stablelm", {}, "fuse_rope", 1),
        ("llama", {"hidden_act": "relu"}, "fuse_activations", 0),
        ("llama", {"hidden_act": "gelu_new", "mlp_bias": True}, "fuse_activations", 2),
        ("granite", {"residual_multiplier": 0.3}, "fuse_residuals", 2),
        ("opt", {"do_layer_norm_before": False}, "fuse_norms", 2),
    ],
)
def test_variations(tmp_path, model_type, overrides, name, count):
    model = save_tiny(tmp_path, model_type, **{"num_hidden_layers": 1, **overrides})
    source, program = compiled(tmp_path, dtype="float32")
    assert program.matches[name] == count
    assert_equals_transformers(model, source, program)


@pytest.mark.parametrize(
    ("model_type", "fuse"), [("llama", fuse_rope), ("minicpm3", fuse_latent_rope), ("deepseek_v3", fuse_latent_rope)]
)
def test_angles_may_be_computed_in_another_shape(tiny, model_type, fuse):
    folder, model = tiny(model_type, num_hidden_layers=1)
    later = without(fuse.__name__, "pack_cpu_weights", "fuse_linears", "tabulate_positions")
    source, program = compiled(folder, dtype="float32", transforms=later)
    for node in program.calls(aten.cos.default, aten.sin.default):
        pairs = call(node, aten.reshape.default, node.args[0], [-1, value(node).shape[-1] // 2, 2])
        replace(node, reshape(node, call(node, node.target, pairs), value(node).shape))
    assert fuse(program) == 1
    assert_equals_transformers(model, source, program)
