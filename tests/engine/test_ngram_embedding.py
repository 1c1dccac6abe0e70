"""A model that hashes each token with those before it matches transformers, with its table on the host."""

import copy

import pytest
import torch

from autodeploy import ConfigError
from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops import host_table
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.take import Take
from autodeploy.model import checkpoint
from autodeploy.model.tracing.ngrams import ngram_swaps
from tests.engine.test_sparse_attention import needs_shared_functions
from tests.helpers import (
    assert_as_accurate,
    assert_matches,
    deploy,
    gpu_references,
    greedy,
    random_tokens,
    reference_logits,
    save_tiny,
)

pytestmark = needs_shared_functions

END = 7
SHAPE = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "indexed_attention"],
    "ple_layer_ids": [1],
    "ple_embed_dim": 96,
    "heads_per_ngram": 2,
    "ngram_size": 4,
    "split_ngram_parts": 8,
    "eos_token_id": END,
}
TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding.weight"
ON_HOST = {"keep_tables_on_host": {"min_size": "80KB"}}  # The table of tokens is smaller.


def with_ends(length):
    """Documents of every length up to that of an n-gram end in it."""
    tokens = random_tokens(length, seed=length)
    return [END if place in (2, 3, 5, 8, 12, 16, 31) else token for place, token in enumerate(tokens)]


def save(folder, **overrides):
    model = save_tiny(folder, "qwen4_exp_text", **SHAPE | overrides)
    model.model.layers[0].ple.conv1d.weight.normal_()  # transformers starts it at zero.
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ngrams")
    return folder, save(folder)


def test_chunked_prefill_reuse_preemption_and_new_weights_match_transformers(saved, monkeypatch):
    folder, model = saved
    monkeypatch.setattr(host_table, "SLAB_BYTES", 20_000)  # A slab then straddles the checkpoint's shards.
    cache = {"tokens_per_block": 4, "max_tokens": 96, "block_reuse_config": {"snapshot_interval": 8}}
    llm = deploy(folder, max_num_tokens=17, kv_cache_config=cache, transforms=ON_HOST)
    assert llm.stats()["transforms"]["keep_tables_on_host"] == 1

    prompts = [with_ends(length) for length in (40, 1, 27)]
    assert_matches(llm, model, prompts[:1])
    [again] = assert_matches(llm, model, prompts[:1], score_prompts=False)
    assert again.num_cached_tokens >= 32
    assert_matches(llm, model, prompts, new_tokens=20)
    assert llm.stats()["preemptions"]

    changed = copy.deepcopy(model)
    changed.get_parameter(TABLE).neg_()
    assert (reference_logits(changed, prompts[2]) - reference_logits(model, prompts[2])).abs().max() > 0.1
    llm.update_weights(changed.state_dict())
    assert_matches(llm, changed, prompts[2:], new_tokens=2)


def test_rejected_drafts_leave_no_trace_in_the_ngrams(saved):
    folder, model = saved
    speculation = {"method": "suffix", "num_speculative_tokens": 3, "adaptive": False}
    llm = deploy(folder, max_seq_len=320, speculative_config=speculation)
    # Every token is in the prompt, so each one that is sampled is followed by drafts.
    assert_matches(llm, model, [list(range(256))], new_tokens=10, score_prompts=False)
    assert llm.stats()["drafted_tokens"] > llm.stats()["accepted_tokens"]


def test_a_shift_that_means_something_else_is_not_replaced(saved, monkeypatch):
    _, model = saved
    assert ngram_swaps(model)
    kind = type(model.model.layers[0].ple.ple_embedding)
    monkeypatch.setattr(kind, "_shift_right_ignore_eos", lambda self, ids, shift: ids.roll(shift, 1))
    assert not ngram_swaps(model)


def test_the_plan_counts_the_table_on_the_host(saved):
    folder, model = str(saved[0]), saved[1]
    configs = [load_config(folder, None, {"max_seq_len": 64, "transforms": each}) for each in ({}, ON_HOST)]
    small, huge = (plan(folder, config, card=CARDS["H100"]) for config in configs)
    assert small.host_weight_bytes == 0
    assert huge.host_weight_bytes == small.weight_bytes - huge.weight_bytes == model.get_parameter(TABLE).nbytes


def test_a_table_that_the_host_has_no_room_for_is_refused():
    with pytest.raises(ConfigError, match="GiB of the host's memory"):
        host_table.empty_on_host((2**50, 8), torch.bfloat16, torch.device("cpu"))


def test_parts_of_a_huge_random_table_agree_with_the_whole(saved, monkeypatch):
    monkeypatch.setattr(checkpoint, "_MOST_DRAWN", 1000)
    monkeypatch.setattr(checkpoint, "_REPEATED_ROWS", 101)
    weights = checkpoint.RandomWeights(saved[1], torch.device("cpu"), {})
    whole = weights.read(TABLE)
    assert whole.shape == saved[1].get_parameter(TABLE).shape
    for part in (Take(0, [90, 310, 700, 705]), Take(1, [3, 9])):
        assert torch.equal(weights.read(TABLE, part), part(whole))


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "indexer_budget": 192}
    model = save(tmp_path, **sizes, ngram_vocab_size_base=200_000, max_position_embeddings=1024)
    limits = {"max_seq_len": 1024, "max_batch_size": 4, "max_num_tokens": 256, "kv_cache_config": {"max_tokens": 4096}}
    llm = deploy(tmp_path, device="cuda", dtype="bfloat16", transforms=ON_HOST, enable_sleep_mode=True, **limits)
    llm.sleep()
    llm.wake_up()
    prompts = [with_ends(length) for length in (600, 1, 40)]
    results = llm.generate(prompts, greedy(24, logprobs=5, prompt_logprobs=5), use_tqdm=False)
    assert_as_accurate(results, *gpu_references(model))
    assert llm.stats()["transforms"]["keep_tables_on_host"] == 1
    assert llm.stats()["compiles_after_warmup"] == 0
    assert not llm.stats()["slow_paths"]


@pytest.mark.gpu
def test_the_table_takes_none_of_the_gpus_memory():
    from cuda.bindings import driver

    table = host_table.empty_on_host((1000, 16), torch.bfloat16, torch.device("cuda", 0))
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    _, memory_type = driver.cuPointerGetAttribute(attribute, table.data_ptr())
    assert table.is_cuda
    assert memory_type == driver.CUmemorytype.CU_MEMORYTYPE_HOST
