import pytest

from autodeploy import ConfigError
from tests.helpers import assert_matches, deploy, greedy, random_tokens

SHORT, LONG = random_tokens(6), random_tokens(40, seed=1)
LONGROPE = {
    "num_hidden_layers": 1,
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.5] * 8,
        "long_factor": [6.0] * 8,
    },
}


def test_longrope_matches_transformers_up_to_its_switch_by_default(tiny, caplog):
    folder, model = tiny("phi3", **LONGROPE)
    llm = deploy(folder, max_seq_len=None)
    assert llm.max_seq_len == 16
    assert "longrope" in caplog.text
    assert_matches(llm, model, [SHORT])


def test_with_long_factors_a_short_prompt_is_not_changed_by_a_long_one(tiny, caplog):
    folder, model = tiny("phi3", **LONGROPE)
    llm = deploy(folder, max_seq_len=64)
    assert "long factors apply to short sequences too" in caplog.text
    assert_matches(llm, model, [LONG])
    alone, batched = (
        llm.generate(batch, greedy(logprobs=0), use_tqdm=False)[0] for batch in ([SHORT], [SHORT, LONG[::-1]])
    )
    values = [[entry.logprob for top in r.outputs[0].logprobs for entry in top.values()] for r in (alone, batched)]
    assert alone.outputs[0].token_ids == batched.outputs[0].token_ids
    assert values[0] == pytest.approx(values[1], abs=1e-4)


def test_dynamic_rope_is_static_within_the_context(tiny):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    folder, model = tiny("llama", max_position_embeddings=64, rope_parameters=rope, num_hidden_layers=1)
    assert_matches(deploy(folder), model, [SHORT, LONG])
    with pytest.raises(ConfigError, match="64 is the model's context length"):
        deploy(folder, max_seq_len=65)


def test_roberta_counts_from_past_its_padding_id(tiny):
    folder, model = tiny("roberta", num_hidden_layers=1)
    assert_matches(deploy(folder), model, [SHORT, LONG], new_tokens=1)


def test_a_model_that_counts_its_own_positions_counts_each_sequence(tiny):
    folder, model = tiny("marian", decoder_layers=1)
    assert_matches(deploy(folder), model, [SHORT, LONG])
