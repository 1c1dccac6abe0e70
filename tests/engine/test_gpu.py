"""The whole engine on the CUDA kernels, in half precision and with real head sizes."""

import os
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from autodeploy import SamplingParams
from autodeploy.custom_ops.attention.write_kv import write_kv
from autodeploy.custom_ops.launch import kernel
from tests.helpers import assert_as_accurate, assert_matches, deploy, gpu_references, greedy, random_tokens, save_model
from tests.smollm2_cut import save_cut
from tests.tiny import tiny_config

pytestmark = pytest.mark.gpu

SIZES = {
    "max_position_embeddings": 4096,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "vocab_size": 4096,
    "initializer_range": 0.05,
}
MODELS = {
    "full": ("llama", {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2}),
    "sliding": ("gemma3_text", {"head_dim": 256, "num_key_value_heads": 1, "sliding_window": 100}),
}
UNUSED_HEAD_SIZES = iter([40, 56])  # one for each model, since a process compiles each variant only once
PROMPTS = [random_tokens(length, length, 4096) for length in (1, 2, 45, 300, 130)]
TEXT = (
    "There was a small house at the end of the road, and in it a man who made things out of wood. "
    "Each day he went to work before the sun was up. What did he make? No one in the town could say.\n"
)


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    model_type, heads = MODELS[request.param]
    folder = tmp_path_factory.mktemp(model_type)
    return folder, save_model(folder, tiny_config(model_type, **SIZES, **heads), torch.bfloat16)


def on_gpu(folder, kv=(), **settings):
    kernel.launches.clear()
    kv_cache_config = {"max_tokens": 16384, **dict(kv)}
    defaults = {"device": "cuda", "dtype": "bfloat16", "max_seq_len": 512, "max_batch_size": 16}
    return deploy(folder, kv_cache_config=kv_cache_config, **defaults | settings)


def check(llm, model, prompts=PROMPTS, new_tokens=24, dtype=torch.bfloat16, **fields):
    results = llm.generate(prompts, greedy(new_tokens, logprobs=50, **fields), use_tqdm=False)
    assert_as_accurate(results, *gpu_references(model, dtype))
    assert kernel.launches["decode_attention"]
    assert llm.stats()["compiles_after_warmup"] == 0


def test_cold_and_warm_runs_under_cuda_graphs(checkpoint):
    folder, model = checkpoint
    with on_gpu(folder) as llm:
        warm_up = kernel.launches.copy()
        check(llm, model)
        check(llm, model)
        check(llm, model, PROMPTS[2:3])
        assert llm.stats()["prefix_hit_tokens"] == 32 + 288 + 128 + 32
        assert kernel.launches == warm_up  # every step was a replay
        check(llm, model, prompt_logprobs=50)


def test_chunked_and_preempted_runs(checkpoint):
    folder, model = checkpoint
    with on_gpu(folder, {"max_tokens": 512}, max_num_tokens=56) as llm:
        check(llm, model)
        check(llm, model, [random_tokens(20, seed, 4096) for seed in range(6)], new_tokens=200)
        assert llm.stats()["preemptions"] > 0


@pytest.mark.parametrize("graphs", [{}, None], ids=["graphs", "eager"])
def test_the_contiguous_layout(checkpoint, graphs):
    folder, model = checkpoint
    with on_gpu(folder, {"layout": "contiguous"}, cuda_graph_config=graphs) as llm:
        check(llm, model)


def test_float16(checkpoint):
    folder, model = checkpoint
    with on_gpu(folder, dtype="float16") as llm:
        check(llm, model, dtype=torch.float16)


def test_float32_takes_the_torch_path_and_says_so(checkpoint, caplog):
    folder, model = checkpoint
    with on_gpu(folder, dtype="float32") as llm:
        assert "takes the slower torch path, outside the CUDA graphs" in caplog.text
        assert_matches(llm, model, PROMPTS)


def test_trained_weights_with_their_outliers(tmp_path):
    folder = os.environ.get("AUTODEPLOY_TEST_SMOLLM2_CUT") or save_cut(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    ids = AutoTokenizer.from_pretrained(folder).encode(TEXT * 3)
    prompt = [token for token in ids if token < model.config.vocab_size]
    with on_gpu(folder) as llm:
        check(llm, model, [prompt, prompt[5:30]])
        check(llm, model, [prompt], prompt_logprobs=50)


def test_traffic_of_every_length_compiles_nothing(checkpoint):
    rng = random.Random(0)
    with on_gpu(checkpoint[0], max_seq_len=4096, max_num_tokens=3000, max_batch_size=40) as llm:
        lengths = [*range(1, 70), *range(70, 4095, 97), 4095]
        for length in lengths:
            llm.generate([random_tokens(length, length, 4096)], greedy(min(2, 4096 - length)), use_tqdm=False)
        prompts = [random_tokens(rng.choice(lengths[:-1]), seed, 4096) for seed in range(200)]
        mixed = [
            SamplingParams(max_tokens=rng.randint(1, 20), top_p=0.9, logprobs=rng.choice([None, 2])) for _ in prompts
        ]
        llm.generate(prompts, mixed, use_tqdm=False)
        assert llm.stats()["compiles_after_warmup"] == 0

        size = next(UNUSED_HEAD_SIZES)
        key = torch.zeros(1, 3, size, dtype=torch.bfloat16, device="cuda")
        zero = torch.zeros(1, dtype=torch.int32, device="cuda")
        write_kv(key, key, key.new_zeros(2, 1, 32, 3, size), zero[None], zero, zero)
        assert llm.stats()["compiles_after_warmup"] > 0


@pytest.mark.parametrize("checkpoint", ["full"], indirect=True)  # a process compiles each variant only once
def test_a_triton_respecialisation_is_counted(checkpoint):
    from tests.triton_fill import fill

    with on_gpu(checkpoint[0], cuda_graph_config=None) as llm:
        target, counts = torch.zeros(64, device="cuda"), []
        for size in (17, 19, 32):  # Triton compiles anew for a multiple of 16
            fill[(1,)](target, size)
            counts.append(llm.stats()["compiles_after_warmup"])
    assert counts == [1, 1, 2]


def test_closing_frees_the_device_memory(checkpoint):
    def after_one_life():
        with on_gpu(checkpoint[0]) as llm:
            llm.generate(PROMPTS, greedy(), use_tqdm=False)
            held = torch.cuda.memory_allocated()
        assert torch.cuda.memory_allocated() < held
        return torch.cuda.memory_allocated()

    assert after_one_life() == after_one_life()
