"""Checkpoints here are written by their formats' own libraries, which also say what their weights mean."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
)

from autodeploy.custom_ops.linear.fp8_mlp import fp8_mlp
from autodeploy.errors import CheckpointError
from autodeploy.model.checkpoint import Checkpoint
from autodeploy.model.formats.config import parse_quantization
from autodeploy.model.formats.fp8 import Fp8
from autodeploy.model.formats.packed_weights import packed_by_keys
from autodeploy.model.formats.weight_format import Tensors
from autodeploy.model.load import load
from autodeploy.tools.check import check
from tests.helpers import assert_matches, compiled, deploy, random_tokens, save_model
from tests.model.formats.writers import save_tensors, set_quantization, write_blocks, write_compressed
from tests.tiny import tiny_config

FP8 = torch.float8_e4m3fn
DOWN = "model.layers.0.mlp.down_proj.weight"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128, "head_dim": 64}


def assert_runs_dequantised(folder, quantization, caplog):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, **options)
    for module in model.modules():
        module.quantization_enabled = False  # compressed-tensors would go on rounding the activations
    assert FP8 in {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()}
    assert_matches(deploy(folder), model, [random_tokens(20)])
    assert caplog.text.count("activations stay in float32, since a CPU has no FP8") == 1


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors_runs_dequantised_on_a_cpu(tmp_path, caplog, scheme):
    blocks = {"block_structure": [48, 32]} if scheme == "FP8_BLOCK" else {}  # the last of 64 rows is short
    write_compressed(tmp_path, "llama", scheme, ignore=["lm_head", "re:.*k_proj"], **blocks)
    assert_runs_dequantised(tmp_path, CompressedTensorsConfig(run_compressed=False), caplog)


@pytest.mark.parametrize(("model_type", "scales"), [("qwen3_moe", "float"), ("deepseek_v3", "ue8m0")])
def test_blocks_run_dequantised_on_a_cpu(tmp_path, caplog, model_type, scales):
    pytest.importorskip("accelerate")
    write_blocks(tmp_path, model_type, scale_fmt=scales)
    assert_runs_dequantised(tmp_path, FineGrainedFP8Config(dequantize=True), caplog)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_a_layer_computes_on_the_stored_codes_and_scales(tmp_path, caplog, scheme):
    write_compressed(tmp_path, "llama", scheme, sizes={"hidden_size": 256, "intermediate_size": 320})
    source, program = compiled(tmp_path, quantization="fp8")
    module = load(program.graph, source.weights([]))
    mlp = next(node for node in module.graph.nodes if node.target is fp8_mlp)
    codes, scales = (getattr(module, node.target) for node in mlp.args[4:6])
    stored = load_file(tmp_path / "model.safetensors")
    assert torch.equal(codes.view(torch.uint8), stored[DOWN].view(torch.uint8))
    expected = stored[f"{DOWN}_scale"]
    assert torch.equal(
        scales, expected.repeat_interleave(16, 0) if scheme == "FP8_BLOCK" else expected.flatten().expand(256)
    )
    assert ("static activation scales are not used" in caplog.text) == (scheme == "FP8")


def test_the_ignore_list_stays_out_of_fp8(tmp_path):
    write_compressed(tmp_path, "llama", "FP8_DYNAMIC", ignore=["re:.*k_proj", "model.layers.1.mlp.down_proj"])
    source, program = compiled(tmp_path, quantization="fp8")
    stored = {key for key, tensor in load_file(tmp_path / "model.safetensors").items() if tensor.dtype == FP8}
    assert source.fp8_weights == stored - {"lm_head.weight"}
    assert program.matches["quantize_fp8"] == 7


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_skipped_modules_go_by_the_checkpoints_names(tmp_path, load_format):
    write_blocks(tmp_path, "mixtral", ["lm_head", "model.layers.1.block_sparse_moe", "self_attn"])
    source, _ = compiled(tmp_path, load_format=load_format)
    assert set(source.quantized.packed) == {f"model.layers.0.mlp.experts.{n}" for n in ("gate_up_proj", "down_proj")}


@given(st.tuples(*4 * [st.integers(1, 9)]), st.sampled_from([(), (3,)]))
def test_each_value_gets_the_scale_of_its_block(sizes, experts):
    rows, columns, height, width = sizes
    scales = torch.rand(*experts, -(-rows // height), -(-columns // width))
    stored = {"codes": torch.ones(*experts, rows, columns).to(FP8), "scales": scales}
    parts, scheme = Fp8((height, width)).unpack(Tensors({role: role for role in stored}, stored.get, "FP8"))
    expected = scales[..., torch.arange(rows)[:, None] // height, torch.arange(columns) // width]
    assert torch.equal(parts.values(scheme), expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda stored, folder: stored.pop(f"{DOWN}_scale_inv"), "down_proj.weight is .* without scales"),
        (lambda stored, folder: stored.update({f"{DOWN}_scale_inv": torch.ones(3, 5)}), r"scale_inv is \[3, 5\]"),
        (lambda stored, folder: stored.update({DOWN: stored[DOWN].view(torch.int8)}), "down_proj.weight is torch.int8"),
        (lambda stored, folder: set_quantization(folder, None), "quantization_config does not describe"),
    ],
)
def test_codes_never_load_without_their_scales(tmp_path, spoil, message):
    write_blocks(tmp_path, "llama")
    stored = load_file(tmp_path / "model.safetensors")
    spoil(stored, tmp_path)
    save_tensors(tmp_path, stored)
    with pytest.raises(CheckpointError, match=message):
        deploy(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    "write",
    [partial(write_blocks, block=(128, 128), sizes=WIDE), partial(write_compressed, scheme="FP8_DYNAMIC")],
    ids=["fp8", "ct"],
)
def test_a_checkpoint_computes_in_fp8_on_a_gpu(tmp_path, write, model_type):
    write(tmp_path, model_type)
    llm = deploy(tmp_path, device="cuda", dtype="bfloat16", kv_cache_config={"max_tokens": 1024})
    assert llm.stats()["transforms"]["quantize_fp8"] >= 4
    assert check(llm, 40).passed


def test_experts_that_transformers_transposes_keep_their_codes(tmp_path):
    """Qwen3-VL stores its experts with a column for each output."""
    model = save_model(tmp_path, tiny_config("qwen3_vl_moe"), auto_class=AutoModelForImageTextToText)
    stored = load_file(tmp_path / "model.safetensors")
    expected = {}
    for name, weight in model.named_parameters():
        if name.endswith("experts.down_proj"):
            codes = weight.mT.to(FP8)
            scales = torch.rand(len(codes), codes.shape[1] // 16, codes.shape[2] // 16)
            stored |= {name: codes, f"{name}_scale_inv": scales}
            expected[name] = (codes.float() * scales.repeat_interleave(16, 1).repeat_interleave(16, 2)).mT
    save_tensors(tmp_path, stored)
    quantization = parse_quantization({"quant_method": "fp8", "weight_block_size": [16, 16]}, {})
    packed = packed_by_keys(model, quantization, stored)
    checkpoint = Checkpoint(model, [tmp_path / "model.safetensors"], torch.device("cpu"), quantization, packed)
    assert packed.keys() == expected.keys() != set()
    assert all(torch.equal(checkpoint.read(name), weight) for name, weight in expected.items())
