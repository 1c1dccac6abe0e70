"""kv_cache_config.dtype: fp8 through the whole engine, against transformers with its keys and values rounded."""

import copy

import pytest
import torch
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

from tests.helpers import assert_matches, deploy, random_tokens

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


@pytest.mark.parametrize(
    ("model_type", "kv", "transforms"),
    [("llama", {"tokens_per_block": 4}, {}), ("qwen3", {"layout": "contiguous"}, {"fuse_rope": {"enabled": False}})],
)
def test_only_keys_and_values_are_rounded(tiny, model_type, kv, transforms):
    folder, model = tiny(model_type)
    llm = deploy(folder, kv_cache_config=FP8 | kv, transforms=transforms, max_num_tokens=8)
    assert_matches(llm, with_rounded_cache(model), [random_tokens(20), random_tokens(3)])
    [pool], config = llm.stats()["kv_pools"], model.config
    assert pool["bytes_per_token"] == 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
