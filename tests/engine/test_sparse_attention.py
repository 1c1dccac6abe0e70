"""Models whose indexers select the keys match transformers at contexts of several times their budget."""

import copy

import pytest
import transformers
from packaging.version import Version

from autodeploy import ConfigError, UnsupportedModelError
from tests.helpers import (
    assert_as_accurate,
    assert_matches,
    compiled,
    deploy,
    gpu_references,
    greedy,
    random_tokens,
    reference_logits,
)

HAS_SHARED_FUNCTIONS = Version(transformers.__version__) >= Version("5.27")
needs_shared_functions = pytest.mark.skipif(not HAS_SHARED_FUNCTIONS, reason="needs transformers 5.27")

# With few indexer heads, scores tie at zero, and transformers breaks ties in no fixed way.
BY_TOKENS = {
    "num_hidden_layers": 2,
    "layer_types": ["indexed_attention"] * 2,
    "mlp_layer_types": ["dense"] * 2,
    "index_n_heads": 32,
    "index_topk": 8,
}
BY_GROUPS = {
    "num_hidden_layers": 1,
    "layer_types": ["indexed_attention"],
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 9,
    "indexer_compress_ratio": 3,
}
BY_BLOCKS = {
    "num_hidden_layers": 1,
    "layer_types": ["indexed_attention"],
    "mlp_layer_types": ["dense"],
    "index_n_heads": 2,
    "index_block_size": 4,
    "index_topk_blocks": 3,
}
MODELS = {
    "minimax_m3_vl_text": BY_BLOCKS,
    "deepseek_v32": BY_TOKENS,
    "glm_moe_dsa": {**BY_TOKENS, "indexer_types": ["full", "shared"]},
    "qwen4_text": BY_GROUPS,
}
PROMPTS = [random_tokens(length, seed=length) for length in (40, 5, 27)]


def made_dense(model):
    dense = copy.deepcopy(model)
    for module in dense.modules():
        for budget in {"index_topk", "token_budget", "topk_blocks"} & vars(module).keys():
            setattr(module, budget, 60)
    return dense


def assert_accurate_on_the_kernels(folder, model):
    sizes = {"max_seq_len": 1024, "max_batch_size": 4, "max_num_tokens": 256}
    llm = deploy(folder, device="cuda", dtype="bfloat16", kv_cache_config={"max_tokens": 4096}, **sizes)
    prompts = [random_tokens(length, seed=length) for length in (900, 30, 400)]
    results = llm.generate(prompts, greedy(8, logprobs=5, prompt_logprobs=5), use_tqdm=False)
    assert_as_accurate(results, *gpu_references(model))
    assert llm.stats()["compiles_after_warmup"] == 0
    assert not llm.stats()["slow_paths"]


@needs_shared_functions
@pytest.mark.parametrize("model_type", MODELS)
def test_chunked_prefill_reuse_and_preemption_match_transformers(tiny, model_type):
    folder, model = tiny(model_type, **MODELS[model_type])
    sparse, dense = (reference_logits(each, PROMPTS[0]) for each in (model, made_dense(model)))
    assert (sparse - dense).abs().max() > 0.1

    cache = {"tokens_per_block": 4, "max_tokens": 96, "block_reuse_config": {"snapshot_interval": 8}}
    llm = deploy(folder, max_num_tokens=17, kv_cache_config=cache)
    assert_matches(llm, model, PROMPTS[:1])
    [again] = assert_matches(llm, model, PROMPTS[:1], score_prompts=False)
    assert again.num_cached_tokens >= 32
    assert_matches(llm, model, PROMPTS, new_tokens=20)
    assert llm.stats()["preemptions"]


@pytest.mark.skipif(HAS_SHARED_FUNCTIONS, reason="needs a transformers before 5.27")
@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "qwen4_exp_text", "minimax_m3_vl_text"])
def test_an_old_transformers_is_refused_with_the_remedy(tiny, model_type):
    with pytest.raises(UnsupportedModelError, match=r"Upgrade it to 5\.27"):
        compiled(tiny(model_type)[0])


@needs_shared_functions
def test_a_window_is_refused(tiny):
    folder, _ = tiny("deepseek_v32", **BY_TOKENS)
    with pytest.raises(ConfigError, match="cannot have a window"):
        compiled(folder, kv_cache_config={"max_attention_window": [16]})


@pytest.mark.gpu
@needs_shared_functions
@pytest.mark.parametrize("model_type", MODELS)
def test_on_a_gpu(tiny, model_type):
    larger = {"index_topk": 192, "indexer_budget": 192, "index_block_size": 64}
    budgets = {name: size for name, size in larger.items() if name in MODELS[model_type]}
    folder, model = tiny(model_type, **MODELS[model_type] | budgets, max_position_embeddings=1024)
    assert_accurate_on_the_kernels(folder, model)
