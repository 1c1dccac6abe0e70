import pytest
import torch
from safetensors.torch import load_file

from autodeploy.errors import CheckpointError
from autodeploy.tools.check import check
from tests.helpers import deploy
from tests.model.formats.writers import save_tensors, write_compressed

FP8_CACHE = {"kv_cache_config": {"dtype": "fp8"}}
GAIN = 1024


def write_large_keys_and_values(folder, scales):
    """The model's results stay as they are, but its keys and values lie far outside FP8's range."""
    write_compressed(folder, "llama", "W8A16", strategy="channel", group_size=None)
    stored = load_file(folder / "model.safetensors")
    for layer in range(2):
        attention = f"model.layers.{layer}.self_attn"
        for name, factor in {"q": 1 / GAIN, "k": GAIN, "v": GAIN, "o": 1 / GAIN}.items():
            stored[f"{attention}.{name}_proj.weight_scale"] = stored[f"{attention}.{name}_proj.weight_scale"] * factor
        stored |= {f"{attention}.{name}": torch.tensor(10 * GAIN / 448) for name in scales}
    save_tensors(folder, stored)


@pytest.mark.parametrize("scales", [["k_scale", "v_scale"], ["k_proj.k_scale", "v_proj.v_scale"], []], ids=str)
def test_stored_scales_keep_the_cache_from_saturating_and_check_sees_it_if_they_do_not(tmp_path, scales):
    write_large_keys_and_values(tmp_path, scales)
    assert check(deploy(tmp_path, **FP8_CACHE), 20).passed == bool(scales)


def test_half_of_a_pair_is_named(tmp_path):
    write_large_keys_and_values(tmp_path, ["k_scale"])
    with pytest.raises(CheckpointError, match=r"layers\.0\.self_attn\.k_scale, but not"):
        deploy(tmp_path, **FP8_CACHE)
