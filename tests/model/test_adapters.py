"""PEFT's own forward pass, with the adapter unmerged, is the reference."""

import json
import os
import shutil

import peft
import pytest
import torch
from peft import IA3Config, LoHaConfig, LoraConfig, PromptTuningConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from autodeploy import CheckpointError, ConfigError, UnsupportedModelError
from autodeploy.configs.layers import load_config
from autodeploy.model.adapters.merged_files import open_model
from autodeploy.tools.check import check
from tests.helpers import assert_matches, deploy, open_source, random_tokens, reference_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED = {"tie_word_embeddings": True}
LINEARS = {"target_modules": "all-linear"}


def train(base, config, folder, vocab_size=None):
    """Saves an adapter with random values, since most start at zero, and gives the adapted model."""
    if isinstance(base, tuple):
        base = AutoModelForCausalLM.from_pretrained(base[0], attn_implementation="eager")
    torch.manual_seed(1)
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(base, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.requires_grad_(False)


def files_of(folder, **settings):
    return open_model(str(folder), load_config(folder, None, settings), for_gpu=False)


def merged_logits(folder, tokens):
    """Of the merged files, read by transformers. Deploying each would cost a trace."""
    files = files_of(folder)
    weights = files.weights()[0].parent
    shutil.copy(files.folder / "config.json", weights)
    return reference_logits(AutoModelForCausalLM.from_pretrained(weights, attn_implementation="eager"), tokens)


@pytest.mark.parametrize(
    ("model_type", "overrides", "config", "vocab_size"),
    [
        (
            "llama",
            {},
            LoraConfig(**LINEARS, use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"up_proj": 3}),
            0,
        ),
        ("phi3", {}, LoraConfig(**LINEARS, use_dora=True), 0),
        ("gpt2", {}, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, lora_bias=True, bias="all"), 0),
        ("llama", {}, LoraConfig(target_modules=["v_proj"], init_lora_weights="pissa"), 0),
        ("llama", TIED, LoraConfig(target_modules=["embed_tokens"]), 0),
        ("llama", TIED, LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head", "norm"]), 0),
        ("llama", TIED, LoraConfig(target_modules=["v_proj"], trainable_token_indices=[5, 259]), 260),
        ("llama", {}, LoraConfig(target_modules=["lm_head"], modules_to_save=["embed_tokens"]), 260),
        ("mixtral", {}, LoraConfig(target_modules=[], target_parameters=["gate_up_proj", "down_proj"]), 0),
        ("llama", {}, IA3Config(), 0),
        ("llama", {}, LoHaConfig(target_modules=["o_proj"]), 0),
    ],
)
def test_the_merged_model_is_the_adapted_one(tiny, tmp_path, model_type, overrides, config, vocab_size):
    base = tiny(model_type, **overrides)
    adapted = train(base, config, tmp_path, vocab_size)
    tokens = [5, *random_tokens(11), (vocab_size or 256) - 1]
    expected = reference_logits(adapted, tokens)
    torch.testing.assert_close(merged_logits(tmp_path, tokens), expected, atol=1e-3, rtol=0)
    assert (expected[:-1, :256] - reference_logits(base[1], tokens[:-1])).abs().max() > 0.05


def test_an_adapter_beside_its_base_is_deployed_and_checked(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama", **TIED)[0], tmp_path / "model")
    config = LoraConfig(target_modules=["q_proj", "lm_head"], task_type="CAUSAL_LM")
    adapted = train(tiny("llama", **TIED), config, folder)
    edit(folder, base_model_name_or_path="./gone")
    llm = deploy(folder)
    assert_matches(llm, adapted, [random_tokens(9), random_tokens(3, 1)])
    assert check(llm, 9).passed


def test_a_classifier_on_a_language_model_takes_its_labels_from_its_head(tiny, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(tiny("llama")[0], num_labels=3)
    adapted = train(base, LoraConfig(**LINEARS, task_type="SEQ_CLS"), tmp_path)
    [result] = deploy(tmp_path).encode([[5, 6, 7]])
    torch.testing.assert_close(result.data, adapted(torch.tensor([[5, 6, 7]])).logits[0], atol=1e-3, rtol=0)


@pytest.fixture
def adapter(tiny, tmp_path):
    train(tiny("llama"), LoraConfig(target_modules=["v_proj"]), tmp_path / "adapter")
    return tmp_path / "adapter"


def edit(folder, **settings):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def test_a_plan_merges_nothing_and_a_changed_adapter_is_merged_again(adapter, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    assert not files_of(adapter).local_weights()
    merges = []
    for alpha in 1, 2, 3:
        edit(adapter, lora_alpha=alpha)
        merges += files_of(adapter).weights()
        assert files_of(adapter).local_weights() == merges[-1:]
        os.utime(merges[-1].parent, (alpha, alpha))
    assert [path.exists() for path in merges] == [False, True, True]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"target_modules": ["q_proj"]}, CheckpointError, r"has .*v_proj\.lora_A"),
        ({"target_modules": ["q_proj", "v_proj"]}, CheckpointError, r"lacks .*q_proj\.lora_A"),
        ({"r": 3}, UnsupportedModelError, "size mismatch"),
        ({"use_new_trick": True}, UnsupportedModelError, "use_new_trick"),
        ({"alora_invocation_tokens": [1]}, UnsupportedModelError, "alora_invocation_tokens, so it cannot be merged"),
        ({"task_type": "TOKEN_CLS"}, UnsupportedModelError, "TOKEN_CLS"),
        ({"base_model_name_or_path": "./gone"}, CheckpointError, r"adapter for \./gone.*set base_model"),
    ],
)
def test_what_would_be_dropped_is_refused(adapter, settings, error, message):
    edit(adapter, **settings)
    with pytest.raises(error, match=message):
        files_of(adapter).weights()


def test_a_learned_prompt_is_refused(tiny, tmp_path):
    train(tiny("llama"), PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), tmp_path)
    with pytest.raises(UnsupportedModelError, match="num_virtual_tokens, so it cannot be merged"):
        files_of(tmp_path)


def test_another_base_may_be_named_and_its_stray_tensors_are_still_refused(adapter, tiny, tmp_path):
    base = shutil.copytree(tiny("llama")[0], tmp_path / "moved")
    stray = {"model.norm.bias": torch.ones(64)}
    save_file(load_file(tiny("llama")[0] / "model.safetensors") | stray, base / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"model\.norm\.bias"):
        open_source(adapter, base_model=base).weights([])
    with pytest.raises(ConfigError, match="base_model is for a PEFT adapter"):
        files_of(base, base_model=base)
