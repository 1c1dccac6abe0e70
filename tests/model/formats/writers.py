"""Small quantised checkpoints, written by their formats' own libraries."""

import json
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.helpers import save_tiny


def write_compressed(folder, model_type, scheme, ignore=("lm_head",), sizes=None, **weights):
    pytest.importorskip("compressed_tensors")
    from benchmarks.write_quantized import preset, write

    model = save_tiny(folder, model_type, num_hidden_layers=2, **(sizes or {}))
    write(model, folder, [preset(scheme, **weights)], ignore)


def write_blocks(folder, model_type, skipped=("lm_head",), block=(8, 16), sizes=None, **options):
    """As Qwen and DeepSeek publish theirs, with each expert apart."""
    save_tiny(folder, model_type, num_hidden_layers=2, **(sizes or {}))
    config = FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=list(skipped), **options)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    stored = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        kept = any(part in key for part in (*skipped, "embed_tokens", ".gate."))
        stored |= {key: tensor} if kept else quantizer.convert({key: tensor})
    save_tensors(folder, stored)
    set_quantization(folder, config.to_dict())


def save_tensors(folder, tensors):
    """The old file may still be mapped, so it is replaced and not overwritten."""
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def set_quantization(folder, quantization):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))
