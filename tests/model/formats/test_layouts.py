"""Small matrices spelled out bit by bit, which need none of the libraries that test_formats.py may skip."""

import pytest
import torch

from autodeploy.errors import CheckpointError
from autodeploy.model.formats.config import parse_quantization
from autodeploy.model.formats.stored import stored_weights

COUNTING = torch.arange(8.0)


def decoded(config, **tensors):
    tensors = {f"layer.{ending}": tensor for ending, tensor in tensors.items()}
    packed, scheme = stored_weights(tensors, parse_quantization(config, {}))["layer.weight"].pack(tensors.get)
    return torch.ops.autodeploy.dequantize(packed, str(scheme), torch.float32)


def words(value, *shape):
    return torch.full(shape, value).int()


@pytest.mark.parametrize(
    ("version", "zeros"),
    # The first output's zero point of 0 borrows from the second's, as GPTQModel writes it.
    [("gptq", 0x76543210 - 0x11111111), ("gptq_v2", 0x76543210)],
)
def test_gptq_packs_codes_along_the_inputs(version, zeros):
    config = {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": False, "checkpoint_format": version}
    weight = decoded(config, qweight=words(0x76543210, 1, 8), qzeros=words(zeros, 1, 1), scales=COUNTING[None].half())
    assert torch.equal(weight, (COUNTING - COUNTING[:, None]) * COUNTING[:, None])


def test_gptq_may_say_desc_act_if_its_groups_are_in_order():
    config = {"quant_method": "gptq", "bits": 4, "group_size": 4, "desc_act": True, "static_groups": True}
    tensors = {"qweight": words(0x76543210, 1, 8), "qzeros": words(0x77777777, 2, 1), "scales": torch.ones(2, 8)}
    assert torch.equal(decoded(config, **tensors, g_idx=torch.arange(8) // 4), (COUNTING - 8).expand(8, 8))
    with pytest.raises(CheckpointError, match=r"layer\.g_idx puts the columns in another order"):
        decoded(config, **tensors, g_idx=torch.arange(8) % 2)


def test_awq_shuffles_the_outputs_within_a_word():
    config = {"quant_method": "awq", "bits": 4, "group_size": 2, "zero_point": True, "version": "GEMM"}
    codes = torch.tensor([[0x75316420], [0]]).int()
    weight = decoded(config, qweight=codes, qzeros=words(0x11111111, 1, 1), scales=torch.full((1, 8), 0.5))
    assert torch.equal(weight, torch.stack([COUNTING - 1, -torch.ones(8)], 1) / 2)


def test_modelopt_multiplies_by_its_second_scale():
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"layer": {"quant_algo": "W4A16_NVFP4"}}}
    codes = (torch.arange(0, 16, 2) + 16 * torch.arange(1, 16, 2)).byte()[None]
    scales = torch.tensor([[3.0]]).to(torch.float8_e4m3fn)
    weight = decoded(config, weight=codes, weight_scale=scales, weight_scale_2=torch.tensor(0.25))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    assert torch.equal(weight[0], torch.cat([magnitudes, -magnitudes]) * 0.75)
