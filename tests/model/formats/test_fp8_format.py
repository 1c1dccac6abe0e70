"""Checkpoints here are written by their formats' own libraries, which also say what their weights mean."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from autodeploy.errors import CheckpointError, UnsupportedModelError
from autodeploy.model.formats.fp8_format import read_format
from autodeploy.model.load import load
from autodeploy.tools.check import check
from tests.helpers import assert_matches, compiled, deploy, random_tokens, save_tiny

FP8 = torch.float8_e4m3fn
DOWN = "model.layers.0.mlp.down_proj.weight"
FLOAT8 = {"type": "float", "num_bits": 8}


def write_compressed(folder, model_type, scheme, **options):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import preset_name_to_scheme

    from benchmarks.write_fp8 import write

    scheme = preset_name_to_scheme(scheme, ["Linear"])
    if scheme.weights.block_structure:
        scheme.weights.block_structure = [48, 32]  # the last of 64 rows is short
    write(save_tiny(folder, model_type, num_hidden_layers=2), folder, scheme, **options)


def write_blocks(folder, model_type, skipped=("lm_head",), **options):
    """As Qwen and DeepSeek publish theirs, with each expert apart."""
    save_tiny(folder, model_type, num_hidden_layers=2)
    config = FineGrainedFP8Config(weight_block_size=(8, 16), modules_to_not_convert=list(skipped), **options)
    quantizer, stored = Fp8Quantize(SimpleNamespace(quantization_config=config)), {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        kept = any(part in key for part in (*skipped, "embed_tokens", ".gate."))
        stored |= {key: tensor} if kept else quantizer.convert({key: tensor})
    save_file(stored, folder / "model.safetensors")
    set_quantization(folder, config.to_dict())


def set_quantization(folder, quantization):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))


def assert_runs_dequantised(folder, quantization, caplog):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, **options)
    for module in model.modules():
        module.quantization_enabled = False  # compressed-tensors would go on rounding the activations
    assert FP8 in {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()}
    assert_matches(deploy(folder), model, [random_tokens(20)])
    assert caplog.text.count("FP8 model runs dequantised in float32, since a CPU has no FP8") == 1


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors_runs_dequantised_on_a_cpu(tmp_path, caplog, scheme):
    write_compressed(tmp_path, "llama", scheme, ignore=["lm_head", "re:.*k_proj"])
    assert_runs_dequantised(tmp_path, CompressedTensorsConfig(run_compressed=False), caplog)


@pytest.mark.parametrize(("model_type", "scales"), [("qwen3_moe", "float"), ("deepseek_v3", "ue8m0")])
def test_blocks_run_dequantised_on_a_cpu(tmp_path, caplog, model_type, scales):
    pytest.importorskip("accelerate")
    write_blocks(tmp_path, model_type, scale_fmt=scales)
    assert_runs_dequantised(tmp_path, FineGrainedFP8Config(dequantize=True), caplog)


@pytest.mark.parametrize(("scheme", "static"), [("FP8", True), ("FP8_DYNAMIC", False)])
def test_tensor_and_channel_scales_compute_with_the_stored_values(tmp_path, caplog, scheme, static):
    write_compressed(tmp_path, "llama", scheme)
    source, program = compiled(tmp_path, quantization="fp8")
    module, stored = load(program.graph, source.weights([])), load_file(tmp_path / "model.safetensors")
    mlp = next(node for node in module.graph.nodes if "fp8_mlp" in str(node.target))
    codes, scales = (getattr(module, node.target) for node in mlp.args[4:6])
    expected = stored[DOWN].float() * stored[f"{DOWN}_scale"]
    torch.testing.assert_close(codes.float() * scales[:, None], expected, rtol=1e-6, atol=0)
    assert ("static activation scales are not used" in caplog.text) == static
    assert "rounded again" not in caplog.text


def test_the_ignore_list_stays_out_of_fp8(tmp_path):
    write_compressed(tmp_path, "llama", "FP8_DYNAMIC", ignore=["re:.*k_proj", "model.layers.1.mlp.down_proj"])
    source, program = compiled(tmp_path, quantization="fp8")
    stored = {key for key, tensor in load_file(tmp_path / "model.safetensors").items() if tensor.dtype == FP8}
    assert source.fp8_weights == stored - {"lm_head.weight"}
    assert program.matches["quantize_fp8"] == 7


def test_skipped_modules_go_by_the_checkpoints_names(tmp_path, caplog):
    write_blocks(tmp_path, "mixtral", skipped=["lm_head", "model.layers.1.block_sparse_moe", "self_attn"])
    source, _ = compiled(tmp_path, quantization="fp8")
    assert source.fp8_weights == {f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
    assert caplog.text.count("blocks are rounded again") == 1


@given(st.tuples(*4 * [st.integers(1, 9)]), st.sampled_from([(), (3,)]))
def test_each_value_gets_the_scale_of_its_block(sizes, experts):
    rows, columns, height, width = sizes
    stored = read_format({"quantization_config": {"quant_method": "fp8", "weight_block_size": [height, width]}})
    scales = torch.rand(*experts, -(-rows // height), -(-columns // width))
    weight = stored.dequantize("weight", torch.ones(*experts, rows, columns).to(FP8), scales, torch.float32)
    assert torch.equal(weight, scales[..., torch.arange(rows)[:, None] // height, torch.arange(columns) // width])


def compressed(weights=FLOAT8, inputs=FLOAT8, **fields):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **fields}


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "fbgemm_fp8"}, "fbgemm_fp8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4"),
        (compressed({"type": "int", "num_bits": 4}), "int4"),
        (compressed({"type": "float", "num_bits": 4}), "float4"),
        (compressed(inputs={"type": "int", "num_bits": 8}), "int8"),
        (compressed(FLOAT8 | {"symmetric": False}), "asymmetric"),
        (compressed(FLOAT8 | {"group_size": 32}), "per tensor, channel or block"),
        (compressed(format="mxfp8-quantized"), "mxfp8"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
    ],
)
def test_other_formats_are_refused_by_name(quantization, name):
    with pytest.raises(UnsupportedModelError, match=name):
        read_format({"quantization_config": quantization})
    with pytest.raises(UnsupportedModelError, match=name):
        read_format({"text_config": {"quantization_config": quantization}})


@pytest.mark.parametrize("quantization", [compressed({"type": "float"}), compressed(ignore=["re:("])])
def test_a_broken_config_is_named(quantization):
    with pytest.raises(CheckpointError, match="quantization_config is not valid"):
        read_format({"quantization_config": quantization})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda stored, folder: stored.pop(f"{DOWN}_scale_inv"), "down_proj.weight is .* without scales"),
        (lambda stored, folder: stored.update({f"{DOWN}_scale_inv": torch.ones(3, 5)}), r"\[3, 5\] do not fit"),
        (lambda stored, folder: stored.update({DOWN: stored[DOWN].view(torch.int8)}), "int8 with scales"),
        (lambda stored, folder: set_quantization(folder, None), "quantization_config does not describe"),
    ],
)
def test_codes_never_load_without_their_scales(tmp_path, spoil, message):
    write_blocks(tmp_path, "llama")
    stored = load_file(tmp_path / "model.safetensors")
    spoil(stored, tmp_path)
    save_file(stored, tmp_path / "spoilt")
    (tmp_path / "spoilt").replace(tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        deploy(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("write", [write_blocks, partial(write_compressed, scheme="FP8_DYNAMIC")], ids=["fp8", "ct"])
def test_a_checkpoint_computes_in_fp8_on_a_gpu(tmp_path, write, model_type):
    write(tmp_path, model_type)
    llm = deploy(tmp_path, device="cuda", dtype="bfloat16", kv_cache_config={"max_tokens": 1024})
    assert llm.stats()["transforms"]["quantize_fp8"] >= 6
    assert check(llm, 40).passed
