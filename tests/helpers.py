"""Build small checkpoints, and compare what we compute with eager transformers."""

import copy

import torch
from transformers import AutoModelForCausalLM

from autodeploy import LLM, SamplingParams
from autodeploy.compiler.compiler import compile_program
from autodeploy.configs.layers import load_config
from autodeploy.model.load import load
from autodeploy.model.source import Source
from autodeploy.tools.check import reported
from tests.tiny import tiny_config

DENSE_TYPES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt_neox", "olmo2", "gpt2"]


def save_model(folder, config, dtype=torch.float32, auto_class=AutoModelForCausalLM):
    """Save a seeded random model and return it. Norms and biases are random too, so that dropping one shows."""
    torch.manual_seed(0)
    model = auto_class.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    model.eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
        parameter.copy_(parameter.to(dtype))
    model.save_pretrained(folder)
    return model


def save_tiny(folder, model_type, **overrides):
    """At the usual initializer_range of 0.02, a dropped softcap would move the logits by only 2e-7."""
    return save_model(folder, tiny_config(model_type, **{"initializer_range": 0.2, **overrides}))


def random_tokens(count, seed=0, vocab_size=256):
    return torch.randint(3, vocab_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def reference_logits(model, tokens):
    return model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0].float().cpu()


def open_source(folder, **settings):
    config = load_config(str(folder), None, {"device": "cpu", **settings})
    return Source(str(folder), config, torch.device(config.device))


def compiled(folder, **settings):
    """The Source and the Program of a checkpoint, on the CPU unless the settings name a device."""
    config = load_config(str(folder), None, {"device": "cpu", "max_seq_len": 64, **settings})
    source = Source(str(folder), config, torch.device(config.device))
    return source, compile_program(source, config, torch.device(config.device), config.max_seq_len)


@torch.no_grad()
def run_program(source, program, tokens, more_inputs=lambda module: {}):
    """Every token's logits from one prefill of one sequence, without the engine."""
    count, device = len(tokens), program.device
    blocks = -(-program.max_seq_len // program.tokens_per_block)
    integers = {
        "tokens": tokens,
        "positions": range(count),
        "logit_rows": range(count),
        "slots": [0] * count,
        "decodes": [[0, 0, 0, 0]],
        "prefills": [[0, 0, count, count]],
        **{table: [range(1, blocks + 1)] for table in program.tables},
    }
    inputs = {name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in integers.items()}
    for name, spec in program.caches.items():
        inputs[name] = torch.zeros(
            spec.shape(blocks + 1, program.tokens_per_block), dtype=getattr(torch, spec.dtype), device=device
        )
    names = [node.target for node in program.graph.find_nodes(op="get_attr")]
    module = load(program.graph, source.weights(names))
    inputs |= more_inputs(module)
    return module(*(inputs[node.target] for node in module.graph.find_nodes(op="placeholder"))).float().cpu()


def deploy(folder, **settings):
    """An LLM for token ids, on the CPU unless the settings name a device."""
    return LLM(folder, **{"device": "cpu", "skip_tokenizer_init": True, "max_seq_len": 64, **settings})


def greedy(max_tokens=8, **fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, **fields})


def all_logprobs(model, result):
    """What transformers gives for the same tokens, in one uncached pass."""
    return reference_logits(model, result.prompt_token_ids + result.outputs[0].token_ids[:-1]).log_softmax(-1)


def assert_matches(llm, model, prompts, new_tokens=8, score_prompts=True):
    """Generate from all prompts at once: log-probabilities within 1e-3 of transformers', and the same tokens."""
    params = greedy(new_tokens, logprobs=5, prompt_logprobs=5 if score_prompts else None)
    results = llm.generate(prompts, params, use_tqdm=False)
    for result in results:
        expected, (rows, tokens, values) = all_logprobs(model, result), reported(result)
        assert len(rows.unique()) == (len(expected) if score_prompts else new_tokens)
        torch.testing.assert_close(values, expected[rows, tokens], atol=1e-3, rtol=0)
        assert result.outputs[0].token_ids == expected[-new_tokens:].argmax(-1).tolist()
    return results


def half_precision_errors(results, precise, half):
    """Root mean square errors against the float32 model: of our results, and of the half-precision model."""
    ours, theirs = [], []
    for result in results:
        rows, tokens, values = reported(result)
        exact = all_logprobs(precise, result)[rows, tokens]
        ours.append(values - exact)
        theirs.append(all_logprobs(half, result)[rows, tokens] - exact)
    return [torch.cat(errors).square().mean().sqrt().item() for errors in (ours, theirs)]


def assert_as_accurate(results, precise, half):
    ours, theirs = half_precision_errors(results, precise, half)
    print(f"error against float32: ours {ours:.5f}, transformers' {theirs:.5f}, ratio {ours / theirs:.2f}")
    assert ours <= 1.5 * theirs


def gpu_references(model, dtype=torch.bfloat16):
    """Copies of a float32 model on the GPU: as it is, and with half-precision parameters as from_pretrained gives."""
    precise = model if model.device.type == "cuda" else copy.deepcopy(model).cuda()
    halves = {id(p): torch.nn.Parameter(p.to(dtype), requires_grad=False) for p in precise.parameters()}
    return precise, copy.deepcopy(precise, halves)
