import json
import sys

import pytest

from autodeploy import CheckpointError, ConfigError
from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from tests.helpers import deploy, greedy
from tests.speculation.drafters import VOCAB, save_block_drafter, save_eagle3


@pytest.fixture
def target(tiny):
    return tiny("llama", vocab_size=VOCAB)[0]


def planned(folder, **speculative):
    settings = {"device": "cpu", "skip_tokenizer_init": True, "max_seq_len": 64}
    return plan(str(folder), load_config(str(folder), None, {**settings, "speculative_config": speculative or None}))


def edited(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": VOCAB + 1}, "a vocabulary of 13 tokens, and the model has 12"),
        ({"target_hidden_size": 96}, "width 96, and the model's are 64"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "layers 0 to 3"),
        ({"speculators_model_type": "peagle"}, "peagle, which is not supported"),
        ({"selector_rank": 8}, "lacks target_layer_ids"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_with_the_cause(target, tmp_path, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        planned(target, model=edited(save_eagle3(tmp_path), **changes))


def test_other_mistakes_name_their_remedy(target, tiny, tmp_path):
    mistakes = {
        "but should have a drafter as its model": {"method": "eagle3"},
        "ngram as its method": {"model": "ngram"},
        "declares no head": {"method": "mtp"},
        "none above the one before": {"method": "suffix", "synthetic_acceptance_rates": [0.2, 0.5]},
        "is for dflash": {"method": "eagle3", "model": save_block_drafter(tmp_path)},
        "another vocabulary": {"model": tiny("llama", vocab_size=2048)[0]},
    }
    for message, speculative in mistakes.items():
        with pytest.raises(ConfigError, match=message):
            planned(target, **speculative)


def test_a_tensor_that_the_method_has_no_place_for_is_refused(target, tmp_path):
    with pytest.raises(CheckpointError, match=r"fc_norm\.0\.weight"):
        deploy(target, speculative_config={"model": edited(save_eagle3(tmp_path, fc_norm=True), fc_norm=False)})


def test_tensorrt_llms_names_and_synthetic_rates(target, caplog):
    speculative = {"decoding_type": "NGram", "max_draft_len": 2, "synthetic_acceptance_rates": [0.8, 0.4]}
    llm = deploy(target, speculative_config=speculative | {"adaptive": False})
    assert "the output is not the model's" in caplog.text
    llm.generate([[3]] * 16, greedy(60), use_tqdm=False)
    stats = llm.stats()
    assert stats["accepted_tokens"] / stats["drafted_tokens"] == pytest.approx(0.6, abs=0.06)


def test_a_heads_traces_are_cached_by_its_options(target, tmp_path, monkeypatch):
    planned(target, model=save_eagle3(tmp_path))
    monkeypatch.setattr("autodeploy.model.tracing.trace.export", lambda *_: sys.exit("traced anew"))
    planned(target, model=tmp_path)
    with pytest.raises(SystemExit, match="traced anew"):
        planned(target, model=edited(tmp_path, norm_output=True))


def test_the_plan_counts_the_drafters_weights_and_cache(target, tiny):
    small, model = tiny("llama", vocab_size=VOCAB, num_hidden_layers=1)
    plain, both = planned(target), planned(target, model=small)
    assert both.weight_bytes - plain.weight_bytes >= 4 * model.num_parameters()
    assert [pool["layers"] for pool in both.pools] == [5]
