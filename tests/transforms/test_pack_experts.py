"""Quantised experts stay packed through the whole pipeline, and give what their stored values give."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from autodeploy.custom_ops.experts.packed_experts import packed_expert_linear, packed_experts
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.quantized.scheme import dequantize
from autodeploy.transforms.pack_experts import pack_experts
from benchmarks.compressed_checkpoint import preset
from tests.engine.test_experts import REAL_SIZES, assert_runs_under_cuda_graphs, save_for_gpu
from tests.helpers import compiled, random_tokens, run_program, save_tiny
from tests.model.formats.writers import (
    by_compressed_tensors,
    compressed_config,
    save_tensors,
    set_quantization,
    write_by_matrix,
)
from tests.transforms.test_fusions import without


def store_as_mxfp4(folder, model, exponents):
    """Give a gpt-oss random experts in MXFP4, and the model the values that transformers reads from them."""
    stored = model.state_dict()
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = stored.pop(name)
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(*exponents, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
    save_tensors(folder, stored)
    set_quantization(folder, {"quant_method": "mxfp4"})


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxfp4")
    model = save_tiny(folder, "gpt_oss", num_hidden_layers=1, layer_types=["full_attention"])
    store_as_mxfp4(folder, model, (120, 125))
    return folder


@pytest.mark.parametrize(
    ("off", "target", "count"), [((), packed_experts, 1), (["fuse_experts"], packed_expert_linear, 2)]
)
def test_packed_experts_give_the_same_logits_and_nothing_is_expanded(mxfp4, off, target, count):
    source, program = compiled(mxfp4, dtype="bfloat16", transforms=without("pack_cpu_weights", *off))
    tokens = random_tokens(9)
    expected = run_program(source, program, tokens)

    program.gpu = CARDS["A100"].gpu
    assert pack_experts(program) == len(program.calls(target)) == count
    program.graph.eliminate_dead_code(lambda node: node.op != "call_function" or "write" in node.name)
    assert not program.calls(dequantize)
    assert run_program(source, program, tokens).equal(expected)


def test_a_layer_with_one_quantised_product_keeps_that_one_packed(tmp_path):
    def quantize(weight, module):
        return None if module.endswith("down_proj") else by_compressed_tensors(weight, "W4A16", group_size=32)

    config = compressed_config(preset("W4A16", group_size=32), ignore=["lm_head", "re:.*gate$", "re:.*down_proj"])
    write_by_matrix(tmp_path, "qwen3_moe", quantize, config)
    _, program = compiled(tmp_path, dtype="bfloat16")
    program.gpu = CARDS["A100"].gpu
    assert pack_experts(program) == len(program.calls(packed_expert_linear)) == 2


@pytest.mark.gpu
def test_gpt_oss_as_published_on_the_gpu(tmp_path):
    model = save_for_gpu(tmp_path, "gpt_oss", **REAL_SIZES["gpt_oss"] | {"intermediate_size": 352})
    store_as_mxfp4(tmp_path, model, (118, 123))
    assert_runs_under_cuda_graphs(tmp_path, model, ["packed_vector", "packed_tiles"])
