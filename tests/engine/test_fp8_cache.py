"""kv_cache_config.dtype: fp8 through the whole engine, against transformers with its keys and values rounded."""

import copy

import pytest
import torch
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.launch import kernel
from autodeploy.tools.check import reported
from tests.engine.test_gpu import MODELS, PROMPTS, SIZES, on_gpu
from tests.helpers import all_logprobs, assert_as_accurate, deploy, gpu_references, greedy, random_tokens, save_model
from tests.tiny import tiny_config

FP8 = {"dtype": "fp8"}


def rounded(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)


def attend_to_rounded(module, query, key, value, *args, **kwargs):
    return eager_attention_forward(module, query, rounded(key), rounded(value), *args, **kwargs)


def with_rounded_cache(model):
    AttentionInterface.register("rounded", attend_to_rounded)
    AttentionMaskInterface.register("rounded", eager_mask)
    model = copy.deepcopy(model)
    model.config._attn_implementation = "rounded"
    return model


def errors(result, model):
    rows, tokens, values = reported(result)
    return (values - all_logprobs(model, result)[rows, tokens]).abs()


@pytest.mark.parametrize(
    ("model_type", "kv", "transforms"),
    [("llama", {"tokens_per_block": 4}, {}), ("qwen3", {"layout": "contiguous"}, {"fuse_rope": {"enabled": False}})],
)
def test_only_keys_and_values_are_rounded(tiny, model_type, kv, transforms):
    folder, model = tiny(model_type)
    llm = deploy(folder, kv_cache_config=FP8 | kv, transforms=transforms, max_num_tokens=8)
    prompts = [random_tokens(length, length) for length in range(1, 13)]
    results = llm.generate(prompts, greedy(4, logprobs=5, prompt_logprobs=5), use_tqdm=False)
    # A value on the edge between two FP8 numbers may go either way, and that changes the rest of its sequence.
    emulated = with_rounded_cache(model)
    assert sum(errors(result, emulated).max() < 1e-3 for result in results) >= 10
    assert all(errors(result, model).max() > 1e-2 for result in results)


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_the_same_memory_holds_twice_the_tokens(tiny, model_type):
    def pool(dtype):
        folder, kv = str(tiny(model_type)[0]), {"dtype": dtype}
        config = load_config(folder, None, {"dtype": "bfloat16", "kv_cache_config": kv})
        # The two caches take different kernels, whose scratch memory differs. Each gets 2 GiB on top of that.
        working = plan(folder, config, 4 << 30).working_bytes
        [found] = plan(folder, config, working + (2 << 30)).pools
        return found

    half, fp8 = pool("auto"), pool("fp8")
    assert half["bytes_per_token"] == 2 * fp8["bytes_per_token"]
    assert fp8["tokens"] == pytest.approx(2 * half["tokens"], rel=1e-3)
    assert fp8["bytes"] == pytest.approx(half["bytes"], rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "layout"), [("full", "contiguous"), ("sliding", "paged")])
def test_on_the_gpu(tmp_path, name, layout):
    model_type, heads = MODELS[name]
    model = save_model(tmp_path, tiny_config(model_type, **SIZES, **heads), torch.bfloat16)
    with on_gpu(tmp_path, FP8 | {"layout": layout}, max_num_tokens=200) as llm:
        warm_up = kernel.launches.copy()
        results = llm.generate(PROMPTS, greedy(24, logprobs=50), use_tqdm=False)
        assert warm_up["decode_attention"] and kernel.launches == warm_up  # every step was a replay
    assert_as_accurate(results, *gpu_references(with_rounded_cache(model)))
