"""Build small checkpoints, and compare what we compute with eager transformers."""

import torch
from transformers import AutoModelForCausalLM

from autodeploy.compiler import compile_program
from autodeploy.configs.layers import load_config
from autodeploy.model.load import load
from autodeploy.model.source import Source
from tests.tiny import tiny_config

DENSE_TYPES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt_neox", "olmo2", "gpt2"]


def save_model(folder, config, dtype=torch.float32):
    """Save a seeded random model and return it. Norms and biases are random too, so that dropping one shows."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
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


def compiled(folder, **settings):
    """The Source and the Program of a checkpoint, on the CPU unless the settings name a device."""
    config = load_config(str(folder), None, {"device": "cpu", "max_seq_len": 64, **settings})
    source = Source(str(folder), config, torch.device(config.device))
    return source, compile_program(source, config, torch.device(config.device), config.max_seq_len)


@torch.no_grad()
def run_program(source, program, tokens):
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
        shape = 2, blocks + 1, program.tokens_per_block, spec.kv_heads, spec.head_dim
        inputs[name] = torch.zeros(shape, dtype=program.dtype, device=device)
    names = [node.target for node in program.graph.find_nodes(op="get_attr")]
    module = load(program.graph, source.weights(names))
    return module(*(inputs[node.target] for node in module.graph.find_nodes(op="placeholder"))).float().cpu()
