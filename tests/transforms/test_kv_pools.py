"""normalize_sliding_window, insert_cached_attention, group_kv_pools and gather_logits."""

from pathlib import Path

import pytest
import torch

from autodeploy import ConfigError
from autodeploy.custom_ops.attention.attention import attention
from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.custom_ops.attention.layer import pinned_length
from autodeploy.custom_ops.attention.plan_attention import plan_attention
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.launch.kernel import planning_for
from autodeploy.transforms.graph import argument, value
from tests.helpers import assert_matches, compiled, deploy, random_tokens

GEMMA = Path(__file__).parents[1] / "models" / "gemma-3-1b"


@pytest.mark.parametrize(
    ("max_seq_len", "normalized", "pools"), [(511, 22, [(0, 26)]), (512, 22, [(0, 26)]), (513, 0, [(512, 22), (0, 4)])]
)
def test_gemma_3_1b_has_one_pool_until_a_sequence_can_outgrow_its_window(max_seq_len, normalized, pools):
    _, program = compiled(GEMMA, max_seq_len=max_seq_len)
    assert [(pool.spec.window, pool.layers) for pool in program.pools] == pools
    assert program.matches["normalize_sliding_window"] == normalized
    assert not program.calls(attention)


def test_the_pinned_length_is_the_tables_capacity_or_the_window(tiny):
    _, program = compiled(tiny("gemma3_text")[0], max_seq_len=50)
    tables = [(value(argument(node, "table")), argument(node, "window")) for node in program.calls(cached_attention)]
    assert {(window, pinned_length(table, 32, window)) for table, window in tables} == {(6, 6), (0, 64)}


def test_the_layers_of_a_pool_share_one_plan_on_a_gpu(tiny):
    folder, _ = tiny("gemma3_text")
    assert not compiled(folder)[1].calls(plan_attention)
    with planning_for(CARDS["H100"].gpu):
        _, program = compiled(folder, dtype="bfloat16")
    plans = {(argument(node, "table"), argument(node, "plan")) for node in program.calls(cached_attention)}
    assert plans == {(argument(node, "table"), node) for node in program.calls(plan_attention)}
    assert len(plans) == 2


def test_the_cuda_backend_is_never_replaced_silently(tiny):
    with pytest.raises(ConfigError, match="backend is cuda, but this is not a GPU"):
        compiled(tiny("llama")[0], transforms={"insert_cached_attention": {"backend": "cuda"}})


def test_max_attention_window_repeats_over_the_layers(tiny, caplog):
    folder, _ = tiny("mistral", sliding_window=None)
    llm = deploy(folder, kv_cache_config={"max_attention_window": [8, 4096]})
    assert [(pool["kind"], pool["window"], pool["layers"]) for pool in llm.stats()["kv_pools"]] == [
        ("sliding", 8, 2),
        ("full", 0, 2),
    ]
    assert "narrows 2 layers" in caplog.text
    _, windowed = tiny("mistral", sliding_window=8)  # the same seed, so the same weights
    assert_matches(deploy(folder, kv_cache_config={"max_attention_window": [8]}), windowed, [random_tokens(30)])


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2"])
def test_rows_are_picked_before_the_vocabulary_projection(tiny, model_type):
    _, program = compiled(tiny(model_type)[0])
    [selection] = program.input("logit_rows").users
    assert selection.target == torch.ops.aten.index_select.default
    assert (value(selection).shape[-1], program.vocab_size) == (64, 256)
