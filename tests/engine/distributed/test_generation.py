"""Real processes on gloo."""

import os
import re
import signal
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from autodeploy import LLM, AutoDeployError, CheckpointError, RequestError, SamplingParams
from autodeploy.tools.check import reported
from tests.helpers import assert_matches, deploy, greedy, random_tokens, save_tiny
from tests.speculation.drafters import VOCAB, save_eagle3
from tests.speculation.test_exactness import SETTINGS, tokens_of

PROMPTS = [random_tokens(length, length) for length in (1, 7, 21)]
MODELS = {"llama": {}, "gemma3_text": {}, "qwen3_moe": {"num_experts": 8}, "deepseek_v3": {}}
SMALL_POOL = {"max_tokens": 64, "tokens_per_block": 4}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("model_type", MODELS)
def test_log_probabilities_are_those_of_one_process(tiny, ranks, model_type, size):
    folder, model = tiny(model_type, **MODELS[model_type])
    ranks(size)
    with deploy(folder, max_num_tokens=16) as whole, deploy(folder, world_size=size, max_num_tokens=16) as split:
        for ours, theirs in zip(*(assert_matches(llm, model, PROMPTS, 4) for llm in (split, whole)), strict=True):
            torch.testing.assert_close(reported(ours), reported(theirs), atol=1e-3, rtol=0)
        # Norms, routers, latent projections and KV heads beyond their number are on every rank.
        assert split._deployment.plan.weight_bytes < (1 / size + 0.1) * whole._deployment.plan.weight_bytes


def test_every_rank_takes_its_part_of_new_weights_and_outlives_bad_ones(tiny, ranks):
    folder, model = tiny("llama")
    ranks(2)
    with deploy(folder, world_size=2, load_format="dummy") as split:
        with pytest.raises(CheckpointError, match="lack"):
            split.update_weights([])
        split.update_weights(model.named_parameters())
        assert_matches(split, model, PROMPTS, 4)


def test_a_split_model_takes_drafts(tiny, ranks, tmp_path):
    folder, _ = tiny("llama", vocab_size=VOCAB)
    speculative = {"adaptive": False, "model": save_eagle3(tmp_path)}
    expected = tokens_of(deploy(folder, **SETTINGS))
    ranks(2)
    with deploy(folder, world_size=2, speculative_config=speculative, **SETTINGS) as llm:
        assert tokens_of(llm) == expected
        assert llm.stats()["accepted_tokens"]


def test_an_error_in_loading_reaches_the_caller_and_ends_the_ranks(tiny, ranks, tmp_path):
    tiny("llama")[1].config.save_pretrained(tmp_path)
    processes = ranks(4).processes
    with pytest.raises(CheckpointError, match="safetensors"):
        deploy(tmp_path, world_size=4)
    assert None not in [process.poll() for process in processes]


@pytest.fixture(scope="module")
def pair(tmp_path_factory, ranks):
    """One process and two, with a vocabulary that does not divide and a pool small enough to preempt."""
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder, "llama", vocab_size=50_257, num_hidden_layers=1, eos_token_id=50_256, tie_word_embeddings=True)
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    ranks(2)
    settings = {"device": "cpu", "max_seq_len": 64, "max_num_tokens": 16, "kv_cache_config": SMALL_POOL}
    with LLM(folder, **settings) as whole, LLM(folder, world_size=2, **settings) as split:
        yield whole, split


def texts(llm, prompts, params):
    return [each.text for result in llm.generate(prompts, params, use_tqdm=False) for each in result.outputs]


@pytest.mark.parametrize("overlap", [False, True])
def test_seeds_grammars_reuse_and_preemption_give_what_one_process_gives(pair, overlap, monkeypatch):
    whole, split = pair
    monkeypatch.setattr(split._deployment.engine, "overlap", overlap)
    params = [
        SamplingParams(seed=1, n=3, max_tokens=20, top_k=20, repetition_penalty=1.2),
        SamplingParams(seed=2, n=2, max_tokens=20, structured_outputs={"regex": "[0-9]{3}/[a-z]{2,4}"}),
    ]
    prompts, before = ["Once upon a time there was a small house by the road"] * 2, split.stats()
    assert (answers := texts(split, prompts, params)) == texts(whole, prompts, params)
    assert len(set(answers)) == 5
    assert all(re.fullmatch("[0-9]{3}/[a-z]{2,4}", answer) for answer in answers[3:])
    assert all(split.stats()[count] > before[count] for count in ("preemptions", "prefix_hit_tokens"))


def test_evaluation_scores_as_on_one_process(pair):
    backend = pytest.importorskip("autodeploy.tools.evaluation.engine_backend")
    context = "Once upon a time there was a small house by the"
    requests = [SimpleNamespace(args=(context, ending)) for ending in (" road", " sea, far away")]
    whole, split = ([score for score, _ in backend.EngineBackend(llm).loglikelihood(requests)] for llm in pair)
    assert split == pytest.approx(whole, abs=1e-3)


def test_encoding_is_refused(pair):
    with pytest.raises(RequestError, match="Encode with world_size 1"):
        pair[1].encode("Hello")


def test_ctrl_c_in_the_middle_of_a_step_leaves_the_model_usable(pair, ranks, monkeypatch):
    whole, split = pair

    def interrupt(*_):
        for process in ranks(2).processes:  # a terminal sends it to them all
            process.send_signal(signal.SIGINT)
        raise KeyboardInterrupt

    for method in ("sample", "outcome"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(split._deployment._remote, method, interrupt)
            split.generate("Hello there", greedy(), use_tqdm=False)
        assert texts(split, "Good morning", greedy()) == texts(whole, "Good morning", greedy())


def test_a_dead_rank_fails_requests_and_takes_the_others_with_it(pair, ranks):
    split, processes = pair[1], ranks(2).processes
    stream = split.stream([split.prepare("Hello", greedy(40))])
    next(stream)
    os.kill(processes[1].pid, signal.SIGKILL)
    for use in (lambda: list(stream), lambda: split.generate("Hello", use_tqdm=False)):
        with pytest.raises(AutoDeployError, match="Rank 1's process ended with status -9"):
            use()
        assert None not in [process.poll() for process in processes]
