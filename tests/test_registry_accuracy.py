"""Every model in configs/models.yaml against its usual library."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from autodeploy import LLM
from autodeploy.configs import registry
from autodeploy.custom_ops.launch import kernel
from tests.helpers import assert_as_accurate, assert_matches, gpu_references, greedy, random_tokens, save_model

MODELS = Path(__file__).with_name("models")
TEXTS = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return n\n", "Hi"]
# What a CPU keeps of a large model, beside its heads, windows and layer pattern.
SMALL = {"intermediate_size": 256, "moe_intermediate_size": 64, "num_experts": 16, "n_routed_experts": 16}


def cases():
    for entry in registry.entries():
        label = f"{entry.name}-{'random' if entry.test.random_weights else 'real'}-weights"
        if entry.test.task == "generate":
            yield pytest.param(entry, generates_in_float32, id=f"{label}-cpu")
            yield pytest.param(entry, generates_in_bfloat16, id=f"{label}-cuda", marks=pytest.mark.gpu)
        else:
            yield pytest.param(entry, encodes_in_float32, id=f"{label}-cpu")


def files(entry):
    return [registry.FOLDER / name for name in entry.yaml_extra]


def generates_in_float32(entry, folder):
    """Through prefill and cached decode, batched and alone."""
    if entry.test.random_weights:
        model = save_model(folder, shrunk(MODELS / entry.test.random_weights))
        settings = {"skip_tokenizer_init": True, "max_seq_len": 1024, **entry.test.settings, "model_kwargs": {}}
        llm, prompts = LLM(folder, files(entry), device="cpu", **settings), [random_tokens(n, n) for n in (1, 9, 70)]
    else:
        model = AutoModelForCausalLM.from_pretrained(entry.name, dtype=torch.float32, attn_implementation="eager")
        llm, prompts = LLM(entry.name, device="cpu", **entry.test.settings), TEXTS
    with llm:
        assert_matches(llm, model, prompts)
        assert_matches(llm, model, prompts[1:2])


def shrunk(folder):
    stored = json.loads((folder / "config.json").read_text())
    layers = stored.get("sliding_window_pattern") or stored.get("full_attention_interval") or 2
    sizes = {key: size for key, size in SMALL.items() if key in stored} | {"num_hidden_layers": layers}
    tokens = {"vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(**stored | sizes | tokens | {"initializer_range": 0.05})


def generates_in_bfloat16(entry, _):
    """At full width. Our error against float32 may be at most 1.5 times that of transformers' own bfloat16."""
    settings = {"dtype": "bfloat16", "kv_cache_config": {"max_tokens": 8192}, "max_seq_len": 1024, "max_batch_size": 16}
    settings |= entry.test.settings
    kernel.launches.clear()
    if entry.test.random_weights:
        folder = MODELS / entry.test.random_weights
        llm = LLM(folder, files(entry), load_format="dummy", skip_tokenizer_init=True, **settings)
        prompts = [random_tokens(n, n, llm.vocab_size) for n in (1, 37, min(llm.max_seq_len - 100, 700))]
    else:
        llm, prompts = LLM(entry.name, **settings), TEXTS
    with llm:
        prefill = llm.generate(prompts, greedy(1, logprobs=50, prompt_logprobs=50), use_tqdm=False)
        decode = llm.generate(prompts, greedy(100, logprobs=50), use_tqdm=False)
        assert llm.stats()["compiles_after_warmup"] == 0
        source = llm._deployment.plan.source
    assert kernel.launches["decode_attention"]
    assert any(name.startswith("prefill_attention") for name in kernel.launches)
    references = gpu_references(source.reference(torch.float32))
    assert_as_accurate(prefill, *references)
    assert_as_accurate(decode, *references)


@torch.no_grad()
def encodes_in_float32(entry, _):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = [*TEXTS, "Paris is known for its museums. " * 120]  # past every length limit
    with LLM(entry.name, device="cpu", **entry.test.settings) as llm:
        if entry.test.task == "rerank":
            ours = torch.tensor(llm.score(TEXTS[0], texts, truncate_prompt_tokens=-1))
        else:
            ours = torch.stack([result.data for result in llm.encode(texts, truncate_prompt_tokens=-1)])
    if entry.test.task == "embed":
        theirs = SentenceTransformer(entry.name, device="cpu").encode(texts, convert_to_tensor=True)
    elif entry.test.task == "rerank":
        theirs = CrossEncoder(entry.name, device="cpu").predict([(TEXTS[0], t) for t in texts], convert_to_tensor=True)
    else:
        inputs = AutoTokenizer.from_pretrained(entry.name)(texts, padding=True, truncation=True, return_tensors="pt")
        theirs = AutoModelForSequenceClassification.from_pretrained(entry.name)(**inputs).logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("entry", "compare"), list(cases()))
def test_autodeploy_from_registry(entry, compare, tmp_path):
    compare(entry, tmp_path)
