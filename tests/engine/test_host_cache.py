"""Prompts that come back from host memory give transformers' log-probabilities."""

import pytest
import torch

from autodeploy import ConfigError
from tests.engine.test_gpu import SIZES, on_gpu
from tests.helpers import assert_as_accurate, assert_matches, deploy, gpu_references, greedy, random_tokens, save_model
from tests.tiny import tiny_config


@pytest.mark.parametrize("model_type", ["gemma3_text", "deepseek_v3", "lfm2"])
def test_a_trip_to_the_host_changes_nothing(tiny, model_type):
    folder, model = tiny(model_type)
    kv = {"tokens_per_block": 4, "max_tokens": 64, "host_cache_size": "1MiB"}
    llm = deploy(folder, max_num_tokens=16, kv_cache_config=kv | {"block_reuse_config": {"snapshot_interval": 8}})
    llm._deployment.engine.overlap = True
    prompts = [random_tokens(33, seed) for seed in range(4)]
    for prompt in prompts:
        llm.generate([prompt], greedy(1), use_tqdm=False)
    results = assert_matches(llm, model, prompts, new_tokens=12, score_prompts=False)
    assert [result.num_cached_tokens for result in results] == [32] * 4
    assert llm.stats()["host_hit_tokens"] >= 64
    copier = llm._deployment.engine._runner._inputs._providers[0]._copier
    assert 0.9 * 2**20 < sum(blocks.nbytes for blocks in copier._host_blocks) <= 2**20


@pytest.mark.parametrize(
    ("kv", "message"),
    [
        ({"host_cache_size": 100}, "without a block"),
        ({"host_cache_size": "1GiB", "enable_block_reuse": False}, "reuse"),
    ],
)
def test_a_host_cache_that_could_hold_nothing_is_refused(tiny, kv, message):
    with pytest.raises(ConfigError, match=message):
        deploy(tiny("llama")[0], kv_cache_config=kv)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_next"])
def test_copies_beside_cuda_graphs(tmp_path, model_type):
    heads = {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "sliding_window": 100}
    own = {key: size for key, size in heads.items() if hasattr(tiny_config(model_type), key)}
    model = save_model(tmp_path, tiny_config(model_type, **SIZES, **own), torch.bfloat16)
    prompts = [random_tokens(300, seed, 4096) for seed in range(8)]
    with on_gpu(tmp_path, {"max_tokens": 1024, "host_cache_size": "256MiB"}, max_num_tokens=256) as llm:
        llm.generate(prompts, greedy(1), use_tqdm=False)
        results = llm.generate(prompts, greedy(100, logprobs=50), use_tqdm=False)
        assert_as_accurate(results, *gpu_references(model))
        assert llm.stats()["host_hit_tokens"] >= 4 * 256
        assert llm.stats()["compiles_after_warmup"] == 0
