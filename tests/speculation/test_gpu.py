"""Rounds in bfloat16, as CUDA graphs that are launched a step ahead."""

import pytest
import torch

from autodeploy import SamplingParams
from autodeploy.custom_ops.launch import kernel
from tests.engine.test_gpu import PROMPTS, SIZES, on_gpu
from tests.helpers import assert_as_accurate, gpu_references
from tests.speculation.drafters import save_block_drafter, save_dflash2, save_eagle3, save_with_mtp

pytestmark = pytest.mark.gpu

HEADS = {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
LINEAR_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "moe_intermediate_size": 128}
TARGETS = {
    "dense": ("qwen3", {}),
    "sliding": ("gemma3_text", {"sliding_window": 100}),
    "hybrid": ("qwen3_next", LINEAR_HEADS | {"shared_expert_intermediate_size": 128}),
}
DRAFTERS = {
    "suffix": lambda target, folder: {"method": "suffix"},
    "draft_model": lambda target, folder: {"model": target},
    "mtp": lambda target, folder: {"method": "mtp"},
    "eagle3": lambda target, folder: {"model": save_eagle3(folder, sizes=SIZES | HEADS)},
    "dflash": lambda target, folder: {"model": save_block_drafter(folder, sizes=SIZES | HEADS)},
    "dflash2": lambda target, folder: {"model": save_dflash2(folder, SIZES | HEADS)},
    "dspark": lambda target, folder: {"model": save_block_drafter(folder, "vanilla", SIZES | HEADS)},
}
CASES = ["dense suffix", "dense eagle3", "dense dspark", "sliding draft_model", "sliding dflash", "hybrid mtp"]
CASES += ["hybrid dflash2"]


@pytest.mark.parametrize("case", CASES)
def test_speculated_tokens_are_as_accurate_as_transformers(case, tmp_path):
    kind, method = case.split()
    model_type, sizes = TARGETS[kind]
    model = save_with_mtp(tmp_path / "target", model_type, True, **SIZES | HEADS | sizes)
    drafter = DRAFTERS[method](tmp_path / "target", tmp_path / "drafter")
    speculative = {"num_speculative_tokens": 3, "adaptive": False, **drafter}
    # A high temperature lets the shared noise decide, so that a random drafter is often right. A bias makes repeats.
    choice = {"logit_bias": dict.fromkeys(range(3), 30)} if method == "suffix" else {"temperature": 6}
    params = SamplingParams(seed=0, max_tokens=60, ignore_eos=True, logprobs=50, **choice)
    with on_gpu(tmp_path / "target", speculative_config=speculative, max_batch_size=4, max_num_tokens=128) as llm:
        warm_up = kernel.launches["rectangle"]
        results = llm.generate(PROMPTS, params, use_tqdm=False)
        assert_as_accurate(results, *gpu_references(model, torch.bfloat16))
        stats = llm.stats()
        assert 0 < stats["accepted_tokens"] <= stats["drafted_tokens"]
        assert stats["accepted_tokens"] < stats["drafted_tokens"] or method == "draft_model"
        assert stats["compiles_after_warmup"] == 0
        assert kernel.launches["rectangle"] == warm_up  # Every round was a replay.
