import gc
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig
from safetensors.torch import load_file, save_file

from autodeploy import CheckpointError, LoRARequest, RequestError, UnsupportedModelError
from tests.helpers import deploy, greedy, reference_logits
from tests.lora.adapters import adapters, assert_each_matches
from tests.model.test_adapters import LINEARS, TIED, edit, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SMALL = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 24, "kv_cache_config": {"tokens_per_block": 16}}
PATTERNS = {"rank_pattern": {"q_proj": 20, r"1\.mlp\..*": 2}, "alpha_pattern": {"up_proj": 3}}
EXPERTS = {"target_modules": ["o_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
A_KEY = "base_model.model.model.layers.0.self_attn.v_proj.lora_A.weight"


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("llama", **TIED)


@pytest.fixture(scope="module")
def llm(base):
    return deploy(base[0], max_cpu_loras=2, **SMALL)


@pytest.fixture
def folder(base, tmp_path):
    train(base, LoraConfig(target_modules=["v_proj"]), tmp_path)
    return tmp_path


def generate(llm, folder):
    return llm.generate([5, 6], greedy(1), False, lora_request=LoRARequest("a", 1, folder))


def test_more_adapters_than_slots_share_a_batch_with_the_base(llm, base, tmp_path):
    pairs = adapters(
        base,
        tmp_path,
        LoraConfig(**LINEARS, **PATTERNS, use_rslora=True),
        LoraConfig(target_modules=["k_proj", "up_proj", "embed_tokens", "lm_head"], use_dora=True),
        LoraConfig(target_modules=["down_proj", "v_proj"], layers_to_transform=[1], lora_bias=True),
        LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True),
        LoraConfig(target_modules=["lm_head"]),
        LoraConfig(target_modules=[], target_parameters=["o_proj.weight"]),
    )
    results = assert_each_matches(llm, pairs)
    assert len({repr(result.outputs[0].logprobs) for result in results}) == len(pairs)
    cached = assert_each_matches(llm, pairs[::-1], prompt_logprobs=None)
    assert {result.num_cached_tokens for result in cached} == {16}


@pytest.mark.parametrize(
    ("model_type", "overrides", "configs"),
    [
        ("phi3", {}, [LoraConfig(**LINEARS, use_dora=True), LoraConfig(target_modules=["qkv_proj"])]),
        (
            "gpt2",
            {"vocab_size": 259},
            [
                LoraConfig(**LINEARS, fan_in_fan_out=True, use_dora=True, bias="lora_only"),
                LoraConfig(target_modules=["c_attn", "wpe", "lm_head"], lora_alpha=2),
            ],
        ),
        ("mixtral", {}, [LoraConfig(**EXPERTS, r=3), LoraConfig(target_modules=[], target_parameters=["down_proj"])]),
    ],
)
def test_other_architectures(tiny, tmp_path, model_type, overrides, configs):
    base = tiny(model_type, **overrides)
    assert_each_matches(deploy(base[0], **SMALL), adapters(base, tmp_path, *configs))


def test_contents_key_the_cache_and_names_do_not(llm, base, tmp_path):
    [first, second, _] = adapters(base, tmp_path, LoraConfig(**LINEARS, r=4), LoraConfig(**LINEARS, r=5))
    assert_each_matches(llm, [first])
    copy = LoRARequest("copy", 7, shutil.copytree(tmp_path / "0", tmp_path / "copy"))
    assert assert_each_matches(llm, [(copy, first[1])], prompt_logprobs=None)[0].num_cached_tokens == 16
    shutil.copytree(tmp_path / "1", tmp_path / "0", dirs_exist_ok=True)
    assert assert_each_matches(llm, [(first[0], second[1])], prompt_logprobs=None)[0].num_cached_tokens == 0
    gc.collect()
    assert_each_matches(llm, [(None, base[1])])
    assert llm.stats()["loaded_adapters"] == 2


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"alora_invocation_tokens": [1]}, UnsupportedModelError, "has alora_invocation_tokens"),
        ({"modules_to_save": ["norm"]}, UnsupportedModelError, "has modules_to_save"),
        ({"init_lora_weights": "pissa"}, UnsupportedModelError, "has init_lora_weights pissa"),
        ({"an_option_of_tomorrow": 1}, UnsupportedModelError, "has an_option_of_tomorrow"),
        ({"target_modules": ["q_proj"]}, CheckpointError, r"v_proj\.lora_A.*does not target"),
        ({"target_modules": ["q_proj", "v_proj"]}, CheckpointError, r"lacks .*q_proj"),
        ({"use_dora": True}, CheckpointError, "lacks .*lora_magnitude_vector"),
        ({"r": 4}, CheckpointError, r"lora_B\.weight of \[\d+, 8\]"),
        ({"lora_alpha": "8"}, CheckpointError, "has lora_alpha '8'"),
        ({"target_modules": "("}, CheckpointError, "faulty"),
    ],
)
def test_an_option_is_applied_or_refused(llm, folder, settings, error, message):
    edit(folder, **settings)
    with pytest.raises(error, match=message):
        generate(llm, folder)


@pytest.mark.parametrize(
    ("key", "tensor", "error", "message"),
    [
        (A_KEY.replace("0", "9"), torch.ones(8, 64), CheckpointError, r"layers\.9.*no place"),
        (A_KEY.replace("lora_A", "ia3"), torch.ones(8), CheckpointError, r"v_proj\.ia3"),
        (A_KEY.replace(".weight", ".extra"), torch.ones(8), UnsupportedModelError, r"lora_A\.extra"),
        ("base_model.model.lm_head.weight", torch.ones(256, 64), UnsupportedModelError, "lm_head.weight, which repl"),
        (A_KEY, torch.full((8, 64), torch.nan), CheckpointError, "NaN"),
    ],
)
def test_a_tensor_is_applied_or_refused(llm, folder, key, tensor, error, message):
    file = folder / "adapter_model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items()} | {key: tensor}, file)
    with pytest.raises(error, match=message):
        generate(llm, folder)


def test_what_does_not_fit_says_what_to_set(llm, base, tmp_path):
    [(high, _), (ia3, _), _] = adapters(base, tmp_path, LoraConfig(target_modules=["v_proj"], r=25), IA3Config())
    with pytest.raises(UnsupportedModelError, match="Set max_lora_rank to 25"):
        generate(llm, high.lora_path)
    with pytest.raises(UnsupportedModelError, match=r"peft_type IA3.*as the model"):
        generate(llm, ia3.lora_path)
    with pytest.raises(CheckpointError, match=r"no adapter_config\.json"):
        generate(llm, base[0])
    with pytest.raises(RequestError, match="no adapter 'a'"):
        generate(llm, "")
    with pytest.raises(RequestError, match="2 prompts have 1 LoRARequests"):
        llm.generate([[5], [6]], lora_request=[None])


def test_adapters_follow_new_weights_or_are_refused(llm, base, tmp_path):
    """It comes last, since the shared model then refuses DoRA for good."""
    [plain, dora, _] = adapters(base, tmp_path, LoraConfig(**LINEARS), LoraConfig(**LINEARS, use_dora=True))
    assert_each_matches(llm, [plain, dora])
    before = reference_logits(plain[1], [5, 6])
    plain[1].get_base_model().model.norm.weight.mul_(1.5)
    assert not torch.allclose(before, reference_logits(plain[1], [5, 6]))
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(
        (name, each * (1.5 if name == "model.norm.weight" else 1)) for name, each in base[1].named_parameters()
    )
    assert_each_matches(llm, [plain])
    with pytest.raises(RequestError, match="update_weights has replaced"):
        generate(llm, dora[0].lora_path)
