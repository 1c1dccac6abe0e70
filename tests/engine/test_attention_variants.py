"""Shared caches, narrow values, chunked masks and wide heads give transformers' log-probabilities."""

import pytest
import torch

from autodeploy import SamplingParams
from tests.helpers import (
    assert_as_accurate,
    assert_matches,
    deploy,
    gpu_references,
    greedy,
    random_tokens,
)

GEMMA_LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
MODELS = {
    "shared": ("gemma4_text", {**GEMMA_LAYERS, "num_kv_shared_layers": 2, "global_head_dim": 512}),
    "narrow values": ("mimo_v2_flash", {"head_dim": 48, "v_head_dim": 16}),
    "chunked": ("llama4_text", {"attention_chunk_size": 12, "num_hidden_layers": 4}),
}
# Over a few rows, one token that rounding sends to another expert outweighs all of attention's error.
WITHOUT_EXPERTS = {"llama4_text": {"moe_layers": []}, "deepseek_v3": {"first_k_dense_replace": 4}}
PROMPTS = [random_tokens(length, seed=length) for length in (40, 11, 25)]


def checkpoint(tiny, name):
    model_type, overrides = MODELS[name]
    return tiny(model_type, **overrides)


@pytest.mark.parametrize("name", MODELS)
def test_chunked_prefill_and_reuse_match_transformers(tiny, name):
    folder, model = checkpoint(tiny, name)
    llm = deploy(folder, max_num_tokens=17, kv_cache_config={"tokens_per_block": 4})
    assert_matches(llm, model, PROMPTS)
    [again] = assert_matches(llm, model, PROMPTS[:1], score_prompts=False)
    assert again.num_cached_tokens == 36

    specs = list(llm._deployment.plan.program.caches.values())
    if name == "shared":
        assert len(specs) == 2
    elif name == "narrow values":
        assert {spec.bytes_per_token // spec.kv_heads for spec in specs} == {4 * (48 + 16)}
    else:
        assert {spec.window for spec in specs} == {0, 12}


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*MODELS, "llama", "deepseek_v3"])
def test_requests_that_share_prefixes_on_a_gpu(tiny, name):
    model_type, overrides = MODELS.get(name, (name, {}))
    overrides = overrides | WITHOUT_EXPERTS.get(model_type, {})
    folder, model = tiny(model_type, **overrides, max_position_embeddings=2048, initializer_range=0.05)
    sizes = {"max_seq_len": 2048, "max_batch_size": 16, "max_num_tokens": 256}
    cache = {"max_tokens": 16384, "avg_seq_len": 16}  # so that a sliding pool has room to keep the histories
    llm = deploy(folder, device="cuda", dtype="bfloat16", kv_cache_config=cache, **sizes)
    histories = [random_tokens(1100, seed=1), random_tokens(300, seed=2), []]
    llm.generate(histories[:2], SamplingParams(max_tokens=1), use_tqdm=False)
    prompts = [histories[n % 3] + random_tokens(3 + 9 * n, seed=10 + n) for n in range(12)]
    results = llm.generate(prompts, greedy(8, logprobs=5), use_tqdm=False)
    assert results[0].num_cached_tokens == 1088
    assert_as_accurate(results, *gpu_references(model, torch.bfloat16))
    assert llm.stats()["compiles_after_warmup"] == 0
    assert not [line for line in llm.stats()["slow_paths"] if "attention" in line]
