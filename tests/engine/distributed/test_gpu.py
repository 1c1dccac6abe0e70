"""What one GPU can show of a split model, in bfloat16 and with real head sizes. NCCL allows it only one rank."""

import pytest
import torch

from autodeploy.tools.check import check as check_command
from tests.helpers import assert_as_accurate, deploy, gpu_references, greedy, random_tokens, save_model
from tests.model.formats.test_formats import WRITERS
from tests.tiny import tiny_config

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 4099, "initializer_range": 0.05}
EXPERTS = {"num_hidden_layers": 2, "moe_intermediate_size": 256, "num_experts_per_tok": 4}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 256, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MODELS = {
    "llama": {"num_hidden_layers": 2, "head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 2},
    "gemma3_text": {"head_dim": 256, "num_key_value_heads": 1, "sliding_window": 100},
    "qwen3_moe": {**EXPERTS, "head_dim": 128, "num_experts": 16},
    "deepseek_v3": {**EXPERTS, **LATENT, "head_dim": 64, "num_attention_heads": 16, "num_key_value_heads": 16},
    "qwen3_next": {**EXPERTS, **DELTA, "head_dim": 256, "num_experts": 16, "shared_expert_intermediate_size": 256},
}
PROMPTS = [random_tokens(length, length, 4099) for length in (1, 2, 45, 200, 130)]
LIMITS = {"max_seq_len": 256, "max_batch_size": 8, "max_num_tokens": 256, "kv_cache_config": {"max_tokens": 4096}}


def check(folder, model_type, caplog, **settings):
    model = save_model(folder, tiny_config(model_type, **SIZES, **MODELS[model_type]), torch.bfloat16)
    with deploy(folder, device="cuda", dtype="bfloat16", **LIMITS, **settings) as llm:
        results = llm.generate(PROMPTS, greedy(16, logprobs=50), use_tqdm=False)
        results += llm.generate(PROMPTS[3:4], greedy(16, logprobs=50, prompt_logprobs=50), use_tqdm=False)
        assert llm.stats()["compiles_after_warmup"] == 0
    assert "torch path" not in caplog.text
    assert_as_accurate(results, *gpu_references(model))


@pytest.mark.parametrize("model_type", MODELS)
def test_two_ranks_on_gloo_run_the_kernels(ranks, tmp_path, caplog, model_type):
    ranks(2, "cuda:0", "gloo")
    check(tmp_path, model_type, caplog, world_size=2, cuda_graph_config=None)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_two_ranks_on_gloo_in_fp8(ranks, tmp_path, caplog, model_type):
    ranks(2, "cuda:0", "gloo")
    save_model(tmp_path, tiny_config(model_type, **SIZES, **MODELS[model_type]), torch.bfloat16)
    fp8 = {"quantization": "fp8", "kv_cache_config": {"max_tokens": 4096, "dtype": "fp8"}}
    llm = deploy(tmp_path, device="cuda", dtype="bfloat16", world_size=2, cuda_graph_config=None, **LIMITS | fp8)
    print(report := check_command(llm, 200))
    assert report.passed
    assert "torch path" not in caplog.text


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_two_ranks_on_gloo_in_four_bits(ranks, tmp_path, caplog, model_type):
    ranks(2, "cuda:0", "gloo")
    WRITERS["w4a16 asymmetric"](tmp_path, model_type, head_dim=64)
    limits = LIMITS | {"max_num_tokens": 32}
    llm = deploy(tmp_path, device="cuda", dtype="bfloat16", world_size=2, cuda_graph_config=None, **limits)
    assert check_command(llm, 40).passed
    assert "dequantised" not in caplog.text


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_cuda_graphs_hold_the_collectives_of_nccl(ranks, tmp_path, caplog, model_type):
    """A rank compiles the split graph even if it is the only one."""
    ranks(1, "cuda:0", "nccl")
    check(tmp_path, model_type, caplog)
