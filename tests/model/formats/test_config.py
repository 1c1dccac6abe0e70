import pytest

from autodeploy.errors import CheckpointError, UnsupportedModelError
from autodeploy.model.formats.config import parse_quantization

FLOAT8 = {"type": "float", "num_bits": 8}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def compressed(weights=FLOAT8, inputs=None, **fields):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **fields}


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "int4"}, "int4"),
        (GPTQ | {"desc_act": True}, "activation order by group"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "bits is 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size is 32"),
        (compressed(INT4 | {"actorder": "group"}), "activation order by group"),
        (compressed(INT4 | {"num_bits": 2}), "int2"),
        (compressed(INT4, FLOAT8), "fp8 activations"),
        (compressed({"type": "float", "num_bits": 4}), "float4"),
        (compressed(inputs={"type": "int", "num_bits": 8}), "int8"),
        (compressed(FLOAT8 | {"symmetric": False}), "asymmetric"),
        (compressed(INT4, format="marlin-24"), "marlin-24"),
        (compressed(format="mxfp8-quantized"), "mxfp8"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
    ],
)
def test_other_formats_are_refused_by_name(quantization, name):
    with pytest.raises(UnsupportedModelError, match=name):
        parse_quantization(quantization, {})


@pytest.mark.parametrize(
    "quantization", [compressed({"type": "float"}), compressed(ignore=["re:("]), GPTQ | {"group_size": "128"}]
)
def test_a_broken_config_is_named(quantization):
    with pytest.raises(CheckpointError, match="quantization_config is not valid"):
        parse_quantization(quantization, {})
