import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from benchmarks.write_weights import save_by_layer
from tests.tiny import tiny_config


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("model_type", ["gemma3_text", "deepseek_v2", "qwen3_moe", "qwen3_next"])
def test_the_checkpoint_is_that_of_save_pretrained(model_type, tmp_path):
    model = AutoModelForCausalLM.from_config(tiny_config(model_type))
    model.save_pretrained(tmp_path / "theirs")
    save_by_layer(model, tmp_path / "ours")
    torch.testing.assert_close(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"), rtol=0, atol=0)
