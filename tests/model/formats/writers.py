"""Small quantised checkpoints, written by their formats' own libraries."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.helpers import save_tiny


def write_compressed(folder, model_type, scheme, ignore=("lm_head",), sizes=None, **weights):
    pytest.importorskip("compressed_tensors")
    from benchmarks.compressed_checkpoint import preset, write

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


# Each function below quantises one matrix [outputs, inputs]. It gives the tensors to store, by the endings of their
# keys, and the weight that the format's own library makes of those.


def by_compressed_tensors(weight, scheme, **settings):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization

    from benchmarks.compressed_checkpoint import preset, set_scales

    linear = _linear(weight)
    initialize_module_for_quantization(linear, preset(scheme, **settings))
    set_scales(linear)
    compress_module(linear)
    stored = {key: tensor.clone() for key, tensor in linear.state_dict().items()}
    decompress_module(linear)
    return stored, linear.weight.float()


def compressed_config(*schemes, ignore=("lm_head", "re:.*gate$")):
    groups = {f"group_{number}": scheme.model_dump(mode="json") for number, scheme in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


def by_auto_round(weight, method, bits, group, symmetric):
    pytest.importorskip("auto_round")
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    outputs, inputs = weight.shape
    group = inputs if group == -1 else group
    scales = (weight.unflatten(1, (-1, group)).abs().amax(-1) / (2 ** (bits - 1) - 3)).half().float()
    zeros = 2 ** (bits - 1) + (0 if symmetric else 1) * torch.randint(-2, 3, scales.shape).float()
    if method == "awq":
        layer = WQLinear_GEMM.from_linear(_linear(weight), bits, group, scales=scales.T, zeros=zeros.T, device="cpu")
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), bits, group).T
    layer = QuantLinear(bits, group, inputs, outputs, bias=False, g_idx=True)
    layer.pack(_linear(weight), scales, zeros, device="cpu")
    stored = layer.state_dict()
    del layer.g_idx  # With it, the library's forward pass takes only square matrices.
    return stored, layer.float()(torch.eye(inputs)).T


def by_modelopt(weight):
    pytest.importorskip("modelopt")
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, global_scale = NVFP4QTensor.quantize(weight, 16)
    stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": global_scale}
    values = packed.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})
    return stored | {"input_scale": torch.tensor(1.0)}, values


def _linear(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False).requires_grad_(False)
    linear.weight.copy_(weight)
    return linear


def write_by_matrix(folder, model_type, quantize, config, **sizes):
    """Each expert is stored apart. Gives the model with the weights that the library decodes from the files.

    `quantize` takes a matrix and its module's name, and may give None to leave it out.
    """
    experts = {"num_experts": 4, "num_experts_per_tok": 2} if "moe" in model_type else {}
    save_tiny(folder, model_type, num_hidden_layers=2, **experts, **sizes)
    plain = load_file(folder / "model.safetensors")
    stored = {}
    for key, tensor in plain.items():
        module = key.removesuffix(".weight")
        is_layer = tensor.ndim == 2 and re.search(r"\.\d+\.", key) and not module.endswith("gate")
        turn = torch.t if model_type == "gpt2" else torch.clone
        if result := is_layer and quantize(turn(tensor), module):
            stored |= {f"{module}.{ending}": part for ending, part in result[0].items()}
            plain[key] = turn(result[1])
        else:
            stored[key] = tensor
    save_tensors(folder, plain)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)
    save_tensors(folder, stored)
    set_quantization(folder, config)
    return model
