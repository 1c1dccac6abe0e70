"""Models with a recurrent state give transformers' log-probabilities, however their prompts are cut and reused."""

import logging

import pytest
import torch

from autodeploy import ConfigError
from autodeploy.custom_ops.launch import kernel
from autodeploy.runtime.batch import mixed_shape
from autodeploy.runtime.buckets import Buckets
from tests.helpers import (
    assert_as_accurate,
    assert_matches,
    deploy,
    gpu_references,
    greedy,
    random_tokens,
    save_model,
)
from tests.tiny import tiny_config

# Between them these call every function that the tracer swaps.
KINDS = ["qwen3_5_text", "bamba", "lfm2", "mamba2"]
OTHERS = ["qwen3_next", "granitemoehybrid", "nemotron_h", "lfm2_moe", "kimi_linear", "jamba"]
PROMPTS = [random_tokens(length, seed=length) for length in (40, 17, 1, 25)]
BRANCHES_ONLY = {"snapshot_interval": None, "enable_branch_snapshot": True}

each_kind = pytest.mark.parametrize("model_type", KINDS)


def hybrid(folder, kv=(), points=(), overlap=False, **settings):
    points = {"snapshot_interval": 8, **dict(points)}
    kv_cache_config = {"tokens_per_block": 4, "max_tokens": 1024, "block_reuse_config": points, **dict(kv)}
    llm = deploy(folder, kv_cache_config=kv_cache_config, **settings)
    llm._deployment.engine.overlap = overlap  # as on a GPU
    return llm


def hits(llm, model, prompts):
    return [result.num_cached_tokens for result in assert_matches(llm, model, prompts, score_prompts=False)]


@pytest.mark.parametrize("model_type", KINDS + OTHERS)
def test_cold_warm_and_branched_runs(tiny, model_type):
    folder, model = tiny(model_type)
    llm = hybrid(folder, points={"enable_branch_snapshot": True})
    assert hits(llm, model, PROMPTS) == [0] * 4
    assert hits(llm, model, PROMPTS) == [32, 16, 0, 24]
    assert [hits(llm, model, [[*PROMPTS[0][:22], ending, 8, 9]]) for ending in (5, 6)] == [[16], [20]]
    assert_matches(llm, model, PROMPTS)  # a hit must not swallow the prompt's log-probabilities


@each_kind
@pytest.mark.parametrize(("chunk", "policy"), [(3, None), (13, "FORCE_CHUNK"), (13, "EQUAL_PROGRESS")])
def test_chunked_prefill(tiny, model_type, chunk, policy):
    folder, model = tiny(model_type)
    kv = {"enable_block_reuse": policy == "FORCE_CHUNK"}
    llm = hybrid(folder, kv, max_num_tokens=chunk, scheduler_config={"context_chunking_policy": policy})
    assert_matches(llm, model, PROMPTS)


@pytest.mark.parametrize("model_type", KINDS[:3])  # without attention, nothing grows
@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_changes_nothing(tiny, model_type, overlap):
    folder, model = tiny(model_type)
    llm = hybrid(folder, {"max_tokens": 64}, overlap=overlap, max_num_tokens=16)
    assert_matches(llm, model, [random_tokens(3, seed) for seed in range(6)], new_tokens=24)
    assert llm.stats()["preemptions"] > 0
    assert not any(pool["blocks_in_use"] for pool in llm.stats()["kv_pools"])


@each_kind
def test_one_slot_passes_on_no_state(tiny, model_type):
    folder, model = tiny(model_type)
    assert_matches(hybrid(folder, max_batch_size=1), model, [PROMPTS[0], [5]])


@each_kind
def test_the_contiguous_layout_with_padding(tiny, model_type, monkeypatch):
    folder, model = tiny(model_type)
    monkeypatch.setattr(Buckets, "shape", lambda self, step: mixed_shape(16, 3))
    assert_matches(hybrid(folder, {"layout": "contiguous"}, max_batch_size=3, max_num_tokens=16), model, PROMPTS)


@each_kind
def test_bfloat16_keeps_a_float32_state(tiny, model_type):
    folder, model = tiny(model_type)
    results = hybrid(folder, dtype="bfloat16").generate(
        PROMPTS, greedy(logprobs=20, prompt_logprobs=20), use_tqdm=False
    )
    assert_as_accurate(results, model, type(model).from_pretrained(folder, dtype=torch.bfloat16))


def test_first_tokens_come_in_arrival_order(tiny):
    llm = hybrid(tiny("lfm2")[0], max_seq_len=256, max_num_tokens=32)
    sequences = [llm.prepare(random_tokens(200, seed), greedy(4)).completions[0].sequence for seed in range(4)]
    engine, waits, steps = llm._deployment.engine, {}, 0
    for sequence in sequences:
        engine.add(sequence)
    while engine.has_work:
        steps += 1
        for event in engine.step():
            waits.setdefault(event.sequence_id, steps)
    assert list(waits) == [sequence.id for sequence in sequences]
    assert sum(waits.values()) / 4 <= 0.7 * waits[sequences[-1].id]


def test_stats_describe_the_recurrent_pool(tiny):
    llm = hybrid(tiny("bamba")[0], max_batch_size=3)
    llm._deployment.engine.add(llm.prepare(PROMPTS[1], greedy()).completions[0].sequence)
    llm._deployment.engine.step()
    full, pool = llm.stats()["kv_pools"]
    assert (full["kind"], pool["kind"], pool["layers"], pool["bytes_per_token"]) == ("full", "recurrent", 2, 0)
    assert pool["bytes_per_state"] == 2 * 4 * (4 * 32 * 16 + 3 * (128 + 2 * 16))
    assert (pool["snapshots"], pool["blocks"], pool["blocks_in_use"]) == (128, 128 + 3, 1)
    assert full["share"] + pool["share"] == pytest.approx(1)


def warnings(caplog):
    return [record for record in caplog.records if record.name == "autodeploy" and record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("points", "setting"), [({}, "enable_block_reuse"), (BRANCHES_ONLY, "block_reuse_config.enable_branch_snapshot")]
)
@pytest.mark.parametrize(
    ("chunked", "policy", "key", "change"),
    [
        (False, None, "enables_chunking", "enable_chunked_prefill is now true"),
        (False, "EQUAL_PROGRESS", "enables_chunking", "enable_chunked_prefill is now true"),
        (True, "FIRST_COME_FIRST_SERVED", "replaces_chunking_policy", "FORCE_CHUNK, not FIRST_COME_FIRST_SERVED"),
        (True, "FORCE_CHUNK", None, None),
        (True, None, None, None),
    ],
)
def test_reuse_forces_chunking_and_warns_once(tiny, caplog, points, setting, chunked, policy, key, change):
    def first_chunk(**reuse):
        choice = {"enable_chunked_prefill": chunked, "scheduler_config": {"context_chunking_policy": policy}}
        llm = hybrid(tiny("lfm2")[0], max_num_tokens=10, **reuse, **choice)
        llm._deployment.engine.add(llm.prepare(PROMPTS[0], greedy()).completions[0].sequence)
        return llm._deployment.engine.scheduler.schedule().lengths

    assert first_chunk(points=points) == [8]
    assert [record.key for record in warnings(caplog)] == ([f"{setting}_{key}"] if key else [])
    if not key:
        return
    assert change in caplog.text and f"set kv_cache_config.{setting} to false" in caplog.text

    disabled = {"points": {**points, "enable_branch_snapshot": False}} if points else {"kv": {setting: False}}
    if chunked:
        assert first_chunk(**disabled) == [10]
    else:
        with pytest.raises(ValueError, match="does not fit in one step"):
            first_chunk(**disabled)
    assert sum(hasattr(record, "key") for record in warnings(caplog)) == 1


def test_a_dense_model_keeps_its_policy(tiny, caplog):
    hybrid(tiny("llama")[0], points={"snapshot_interval": 7}, enable_chunked_prefill=False)
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv": {"enable_block_reuse": False}, "points": BRANCHES_ONLY}, "enable_branch_snapshot needs block reuse"),
        ({"points": {"snapshot_interval": 10}}, "multiple of tokens_per_block, such as 12"),
        ({"transforms": {"insert_cached_state": {"enabled": False}}}, "Enable transforms.insert_cached_state"),
    ],
)
def test_settings_that_cannot_work_are_refused(tiny, settings, message):
    with pytest.raises(ConfigError, match=message):
        hybrid(tiny("lfm2")[0], **settings)


REAL_HEADS = {
    "qwen3_5_text": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "qwen3_next": {
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 32,
        "num_experts_per_tok": 10,
    },
    "bamba": {"mamba_n_heads": 16, "mamba_d_head": 64, "mamba_d_state": 128},
    "lfm2": {},
}


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", REAL_HEADS)
def test_under_cuda_graphs(tmp_path, model_type):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "initializer_range": 0.05, **REAL_HEADS[model_type]}
    model = save_model(tmp_path, tiny_config(model_type, **sizes), torch.bfloat16)
    prompts = [random_tokens(length, length) for length in (1, 2, 45, 300, 130)]
    kv = {"max_tokens": 1024, "block_reuse_config": {"snapshot_interval": 64}}
    settings = {"device": "cuda", "dtype": "bfloat16", "max_seq_len": 512, "max_batch_size": 8, "max_num_tokens": 200}
    with deploy(tmp_path, kv_cache_config=kv, **settings) as llm:
        warm_up, references = kernel.launches.copy(), gpu_references(model)
        for batch, new_tokens in (prompts, 24), (prompts, 24), ([random_tokens(20, seed) for seed in range(8)], 140):
            assert_as_accurate(llm.generate(batch, greedy(new_tokens, logprobs=50), use_tqdm=False), *references)
        stats = llm.stats()
    assert warm_up["causal_conv"] and kernel.launches == warm_up  # every step was a replay
    assert (stats["prefix_hit_tokens"], stats["compiles_after_warmup"]) == (256 + 128, 0)
    assert stats["preemptions"] > 0
