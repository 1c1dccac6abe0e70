"""Mixtures of experts through the whole engine, against transformers."""

import pytest
import torch
from transformers import CONFIG_MAPPING

from autodeploy.custom_ops.experts.fused_experts import fused_experts
from autodeploy.custom_ops.launch import kernel
from autodeploy.transforms.graph import argument, constants, value
from tests.engine.test_gpu import SIZES, check, on_gpu
from tests.helpers import assert_matches, compiled, deploy, random_tokens, save_model
from tests.tiny import tiny_config

HEADS = {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
REAL_SIZES = {
    # With 2 of 8, the tokens whose choice a rounding flips would make up all the error and hide any other.
    "mixtral": {**HEADS, "num_experts_per_tok": 8},
    "qwen3_moe": {**HEADS, "num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 192},
    "gpt_oss": {
        "head_dim": 64,
        "intermediate_size": 360,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


def assert_cold_warm_and_chunked_runs_match(folder, model):
    prompts = [random_tokens(length, length) for length in (1, 9, 40)]
    with deploy(folder, kv_cache_config={"tokens_per_block": 8}) as llm:
        assert_matches(llm, model, prompts)
        assert_matches(llm, model, prompts, score_prompts=False)
        assert llm.stats()["prefix_hit_tokens"] == 8 + 32
    with deploy(folder, max_num_tokens=11, kv_cache_config={"tokens_per_block": 4}) as llm:
        assert_matches(llm, model, prompts)


def save_for_gpu(folder, model_type, **sizes):
    return save_model(folder, tiny_config(model_type, **{**SIZES, "num_hidden_layers": 2, **sizes}), torch.bfloat16)


def assert_runs_under_cuda_graphs(folder, model, kernels, **settings):
    with on_gpu(folder, **settings) as llm:
        warm_up = kernel.launches.copy()
        assert all(warm_up[name] for name in kernels)
        check(llm, model, new_tokens=100)
        check(llm, model, new_tokens=100)
        assert kernel.launches == warm_up  # every step was a replay
        check(llm, model, prompt_logprobs=50)


@pytest.mark.parametrize("model_type", REAL_SIZES)
def test_cold_warm_and_chunked_runs(tiny, model_type):
    assert_cold_warm_and_chunked_runs_match(*tiny(model_type))


@pytest.mark.parametrize(
    ("model_type", "overrides"), [("mixtral", {"hidden_act": "relu2"}), ("qwen2_moe", {"hidden_act": "gelu"})]
)
def test_the_activation_is_the_models_own(tiny, model_type, overrides):
    folder, model = tiny(model_type, **overrides)
    assert_matches(deploy(folder), model, [random_tokens(20)])


@pytest.mark.skipif("ergo" not in CONFIG_MAPPING, reason="needs a transformers with post-expert norms")
def test_experts_without_a_gate_and_with_a_norm_after_them(tiny):
    folder, model = tiny("ergo")
    assert_matches(deploy(folder), model, [random_tokens(20)])


def test_biases_and_the_clamp_count(tiny, tmp_path):
    model = save_model(tmp_path, tiny("gpt_oss")[1].config)
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj_bias.normal_(std=layer.mlp.experts.limit)
        layer.mlp.experts.down_proj_bias.normal_()
    model.save_pretrained(tmp_path)
    assert_matches(deploy(tmp_path), model, [random_tokens(20)])


def test_transposed_weights_are_laid_out_once_at_load(tiny):
    _, program = compiled(tiny("gpt_oss")[0])
    weights = {argument(node, name) for node in program.calls(fused_experts) for name in ("up", "down")}
    assert len(weights) == 8 and weights <= constants(program.graph)
    assert all(value(weight).is_contiguous() for weight in weights)


def test_the_usual_gate_is_fused(tiny):
    assert compiled(tiny("mixtral")[0])[1].matches["fuse_activations"] == 4


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", REAL_SIZES)
def test_on_the_gpu(tmp_path, model_type):
    model = save_for_gpu(tmp_path, model_type, **REAL_SIZES[model_type])
    assert_runs_under_cuda_graphs(tmp_path, model, ["route", "sort_by_expert", "mix_experts"])
