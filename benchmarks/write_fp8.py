"""Write a model's FP8 checkpoint with the compressed-tensors library.

python benchmarks/write_fp8.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2-fp8 --scheme FP8_BLOCK
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def write(model: Any, folder: Path, scheme: Any, ignore: Sequence[str] = ("lm_head",)) -> None:
    """`scheme` is a preset's name or a QuantizationScheme. Static activation scales are left uncalibrated, at 1."""
    groups = {scheme: ["Linear"]} if isinstance(scheme, str) else {"group_0": scheme}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            args = module.quantization_scheme.weights
            sharing = {"tensor": module.weight.shape, "channel": (1, module.weight.shape[1])}
            block = args.block_structure or sharing[args.strategy]
            largest = torch.nn.functional.max_pool2d(module.weight.abs()[None], block, ceil_mode=True)[0]
            module.weight_scale.copy_(calculate_qparams(-largest, largest, args)[0].view_as(module.weight_scale))
        if hasattr(module, "input_scale"):
            module.input_scale.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="float-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a model's FP8 checkpoint.")
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scheme", choices=["FP8", "FP8_DYNAMIC", "FP8_BLOCK"], default="FP8_DYNAMIC")
    arguments = parser.parse_args()
    write(AutoModelForCausalLM.from_pretrained(arguments.model), arguments.folder, arguments.scheme)
    AutoTokenizer.from_pretrained(arguments.model).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
