"""Every model in configs/models.yaml against transformers, through prefill and cached decode."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from autodeploy import LLM
from autodeploy.configs import registry
from autodeploy.custom_ops import kernel
from tests.helpers import assert_as_accurate, assert_matches, gpu_references, greedy, random_tokens, save_model

MODELS = Path(__file__).with_name("models")
TEXTS = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return n\n", "Hi"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def label(entry):
    return f"{entry.name}-{'random' if entry.test.random_weights else 'real'}-weights"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("entry", registry.entries(), ids=label)
def test_autodeploy_from_registry(entry, device, tmp_path):
    {"cpu": in_float32, "cuda": in_bfloat16}[device](entry, tmp_path)


def files(entry):
    return [registry.FOLDER / name for name in entry.yaml_extra]


def in_float32(entry, folder):
    if entry.test.random_weights:
        model = save_model(folder, shrunk(MODELS / entry.test.random_weights))
        settings = {"skip_tokenizer_init": True, "max_seq_len": 1024, **entry.test.settings}
        llm, prompts = LLM(folder, files(entry), device="cpu", **settings), [random_tokens(n, n) for n in (1, 9, 70)]
    else:
        model = AutoModelForCausalLM.from_pretrained(entry.name, dtype=torch.float32, attn_implementation="eager")
        llm, prompts = LLM(entry.name, device="cpu", **entry.test.settings), TEXTS
    with llm:
        assert_matches(llm, model, prompts)
        assert_matches(llm, model, prompts[1:2])


def shrunk(folder):
    """The same heads, windows and layer pattern, with fewer layers, a narrow MLP and a small vocabulary."""
    stored = json.loads((folder / "config.json").read_text())
    sizes = {"num_hidden_layers": stored.get("sliding_window_pattern", 2), "intermediate_size": 256, "vocab_size": 256}
    return AutoConfig.for_model(**stored | sizes | {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.05})


def in_bfloat16(entry, _):
    """At full size. Our error against float32 may be at most 1.5 times that of transformers' own bfloat16."""
    settings = {
        "dtype": "bfloat16",
        "kv_cache_config": {"max_tokens": 8192},
        "max_seq_len": 1024,
        **entry.test.settings,
    }
    kernel.launches.clear()
    if entry.test.random_weights:
        folder = MODELS / entry.test.random_weights
        llm = LLM(folder, files(entry), load_format="dummy", skip_tokenizer_init=True, **settings)
        with torch.device("cuda"):
            config = AutoConfig.from_pretrained(folder)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
        read = llm._deployment.plan.source.weights([])
        for name, parameter in model.eval().requires_grad_(False).named_parameters():
            parameter.copy_(read(name))
        prompts = [random_tokens(n, n, llm.vocab_size) for n in (1, 37, min(llm.max_seq_len - 24, 700))]
    else:
        llm, prompts = LLM(entry.name, **settings), TEXTS
        model = AutoModelForCausalLM.from_pretrained(entry.name, dtype=torch.float32, attn_implementation="eager")
    with llm:
        prefill = llm.generate(prompts, greedy(1, logprobs=50, prompt_logprobs=50), use_tqdm=False)
        decode = llm.generate(prompts, greedy(24, logprobs=50), use_tqdm=False)
        assert llm.stats()["compiles_after_warmup"] == 0
    assert kernel.launches["decode_attention"]
    assert any(name.startswith("prefill_attention") for name in kernel.launches)
    references = gpu_references(model)
    assert_as_accurate(prefill, *references)
    assert_as_accurate(decode, *references)
