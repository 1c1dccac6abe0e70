"""Every format gives the weights that its own library does, whether they are dequantised or kept packed."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.launch.kernel import planning_for
from autodeploy.custom_ops.quantized.linear import quantized_linear
from autodeploy.custom_ops.quantized.scheme import dequantize
from autodeploy.errors import CheckpointError
from autodeploy.tools.check import check
from tests.helpers import assert_matches, compiled, deploy, open_source, random_tokens, reference_logits, run_program
from tests.model.formats.writers import (
    by_auto_round,
    by_compressed_tensors,
    by_modelopt,
    compressed_config,
    save_tensors,
    set_quantization,
    write_by_matrix,
)
from tests.transforms.shard.test_shard import split_logits

DOWN = "model.layers.0.mlp.down_proj"


def compressed(scheme, **settings):
    def write(folder, model_type, **sizes):
        preset = pytest.importorskip("benchmarks.compressed_checkpoint").preset
        config = compressed_config(preset(scheme, **settings))
        quantize = partial(by_compressed_tensors, scheme=scheme, **settings)
        return write_by_matrix(folder, model_type, lambda weight, _: quantize(weight), config, **sizes)

    return write


def auto_round(method, bits, group, symmetric):
    config = {"quant_method": method, "bits": bits, "group_size": group, "sym": symmetric, "zero_point": not symmetric}
    return partial(
        write_by_matrix, quantize=lambda w, _: by_auto_round(w, method, bits, group, symmetric), config=config
    )


def write_mixed(folder, model_type, **sizes):
    """Q is in FP8, K is left out, and the rest is in NVFP4."""
    preset = pytest.importorskip("benchmarks.compressed_checkpoint").preset
    schemes = preset("NVFP4"), preset("FP8_DYNAMIC", ["re:.*q_proj"], strategy="channel")
    schemes[1].input_activations = None

    def quantize(weight, module):
        scheme = "FP8_DYNAMIC" if module.endswith("q_proj") else "NVFP4"
        return None if module.endswith("k_proj") else by_compressed_tensors(weight, scheme)

    config = compressed_config(*schemes, ignore=["lm_head", "re:.*k_proj", "re:.*gate$"])
    return write_by_matrix(folder, model_type, quantize, config, **sizes)


def write_fp4_experts(folder, model_type):
    """As DeepSeek-V4 has them. transformers decodes both kinds of matrix."""

    def quantize(weight, module):
        is_expert = ".experts." in module
        stored, _ = by_compressed_tensors(weight, "MXFP4A16" if is_expert else "FP8_DYNAMIC")
        codes = stored["weight_packed"].view(torch.int8) if is_expert else stored["weight"]
        scales = stored["weight_scale"].view(torch.float8_e8m0fnu) if is_expert else stored["weight_scale"]
        return {"weight": codes, "scale": scales}, Fp8Dequantize(None)._dequantize_one(codes, scales.float()).float()

    return write_by_matrix(folder, model_type, quantize, {"quant_method": "fp8", "expert_dtype": "fp4"})


WRITERS = {
    "w4a16": compressed("W4A16", group_size=32),
    "w4a16 asymmetric": compressed("W4A16_ASYM", group_size=16),
    "w8a16": compressed("W8A16", strategy="channel", group_size=None),
    "mxfp4": compressed("MXFP4A16"),
    "mixed": write_mixed,
    "fp4 experts": write_fp4_experts,
    "gptq": auto_round("gptq", 4, 32, symmetric=True),
    "gptq int8": auto_round("gptq", 8, -1, symmetric=False),
    "awq": auto_round("awq", 4, 32, symmetric=False),
    "modelopt": partial(
        write_by_matrix,
        quantize=lambda w, _: by_modelopt(w),
        config={"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
}


@pytest.mark.parametrize(("name", "model_type"), [*((name, "qwen3_moe") for name in WRITERS), ("gptq", "gpt2")])
def test_the_loader_and_the_reference_for_check_give_the_librarys_weights(tmp_path, name, model_type):
    model = WRITERS[name](tmp_path, model_type)
    source = open_source(tmp_path)
    read = source.weights([])
    reference = source.reference(torch.float32)
    assert len(source.quantized.packed) >= 8
    # compressed-tensors decodes FP4 in bfloat16.
    tolerance = {"rtol": 2.0**-7 if name == "mixed" else 3e-7, "atol": 0}
    for key, expected in model.named_parameters():
        torch.testing.assert_close(read(key), expected, **tolerance)
        torch.testing.assert_close(reference.get_parameter(key), read(key), rtol=3e-7, atol=0)


def planned(folder, **settings):
    """A program for an H100, whose ops run their references here."""
    config = load_config(str(folder), None, {"dtype": "float16", "max_seq_len": 64, **settings})
    return plan(str(folder), config, card=CARDS["H100"])


@pytest.mark.parametrize(("name", "model_type"), [("w4a16 asymmetric", "llama"), ("mixed", "qwen3_moe")])
def test_a_gpu_keeps_every_matrix_packed(tmp_path, caplog, name, model_type):
    model = WRITERS[name](tmp_path, model_type)
    result = planned(tmp_path)
    tokens = random_tokens(12)
    assert not result.program.calls(dequantize)
    assert not [line for line in result.slow_paths if "quantized" in line]
    assert_near(run_program(result.source, result.program, tokens), reference_logits(model, tokens))
    assert ("They are computed in float16" in caplog.text) == (name == "mixed")


def assert_near(logits, expected):
    """float16 explains 0.3%. A scale or a zero point in the wrong place would be off by 20% and more."""
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.02


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_two_ranks_keep_their_parts_packed(tmp_path, model_type):
    """Llama's 96 inner columns are three groups, so the ranks cut through one."""
    model = WRITERS["w4a16"](tmp_path, model_type)
    tokens = random_tokens(12)
    with planning_for(CARDS["H100"].gpu):
        program, results = split_logits(tmp_path, 2, tokens, dtype="float16")
    assert not program.calls(dequantize)
    for logits in results:
        assert_near(logits, reference_logits(model, tokens))


def test_random_weights_are_made_packed_and_check_passes_on_them(tmp_path):
    WRITERS["w4a16"](tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    assert planned(tmp_path, load_format="dummy").program.matches["keep_packed"] == 8
    assert check(deploy(tmp_path, load_format="dummy"), 12).passed


def test_what_cannot_stay_packed_is_named(tmp_path, caplog):
    compressed("W4A16", group_size=4)(tmp_path, "llama")
    assert not planned(tmp_path).program.calls(quantized_linear)
    assert "are dequantised to float16" in caplog.text


def test_experts_of_which_one_is_left_out_load_with_a_notice(tmp_path, caplog):
    def quantize(weight, module):
        return None if ".experts.1." in module else by_compressed_tensors(weight, "FP8_DYNAMIC")

    model = write_by_matrix(tmp_path, "qwen3_moe", quantize, {"quant_method": "fp8"})
    read = open_source(tmp_path).weights([])
    assert all(torch.equal(read(name), weight) for name, weight in model.named_parameters())
    assert "4 quantised weights, such as model.layers.0.mlp.experts.gate_up_proj, are dequantised" in caplog.text


def write_fp8_by_channel(folder, config):
    def quantize(weight, module):
        return by_compressed_tensors(weight, "FP8_DYNAMIC")

    return write_by_matrix(folder, "llama", quantize, config)


@pytest.mark.parametrize(
    ("config", "modelopt_file"),
    [
        ({"quant_method": "fp8", "fmt": "float8_e4m3fn"}, None),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]}, None),
        (None, {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}),
    ],
)
def test_other_spellings_of_fp8(tmp_path, config, modelopt_file):
    model = write_fp8_by_channel(tmp_path, config)
    if modelopt_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(modelopt_file))
    source, program = compiled(tmp_path)
    tokens = random_tokens(12)
    torch.testing.assert_close(run_program(source, program, tokens), reference_logits(model, tokens), atol=1e-3, rtol=0)
    assert len(planned(tmp_path).program.fp8_weights) == 14


def test_a_config_that_is_only_a_word_gets_a_message(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny("llama")[0] / "config.json").read_text())
    set_quantization(tmp_path, "fp8")
    with pytest.raises(CheckpointError, match="quantization_config is 'fp8', but must be an object"):
        open_source(tmp_path)


@pytest.fixture(scope="module")
def asymmetric(tmp_path_factory):
    folder = tmp_path_factory.mktemp("asymmetric")
    WRITERS["w4a16 asymmetric"](folder, "llama")
    return load_file(folder / "model.safetensors"), (folder / "config.json").read_text()


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"weight_scale": None}, (), f"lack {DOWN}.weight_scale"),
        ({"weight_zero_point": None}, (), f"lack {DOWN}.weight_zero_point"),
        ({"weight_packed": None}, (), f"lack {DOWN}.weight_packed"),
        ({"weight_scale": torch.ones(3, 5)}, (), rf"{DOWN}.weight_scale is \[3, 5\]"),
        ({"weight_g_idx": torch.arange(96) % 6}, (), f"{DOWN}.weight_g_idx .* another order"),
        ({}, ('"group_size": 16', '"group_size": 32'), r"_proj.weight_scale is \[\d+, 4\], where .* groups of 32"),
        ({}, ('"num_bits": 4', '"num_bits": 8'), r"_proj.weight_packed is \[\d+, 8\], where .* int8"),
        ({}, ('"symmetric": false', '"symmetric": true'), "_proj.weight_zero_point is off the middle"),
        ({}, ('"lm_head"', f'"{DOWN}"'), f"{DOWN}.weight_.* does not describe"),
        ({}, ('"intermediate_size": 96', '"intermediate_size": 64'), r"mlp.\w+_proj.weight .* config asks for"),
    ],
)
def test_a_faulty_checkpoint_gets_a_message_that_names_the_tensor(asymmetric, tmp_path, tensors, config, message):
    stored, text = asymmetric
    stored = stored | {f"{DOWN}.{ending}": tensor for ending, tensor in tensors.items()}
    save_tensors(tmp_path, {key: tensor for key, tensor in stored.items() if tensor is not None})
    (tmp_path / "config.json").write_text(text.replace(*config) if config else text)
    with pytest.raises(CheckpointError, match=message):
        deploy(tmp_path)


def test_a_cpu_matches_transformers(tmp_path):
    model = WRITERS["w4a16 asymmetric"](tmp_path, "qwen3_moe")
    assert_matches(deploy(tmp_path), model, [random_tokens(12)], new_tokens=3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "model_type", "verify"),
    [("w4a16 asymmetric", "llama", True), ("mixed", "qwen3_moe", False), ("w8a16", "qwen3_moe", False)],
)
def test_a_gpu_is_as_accurate_as_transformers(tmp_path, name, model_type, verify):
    WRITERS[name](tmp_path, model_type)
    limits = {"max_num_tokens": 64, "max_batch_size": 4, "kv_cache_config": {"max_tokens": 1024}}
    llm = deploy(tmp_path, device="cuda", dtype="bfloat16", verify=verify, **limits)
    assert llm.stats()["transforms"]["keep_packed"] >= 4
    assert check(llm, 40).passed
