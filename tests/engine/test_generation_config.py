import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from autodeploy import CheckpointError, ConfigError, RequestError, SamplingParams, UnsupportedModelError
from autodeploy.configs.layers import load_config
from autodeploy.core.generation_config import GenerationConfig
from autodeploy.engine.intake import Intake
from autodeploy.model.files import ModelFiles
from autodeploy.model.generation_config import read_generation_config
from tests.helpers import deploy

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def llm(tiny):
    return deploy(tiny("llama")[0])


def intake(llm, tokenizer=None, seed=None, **values):
    """Another intake for the same engine, which costs less than another model."""
    return Intake(tokenizer, replace(llm._deployment.facts, generation_config=values, seed=seed))


def run(llm, intake, **fields):
    request = intake.prepare(PROMPT, SamplingParams(**{"temperature": 0, "max_tokens": 8, **fields}))
    list(llm.stream([request]))
    return request.output.outputs[0].token_ids


def theirs(model, **values):
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None, "pad_token_id": 0, **values}
    return model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        lambda usual: {"suppress_tokens": [usual[0], usual[3], 999]},
        lambda usual: {"bad_words_ids": [[usual[1]], [usual[0]]], "eos_token_id": usual[0]},
        lambda usual: {"bad_words_ids": [[usual[1]]]},
        lambda usual: {"sequence_bias": [[[usual[2]], -3.0], [[9], 4.0]], "repetition_penalty": 1.3},
        lambda usual: {"begin_suppress_tokens": [usual[0], *usual[2:]]},
        lambda usual: {"begin_suppress_tokens": [usual[0]], "eos_token_id": usual[0], "min_new_tokens": 3},
        lambda usual: {"eos_token_id": usual[1], "min_length": 5},
        lambda usual: {"eos_token_id": usual[1], "min_length": 4},
        lambda usual: {"forced_eos_token_id": 2, "eos_token_id": 2},
    ],
)
def test_the_tokens_are_those_of_transformers(llm, tiny, settings):
    model = tiny("llama")[1]
    usual = theirs(model)
    values = settings(usual)
    assert run(llm, intake(llm, **values)) == theirs(model, **values) != usual


def test_a_requests_bias_adds_to_the_models_and_lifts_no_ban(llm):
    own = intake(llm, suppress_tokens=[9], sequence_bias=[[[10], 60]])
    assert run(llm, own, logit_bias={9: 100, 10: 40, 11: 80}) == [10] * 8


def test_an_end_may_be_a_string_or_the_tokenizers_alone(llm, tiny):
    usual = theirs(tiny("llama")[1])
    assert run(llm, intake(llm, eos_token_id=str(usual[1]))) == usual[:2]
    assert intake(llm, SimpleNamespace(eos_token_id=2), eos_token_id=[0])._ends == {0, 2}


def test_the_engines_seed_repeats_a_series_of_different_samples(llm):
    series = [[run(llm, own, temperature=2) for _ in range(2)] for own in (intake(llm, seed=1), intake(llm, seed=1))]
    assert series[0] == series[1]
    assert series[0][0] != series[0][1]


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"no_repeat_ngram_size": 3, "num_beams": 1}, UnsupportedModelError, r"to \{no_repeat_ngram_size: null\}"),
        ({"bad_words_ids": [[1, 2]]}, UnsupportedModelError, "bad_words_ids, .* several tokens"),
        ({"typical_p": 0.5}, UnsupportedModelError, "typical_p"),
        ({"eos_token_id": "</s>"}, CheckpointError, "eos_token_id: '</s>'"),
    ],
)
def test_what_no_request_could_have_is_refused_at_the_start(values, error, message):
    with pytest.raises(error, match=message):
        GenerationConfig(values, 256)


@pytest.mark.parametrize(
    ("values", "fields"),
    [
        ({"typical_p": 0.5, "do_sample": False}, {"temperature": 1}),
        ({"forced_eos_token_id": 2}, {"logprobs": 0}),
        ({"begin_suppress_tokens": [9], "eos_token_id": 2}, {"min_tokens": 2}),
    ],
)
def test_what_only_some_requests_cannot_have_is_refused_to_those(llm, values, fields):
    own = intake(llm, **values)
    own.prepare(PROMPT)
    with pytest.raises(RequestError, match=next(iter(values))):
        own.prepare(PROMPT, SamplingParams(**fields))


def test_config_json_counts_without_the_other_file_and_the_user_wins(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama")[0], tmp_path / "model")
    stored = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "do_sample": False, "top_k": 50}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | stored))

    def read(**settings):
        config = load_config(folder, None, settings)
        values = read_generation_config(ModelFiles("model", folder, None), tiny("llama")[1].config, config)
        return {key: value for key, value in values.items() if key != "eos_token_id"}

    assert read() == {}
    (folder / "generation_config.json").unlink()
    assert read(override_generation_config={"no_repeat_ngram_size": None}) == {"repetition_penalty": 1.3}
    assert read(generation_config="vllm", override_generation_config={"top_p": 0.5}) == {"top_p": 0.5}
    with pytest.raises(ConfigError, match="nearest is max_new_tokens"):
        read(override_generation_config={"max_tokens": 1})
    (folder / "model.safetensors").unlink()
    with pytest.raises(UnsupportedModelError, match="no_repeat_ngram_size"):
        deploy(folder)
