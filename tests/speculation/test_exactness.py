"""Speculation gives the tokens of plain decoding, with some drafts accepted and some rejected."""

import pytest
from peft import LoraConfig
from transformers import AutoTokenizer

from autodeploy import SamplingParams
from tests.helpers import assert_matches, deploy, greedy, random_tokens, save_tiny
from tests.lora.adapters import adapters
from tests.speculation.drafters import VOCAB, save_block_drafter, save_eagle3, save_with_mtp

PROMPTS = [random_tokens(length, length, VOCAB) for length in (1, 5, 13, 21)]
PROMPTS.append(PROMPTS[-1][:18])  # It hits the blocks of the one before.
SETTINGS = {
    "max_seq_len": 48,
    "max_batch_size": 4,
    "max_num_tokens": 16,
    "kv_cache_config": {"tokens_per_block": 4, "max_tokens": 64, "block_reuse_config": {"snapshot_interval": 4}},
}
PARAMS = [
    greedy(20),
    SamplingParams(seed=1, temperature=1.5, max_tokens=20, ignore_eos=True, logprobs=2),
    SamplingParams(seed=2, temperature=2, top_p=0.9, max_tokens=24, ignore_eos=True, frequency_penalty=0.4),
    SamplingParams(seed=3, temperature=2, max_tokens=27, ignore_eos=True, stop_token_ids=[5], min_tokens=9),
    SamplingParams(seed=4, temperature=1.5, max_tokens=30, ignore_eos=True, repetition_penalty=1.3),
]
TARGETS = {"dense": ("glm4_moe", False), "sliding": ("gemma3_text", True), "hybrid": ("qwen3_next", True)}


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafters")
    save_tiny(folder / "small", "llama", vocab_size=VOCAB, num_hidden_layers=1)
    return {
        "suffix": {"method": "ngram"},
        "mtp": {"method": "mtp"},
        "draft_model": {"model": folder / "small"},
        "eagle3": {"model": save_eagle3(folder / "eagle3")},
        "dflash": {"model": save_block_drafter(folder / "dflash")},
        "dspark": {"model": save_block_drafter(folder / "dspark", "vanilla")},
    }


@pytest.fixture(scope="module", params=TARGETS)
def target(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = save_with_mtp(folder, *TARGETS[request.param])
    return folder, model, tokens_of(deploy(folder, **SETTINGS))


def tokens_of(llm):
    return [result.outputs[0].token_ids for result in llm.generate(PROMPTS, PARAMS, use_tqdm=False)]


@pytest.mark.parametrize("method", ["suffix", "draft_model", "mtp", "eagle3", "dflash", "dspark"])
def test_every_method_keeps_the_tokens_under_reuse_preemption_and_overlap(target, drafters, method):
    folder, model, expected = target
    speculative = {"num_speculative_tokens": 3, "adaptive": False, **drafters[method]}
    llm = deploy(folder, speculative_config=speculative, **SETTINGS)
    for overlap in False, True:
        llm._deployment.engine.overlap = overlap
        assert tokens_of(llm) == expected
    assert_matches(llm, model, PROMPTS[1:3])
    stats = llm.stats()
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert stats["preemptions"] and stats["prefix_hit_tokens"]
    assert not any(pool["blocks_in_use"] for pool in stats["kv_pools"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_sequence_is_verified_with_its_own_adapter(tmp_path):
    """Sequences near their limits take fewer drafts than the others, which leaves gaps between their rows."""
    base = tmp_path / "base", save_with_mtp(tmp_path / "base", "qwen3", under_mtp=True)
    configs = LoraConfig(target_modules=["v_proj", "up_proj"]), LoraConfig(target_modules=["o_proj", "lm_head"])
    first, second, _ = (request for request, _ in adapters(base, tmp_path, *configs))
    requests = [first, None, second, first, second]

    def outputs(**settings):
        llm = deploy(base[0], enable_lora=True, **SETTINGS, **settings)
        llm._deployment.engine.overlap = True
        results = llm.generate(PROMPTS, PARAMS, use_tqdm=False, lora_request=requests)
        return [result.outputs[0].token_ids for result in results], llm.stats()

    expected, _ = outputs()
    speculated, stats = outputs(speculative_config={"method": "mtp", "adaptive": False})
    assert speculated == expected
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]


def test_stop_strings_and_grammars_beside_drafts(tmp_path):
    save_tiny(tmp_path, "llama", vocab_size=49_152, num_hidden_layers=1)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(tmp_path)
    few_tokens = {"logit_bias": {81: 30, 82: 30}, "max_tokens": 30, "logprobs": 1}  # They spell a and b.
    params = [
        SamplingParams(seed=1, stop="bbab", **few_tokens),
        SamplingParams(seed=2, structured_outputs={"regex": "(a{3}c){5}"}, **few_tokens),
        SamplingParams(seed=3, **few_tokens),
    ]

    def outputs(**settings):
        llm = deploy(tmp_path, skip_tokenizer_init=False, max_batch_size=4, **settings)
        llm._deployment.engine.overlap = True
        made = [result.outputs[0] for result in llm.generate(["abab"] * 3, params, use_tqdm=False)]
        return [(each.text, each.token_ids, each.stop_reason, len(each.logprobs)) for each in made], llm.stats()

    expected, _ = outputs()
    speculated, stats = outputs(speculative_config={"method": "suffix", "adaptive": False})
    assert speculated == expected
    assert (expected[0][2], expected[1][0]) == ("bbab", "aaac" * 5)
    assert stats["accepted_tokens"]
