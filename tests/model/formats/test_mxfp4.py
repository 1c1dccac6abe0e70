import json

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from autodeploy.errors import CheckpointError
from autodeploy.model.formats.fp4 import Mxfp4Blocks
from autodeploy.model.formats.weight_format import Tensors
from tests.helpers import assert_matches, deploy, random_tokens, save_tiny

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def published(tmp_path):
    """A tiny gpt-oss laid out as the published ones are, the model that transformers expands it to, and its tensors."""
    model = save_tiny(tmp_path, "gpt_oss")
    stored = model.state_dict()
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = stored.pop(name)
        experts, inputs, outputs = weight.shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(stored, tmp_path / "model.safetensors")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}))
    return tmp_path, model, stored


def test_every_byte_and_scale_expands_as_in_transformers():
    blocks = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).repeat(2, 125, 1, 1)
    scales = torch.arange(2, 252, dtype=torch.uint8).view(2, 125, 1).repeat(1, 1, 16)
    stored = {"codes": blocks, "scales": scales}
    parts, scheme = Mxfp4Blocks().unpack(Tensors({role: role for role in stored}, stored.get, "MXFP4"))
    assert torch.equal(parts.values(scheme).mT, convert_moe_packed_tensors(blocks, scales).float())


def test_a_checkpoint_matches_transformers(published):
    folder, model, _ = published
    assert_matches(deploy(folder), model, [random_tokens(20)])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda stored: stored.pop(f"{EXPERTS}.down_proj_scales"), f"lack {EXPERTS}.down_proj_scales"),
        (
            lambda stored: stored.update({f"{EXPERTS}.down_proj_scales": torch.ones(3)}),
            "down_proj_scales is torch.float32",
        ),
    ],
)
def test_damaged_scales_are_named(published, spoil, message):
    folder, _, stored = published
    spoil(stored)
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        deploy(folder)
