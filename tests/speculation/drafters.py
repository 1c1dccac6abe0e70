"""Tiny drafters with random weights, saved as their authors publish them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.helpers import save_tiny
from tests.tiny import tiny_config

VOCAB = 12  # So few tokens that a random drafter is often right.
WIDTH = 64
TAPS = [1, 2, 3]
BLOCK = 4
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": VOCAB - 3}


def random_matrix(*shape):
    return 0.2 * torch.randn(shape)


def random_norm(width=WIDTH):
    return 1 + 0.2 * torch.randn(width)


def _decoder(model_type, **overrides):
    """A config and the tensors of its decoder, without an embedding."""
    torch.manual_seed(1)
    config = tiny_config(model_type, **{"vocab_size": VOCAB, "initializer_range": 0.2, **overrides})
    tensors = AutoModelForCausalLM.from_config(config).model.state_dict()
    del tensors["embed_tokens.weight"]
    return config, {name: random_norm(len(each)) if each.ndim == 1 else each for name, each in tensors.items()}


def _save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def save_eagle3(folder, layers=1, sizes=None, **options):
    config, tensors = _decoder("llama", num_hidden_layers=layers, **sizes or {})
    width, vocab = config.hidden_size, config.vocab_size
    for name in "q_proj", "k_proj", "v_proj":
        key = f"layers.0.self_attn.{name}.weight"
        tensors[key] = random_matrix(len(tensors[key]), 2 * width) / 2
    offsets = torch.tensor([0] * 4 + [1] * 3 + [2] * (vocab - 9))
    tensors |= {
        "layers.0.hidden_norm.weight": random_norm(width),
        "fc.weight": random_matrix(width, 3 * width) / 4,
        "lm_head.weight": random_matrix(len(offsets), width),
        "d2t": offsets,
        "t2d": torch.zeros(vocab, dtype=torch.bool).index_fill(0, torch.arange(len(offsets)) + offsets, True),
    }
    if options.get("fc_norm"):
        tensors |= {f"fc_norm.{number}.weight": random_norm(width) for number in range(3)}
    if layers == 1:
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    own = {"draft_vocab_size": len(offsets), "eagle_aux_hidden_state_layer_ids": TAPS, **options}
    return _save(folder, config.to_dict() | {"architectures": ["LlamaForCausalLMEagle3"], **own}, tensors)


def save_block_drafter(folder, markov_head_type=None, sizes=None):
    """DFlash, or with a Markov head DSpark."""
    config, tensors = _decoder("qwen3", num_hidden_layers=2, layer_types=["full_attention"] * 2, **sizes or {})
    width, vocab = config.hidden_size, config.vocab_size
    tensors |= {"fc.weight": random_matrix(width, 3 * width) / 4, "hidden_norm.weight": random_norm(width)}
    own = {"target_layer_ids": [tap - 1 for tap in TAPS], "mask_token_id": vocab - 1}
    if not markov_head_type:
        return _save(folder, config.to_dict() | {"block_size": BLOCK, "dflash_config": own}, tensors)
    rank = 16
    tensors |= {
        "embed_tokens.weight": random_matrix(vocab, width),
        "lm_head.weight": random_matrix(vocab, width),
        "markov_head.markov_w1.weight": random_matrix(vocab, rank) * 3,
        "markov_head.markov_w2.weight": random_matrix(vocab, rank),
        "confidence_head.proj.weight": random_matrix(1, width + rank),
        "confidence_head.proj.bias": torch.zeros(1),
    }
    if markov_head_type == "gated":
        tensors["markov_head.gate_proj.weight"] = random_matrix(rank, width + rank)
        tensors["markov_head.gate_proj.bias"] = torch.randn(rank)
    own |= {"block_size": BLOCK, "markov_rank": rank, "markov_head_type": markov_head_type}
    return _save(folder, config.to_dict() | own, tensors)


def save_dflash2(folder, sizes=None):
    save_block_drafter(folder, sizes=sizes)
    config = json.loads((folder / "config.json").read_text())
    width, vocab = config["hidden_size"], config["vocab_size"]
    # A random drafter is right only if most tokens are among its candidates.
    config["dflash_config"] |= DFLASH2 | {"selector_top_k": vocab - 3}
    taps, group, rank, _ = DFLASH2.values()
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in (f"layers.{layer}.{sublayer}_conv" for layer in range(2) for sublayer in ("attention", "mlp")):
        tensors[f"{name}.base_kernel"] = 0.3 + random_matrix(2, taps, width)
        tensors[f"{name}.kernel_projection.weight"] = random_matrix(2 * taps * width // group, width) / 8
    tensors["candidate_selector.hidden_projection.weight"] = random_matrix(rank, width)
    tensors["candidate_selector.predecessor_codebook"] = random_matrix(vocab, rank) * 3
    tensors["candidate_selector.successor_codebook"] = random_matrix(vocab, rank)
    return _save(folder, config, tensors)


def save_with_mtp(folder, model_type, under_mtp, **overrides):
    """A target whose checkpoint also has a head: under `mtp` as Qwen's, or as one more layer as DeepSeek's."""
    count = "mtp_num_hidden_layers" if under_mtp else "num_nextn_predict_layers"
    model = save_tiny(folder, model_type, **{"vocab_size": VOCAB, **overrides})
    config = json.loads((folder / "config.json").read_text()) | {count: 1}
    tensors = load_file(folder / "model.safetensors")
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    prefix = "mtp." if under_mtp else f"model.layers.{layers}."
    last = f"model.layers.{layers - 1}."
    for name in [name for name in tensors if name.startswith(last)]:
        own = prefix + "layers.0." * under_mtp + name.removeprefix(last)
        tensors[own] = tensors[name] + 0.05 * torch.randn_like(tensors[name])
    norms = (
        ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"] if under_mtp else ["enorm", "hnorm", "shared_head.norm"]
    )
    tensors |= {f"{prefix}{name}.weight": random_norm(width) for name in norms}
    tensors[prefix + ("fc.weight" if under_mtp else "eh_proj.weight")] = random_matrix(width, 2 * width) / 2
    _save(folder, config, tensors)
    return model
