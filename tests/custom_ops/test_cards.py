"""Whole deployments on the paths that other cards take. scripts/compile_kernels.py compiles for those cards."""

import pytest

from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.gpus import CARDS
from tests.custom_ops.cards import as_on, pretending
from tests.engine.test_experts import REAL_SIZES, save_for_gpu
from tests.engine.test_gpu import PROMPTS, check, on_gpu
from tests.engine.test_latent_attention import LITE
from tests.helpers import assert_as_accurate, gpu_references, greedy
from tests.transforms.test_pack_experts import store_as_mxfp4

HOPPER_ONLY = "wgmma", "tiled_linear"
MODELS = {
    "gpt_oss": REAL_SIZES["gpt_oss"] | {"intermediate_size": 352},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts_per_tok": 8,
    },
    "deepseek_v2": {**LITE, "num_experts_per_tok": 8},
}


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["A100", "L4", "RTX5090"])
@pytest.mark.parametrize("model_type", MODELS)
def test_another_cards_paths_are_as_accurate(tmp_path, model_type, card):
    model = save_for_gpu(tmp_path, model_type, **MODELS[model_type])
    if model_type == "gpt_oss":
        store_as_mxfp4(tmp_path, model, (118, 123))
    with as_on(card), on_gpu(tmp_path) as llm:
        check(llm, model)
        check(llm, model, PROMPTS[2:3])
        assert not llm.stats()["slow_paths"]
    assert not [name for name in kernel.launches if any(part in name for part in HOPPER_ONLY)]


@pytest.mark.gpu
def test_another_makers_card_launches_none_of_our_kernels(tmp_path):
    model = save_for_gpu(tmp_path, "qwen3_next", **MODELS["qwen3_next"])
    with pretending(kernel.Gpu(kernel.NOT_NVIDIA, 304, 0)), on_gpu(tmp_path) as llm:
        results = llm.generate(PROMPTS[:3], greedy(8, logprobs=50), use_tqdm=False)
    assert_as_accurate(results, *gpu_references(model))
    assert not kernel.launches


def test_only_hopper_keeps_room_for_expanded_latents():
    def scratch(card):
        folder = "tests/models/deepseek-v2-lite"
        config = load_config(folder, None, {"model_kwargs": {"num_hidden_layers": 1}, "max_seq_len": 32768})
        return plan(folder, config, card=CARDS[card]).program.costs.scratch_bytes

    assert scratch("RTX4090") < 640 * 2**20 <= scratch("H100")
