"""The whole engine against eager transformers, in float32 on the CPU."""

import pytest

from tests.helpers import DENSE_TYPES, assert_matches, deploy, greedy, random_tokens

PROMPTS = [random_tokens(length, seed=length) for length in (1, 2, 7, 33, 20)]


@pytest.mark.parametrize("model_type", DENSE_TYPES)
def test_dense_types_alone_and_batched(tiny, model_type):
    folder, model = tiny(model_type)
    llm = deploy(folder)
    assert_matches(llm, model, PROMPTS)
    for prompt in PROMPTS:
        assert_matches(llm, model, [prompt])


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gemma2", {"attn_logit_softcapping": 1.0}),
        (
            "gemma3_text",
            {
                "rope_parameters": {
                    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                }
            },
        ),
        ("gemma3", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2, "layer_types": None}),
    ],
    ids=["softcap", "scaled global rope", "text_config", "scaling by layer", "window on some layers"],
)
def test_features_that_other_engines_dropped(tiny, model_type, overrides):
    folder, model = tiny(model_type, **overrides)
    assert_matches(deploy(folder), model, PROMPTS)


def test_the_comparison_notices_a_dropped_softcap(tiny):
    folder, model = tiny("gemma2", attn_logit_softcapping=1.0)
    with pytest.raises(AssertionError, match="not close"):
        assert_matches(deploy(folder, model_kwargs={"attn_logit_softcapping": None}), model, PROMPTS)


def test_a_window_of_8_sees_exactly_8_tokens(tiny):
    llm = deploy(tiny("mistral", num_hidden_layers=1, sliding_window=8)[0])

    def last_logprobs(changed=None):
        prompt = [1 if position == changed else token for position, token in enumerate(random_tokens(20))]
        [result] = llm.generate([prompt], greedy(1, logprobs=256), use_tqdm=False)
        return [result.outputs[0].logprobs[0][token].logprob for token in range(256)]

    assert last_logprobs(changed=11) == pytest.approx(last_logprobs(), abs=1e-6)
    assert last_logprobs(changed=12) != pytest.approx(last_logprobs(), abs=1e-2)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_the_contiguous_layout_gives_the_same_results(tiny, model_type, caplog):
    folder, model = tiny(model_type)
    llm = deploy(folder, kv_cache_config={"layout": "contiguous", "max_tokens": 128})
    assert "Block reuse is off" in caplog.text
    assert {pool["blocks"] for pool in llm.stats()["kv_pools"]} == {2}
    assert_matches(llm, model, PROMPTS)


def test_a_batch_of_one_and_a_one_token_prompt(tiny):
    folder, model = tiny("llama")
    assert_matches(deploy(folder, max_batch_size=1), model, [[5], [6]])


@pytest.mark.parametrize("off", ["normalize_sliding_window", "group_kv_pools", "gather_logits"])
def test_a_core_transform_can_be_switched_off(tiny, off):
    folder, model = tiny("gemma3_text")
    llm = deploy(folder, transforms={off: {"enabled": False}})
    assert off not in llm.stats()["transforms"]
    assert_matches(llm, model, PROMPTS)
