"""Write random LoRA adapters on every linear layer of a model, for `run_peer.py --adapters`. Only its config is read.

python benchmarks/write_adapters.py tests/models/llama-3.1-8b adapters/
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM


def write(model: str, folder: Path, count: int, rank: int) -> None:
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    linears = {name: each for name, each in skeleton.named_modules() if isinstance(each, torch.nn.Linear)}
    linears = {name: each for name, each in linears.items() if each is not skeleton.get_output_embeddings()}
    targets = sorted({name.rpartition(".")[2] for name in linears})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "target_modules": targets}
    torch.manual_seed(0)
    for number in range(count):
        tensors = {}
        for name, linear in linears.items():
            for part, shape in ("lora_A", (rank, linear.in_features)), ("lora_B", (linear.out_features, rank)):
                tensors[f"base_model.model.{name}.{part}.weight"] = (0.02 * torch.randn(shape)).bfloat16()
        own = folder / f"adapter-{number}"
        own.mkdir(parents=True, exist_ok=True)
        save_file(tensors, own / "adapter_model.safetensors")
        (own / "adapter_config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    write(**vars(parser.parse_args()))
