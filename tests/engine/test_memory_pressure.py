"""Cold, warm, chunked and preempted runs all give transformers' log-probabilities."""

from dataclasses import replace

import pytest
import torch

from autodeploy import RequestError, SamplingParams
from autodeploy.runtime.batch import decode_shape
from autodeploy.runtime.buckets import Buckets
from tests.helpers import assert_matches, deploy, greedy, random_tokens

MODELS = {"full": ("llama", {}), "sliding": ("mistral", {"sliding_window": 8}), "mixed": ("gemma3_text", {})}
PROMPTS = [random_tokens(length, seed=length) for length in (40, 17, 9, 25)]


@pytest.fixture(params=MODELS)
def checkpoint(request, tiny):
    model_type, overrides = MODELS[request.param]
    return tiny(model_type, **overrides)


def small_blocks(folder, max_tokens=1024, overlap=False, **settings):
    llm = deploy(folder, kv_cache_config={"tokens_per_block": 4, "max_tokens": max_tokens}, **settings)
    llm._deployment.engine.overlap = overlap  # as on a GPU
    return llm


def blocks_in_use(llm):
    return [pool["blocks_in_use"] for pool in llm.stats()["kv_pools"]]


def test_warm_runs_reuse_blocks(checkpoint):
    folder, model = checkpoint
    llm = small_blocks(folder)
    assert_matches(llm, model, PROMPTS[:1], score_prompts=False)
    assert llm.stats()["prefix_hit_tokens"] == 0
    same, branch = assert_matches(llm, model, [PROMPTS[0], [*PROMPTS[0][:22], 7, 8, 9]], score_prompts=False)
    assert (same.num_cached_tokens, branch.num_cached_tokens) == (36, 20)
    assert llm.stats()["prefix_hit_tokens"] == 56
    assert_matches(llm, model, PROMPTS[:1])  # a hit must not swallow the prompt's log-probabilities


@pytest.mark.parametrize(
    ("chunk", "policy"), [(3, None), (8, "FIRST_COME_FIRST_SERVED"), (13, None), (13, "EQUAL_PROGRESS")]
)
def test_chunked_prefill(checkpoint, chunk, policy):
    folder, model = checkpoint
    llm = small_blocks(folder, max_num_tokens=chunk, scheduler_config={"context_chunking_policy": policy})
    assert_matches(llm, model, PROMPTS[:1])
    assert_matches(llm, model, PROMPTS)


@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_changes_nothing(checkpoint, overlap):
    folder, model = checkpoint
    prompts = [random_tokens(3, seed) for seed in range(8)]
    tight = small_blocks(folder, max_tokens=64, overlap=overlap, max_num_tokens=16)
    assert_matches(tight, model, prompts, new_tokens=24)
    assert (preemptions := tight.stats()["preemptions"]) > 0

    sampled = SamplingParams(seed=3, max_tokens=24, ignore_eos=True, repetition_penalty=1.3, frequency_penalty=0.5)
    squeezed, roomy = (llm.generate(prompts, sampled, use_tqdm=False) for llm in (tight, small_blocks(folder)))
    assert [result.outputs for result in squeezed] == [result.outputs for result in roomy]
    assert tight.stats()["preemptions"] > preemptions
    assert not any(blocks_in_use(tight))


def test_a_long_request_holds_a_window_and_a_chunk_in_the_sliding_pool(tiny):
    llm = small_blocks(tiny("gemma3_text")[0], max_num_tokens=8)
    engine, held = llm._deployment.engine, []
    engine.add(llm.prepare(PROMPTS[0], greedy(20)).completions[0].sequence)
    while engine.has_work:
        engine.step()
        held.append({pool["kind"]: pool["blocks_in_use"] for pool in llm.stats()["kv_pools"]})
    assert max(step["full"] for step in held) == 15
    assert max(step["sliding"] for step in held) <= 4  # a window of 6 and a chunk of 8


def test_several_samples_compute_their_prompt_once(tiny):
    llm = small_blocks(tiny("llama")[0])
    [result] = llm.generate(PROMPTS[:1], replace(greedy(), n=3), use_tqdm=False)
    assert len({tuple(output.token_ids) for output in result.outputs}) == 1
    assert llm.stats()["prefix_hit_tokens"] == 2 * 36


def test_a_prompt_that_can_never_fit_is_refused_at_once(tiny, caplog):
    folder, model = tiny("llama")
    llm = deploy(folder, max_seq_len=None, kv_cache_config={"max_tokens": 64})
    assert "max_seq_len is 64" in caplog.text
    with pytest.raises(RequestError, match=r"100 tokens .* max_seq_len, 64"):
        llm.generate([random_tokens(100)], use_tqdm=False)
    assert_matches(llm, model, PROMPTS)


def test_without_chunking_a_long_prompt_is_refused(tiny):
    llm = deploy(tiny("llama")[0], enable_chunked_prefill=False, max_num_tokens=16)
    with pytest.raises(RequestError, match="enable_chunked_prefill"):
        llm.generate(PROMPTS[:1], greedy(), use_tqdm=False)


def test_padding_a_batch_of_3_to_4_writes_only_the_null_block(tiny, monkeypatch):
    def caches_after_a_run(llm):
        inputs = llm._deployment.engine._runner._inputs.inputs({})
        caches = [cache.zero_() for name, cache in inputs.items() if "cache" in name]
        llm.generate([[5], [6], [7]], greedy(), use_tqdm=False)
        return torch.stack(caches)

    first, second = (small_blocks(tiny("llama")[0]) for _ in range(2))
    exact = caches_after_a_run(first)
    monkeypatch.setattr(Buckets, "shape", lambda self, step: decode_shape(4))
    padded = caches_after_a_run(second)
    assert padded[:, :, 0].any()
    assert not exact[:, :, 0].any()
    torch.testing.assert_close(padded[:, :, 1:], exact[:, :, 1:], atol=1e-4, rtol=0)


def test_closing_a_stream_frees_everything(tiny):
    llm = small_blocks(tiny("gemma3_text")[0], overlap=True, max_batch_size=2)
    requests = [llm.prepare(prompt, greedy(20)) for prompt in PROMPTS]
    stream = llm.stream(requests)
    next(stream)
    assert all(blocks_in_use(llm))
    stream.close()
    assert not any(blocks_in_use(llm))
    assert [request.output.outputs[0].finish_reason for request in requests] == ["abort"] * 4


def test_blocks_of_an_interrupted_step_are_never_reused(tiny, monkeypatch):
    folder, model = tiny("llama")
    llm = small_blocks(folder)

    def interrupt(step):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._deployment.engine._runner, "forward", interrupt)
        llm.generate(PROMPTS, greedy(), use_tqdm=False)
    assert_matches(llm, model, PROMPTS, score_prompts=False)
    assert llm.stats()["prefix_hit_tokens"] == 0


def test_only_requests_with_the_same_cache_salt_share_blocks(tiny):
    llm = small_blocks(tiny("llama")[0])

    def cached_tokens(salt):
        request = llm._deployment.intake.prepare(PROMPTS[0], greedy(1), cache_salt=salt)
        return list(llm.stream([request]))[-1].num_cached_tokens

    assert [cached_tokens(salt) for salt in ("a", "b", None, "a", None)] == [0, 0, 0, 36, 36]
