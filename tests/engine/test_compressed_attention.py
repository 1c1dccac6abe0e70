"""A model that attends to compressed groups of tokens matches transformers, at contexts of many groups."""

import pytest
import torch

from autodeploy import ConfigError
from autodeploy.transforms import tabulate_positions
from tests.engine.test_sparse_attention import assert_accurate_on_the_kernels, made_dense, needs_shared_functions
from tests.helpers import (
    assert_matches,
    compiled,
    deploy,
    random_tokens,
    reference_logits,
    save_tiny,
)

pytestmark = needs_shared_functions

# Neither size of group divides a block of four tokens, and one is larger.
SHAPE = {
    "num_hidden_layers": 2,
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 7},
    "index_topk": 3,
    "hc_sinkhorn_iters": 1,
}


def save(folder, **overrides):
    """transformers starts the gates' biases and the experts of each token at zero."""
    model = save_tiny(folder, "deepseek_v4", **SHAPE | overrides)
    for name, tensor in model.state_dict().items():
        if name.endswith("position_bias"):
            tensor.normal_()
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, :2])
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")
    return folder, save(folder)


def test_chunked_prefill_reuse_and_preemption_match_transformers(saved):
    folder, model = saved
    prompts = [random_tokens(length, seed=length) for length in (40, 1, 27)]
    sparse, dense = (reference_logits(each, prompts[0]) for each in (model, made_dense(model)))
    assert (sparse - dense).abs().max() > 0.1

    llm = deploy(folder, max_num_tokens=17, kv_cache_config={"tokens_per_block": 4, "max_tokens": 96})
    assert_matches(llm, model, prompts[:1], new_tokens=2)
    # This one leaves the first within a group of either size.
    [branch] = assert_matches(llm, model, [prompts[0][:40] + prompts[2][:9]], new_tokens=2, score_prompts=False)
    assert branch.num_cached_tokens == 40
    assert_matches(llm, model, prompts, new_tokens=20)
    assert llm.stats()["preemptions"]


def test_rejected_drafts_leave_no_entry(saved):
    folder, model = saved
    speculation = {"method": "suffix", "num_speculative_tokens": 3, "adaptive": False}
    llm = deploy(folder, max_seq_len=320, speculative_config=speculation)
    assert_matches(llm, model, [list(range(256))], new_tokens=10, score_prompts=False)
    assert llm.stats()["drafted_tokens"] > llm.stats()["accepted_tokens"]


@pytest.mark.parametrize("cache", [{"dtype": "fp8"}, {"max_attention_window": [4]}])
def test_other_caches_are_refused(saved, cache):
    with pytest.raises(ConfigError, match="max_attention_window"):
        compiled(saved[0], kv_cache_config=cache)


def test_the_layers_own_angles_are_tabulated_only_within_a_budget(saved, monkeypatch):
    monkeypatch.setattr(tabulate_positions, "MAX_TOTAL_BYTES", 3 * 64 * 8 * 4)  # Each table is 64 rows of 8 floats.
    _, program = compiled(saved[0])
    assert program.matches["tabulate_positions"] == 3


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    model = save(tmp_path, index_topk=64, sliding_window=32, max_position_embeddings=1024)
    assert_accurate_on_the_kernels(tmp_path, model)
