"""Multi-head latent attention through the whole engine, against transformers."""

import pytest
import torch

from autodeploy.compiler.compiler import traced_program
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.attention.attention import attention
from autodeploy.custom_ops.attention.latent_attention import latent_attention
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.launch.kernel import planning_for
from autodeploy.errors import ConfigError
from autodeploy.transforms.cache_latent_attention import cache_latent_attention
from autodeploy.transforms.fuse_latent_rope import fuse_latent_rope
from autodeploy.transforms.graph import call, constants
from tests.engine.test_experts import (
    assert_cold_warm_and_chunked_runs_match,
    assert_runs_under_cuda_graphs,
    save_for_gpu,
)
from tests.engine.test_gpu import on_gpu
from tests.helpers import assert_matches, compiled, deploy, greedy, random_tokens
from tests.tiny import tiny_config

aten = torch.ops.aten
HEADS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "head_dim": 64}
LITE = {**HEADS, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None}
EXPERTS = {"n_routed_experts": 16, "num_experts_per_tok": 6, "moe_intermediate_size": 176, "first_k_dense_replace": 1}
GROUPED = {"n_group": 4, "topk_group": 3, "num_attention_heads": 40, "num_key_value_heads": 40, "q_lora_rank": 192}
LATER = ["fuse_latent_rope", "fuse_linears", "tabulate_positions"]
YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 0.7, "rope_theta": 1e4}


def pools(llm):
    return [(pool["kind"], pool["window"], pool["layers"], pool["bytes_per_token"]) for pool in llm.stats()["kv_pools"]]


@pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3"])
def test_cold_warm_and_chunked_runs(tiny, model_type):
    assert_cold_warm_and_chunked_runs_match(*tiny(model_type))


@pytest.mark.parametrize(
    ("model_type", "overrides", "settings"),
    [
        ("deepseek_v2", {"q_lora_rank": None, "rope_parameters": YARN, "attention_bias": True, "v_head_dim": 40}, {}),
        ("deepseek_v3", {}, {"kv_cache_config": {"layout": "contiguous"}}),
        ("minicpm3", {}, {}),
    ],
)
def test_only_the_latent_and_the_rotary_key_are_cached(tiny, model_type, overrides, settings):
    folder, model = tiny(model_type, **overrides)
    llm = deploy(folder, **settings)
    assert pools(llm) == [("mla", 0, 4, 4 * (32 + 8) * 4)]
    assert compiled(folder, **settings)[1].matches["fuse_latent_rope"] == 4
    assert_matches(llm, model, [random_tokens(20), random_tokens(3)])


def test_the_sizes_of_deepseek_v2_lite_cache_576_values(tmp_path):
    tiny_config("deepseek_v2", num_hidden_layers=1, **LITE).save_pretrained(tmp_path)
    [spec] = compiled(tmp_path, dtype="bfloat16")[1].caches.values()
    assert (spec.kind, spec.bytes_per_token) == ("mla", 576 * 2)


@pytest.mark.parametrize("window", [None, [5]])
def test_ordinary_attention_gives_the_same_from_a_larger_cache(tiny, window):
    def run(enabled):
        transforms = {"cache_latent_attention": {"enabled": enabled}}
        kv = {"max_attention_window": window, "tokens_per_block": 4}
        llm = deploy(tiny("deepseek_v3")[0], transforms=transforms, kv_cache_config=kv)
        output = llm.generate([random_tokens(20)], greedy(logprobs=0), use_tqdm=False)[0].outputs[0]
        return pools(llm)[0][-1], [{token: entry.logprob for token, entry in top.items()} for top in output.logprobs]

    (small, latent), (large, ordinary) = run(True), run(False)
    assert (small, large) == (4 * 40 * 4, 4 * 2 * 4 * 16 * 4)
    torch.testing.assert_close(latent, ordinary, atol=1e-3, rtol=0)


def test_each_layer_keeps_its_window(tiny):
    _, program = compiled(tiny("deepseek_v3")[0], kv_cache_config={"max_attention_window": [8, 4096]})
    assert [node.kwargs["window"] for node in program.calls(latent_attention)] == [8, 0] * 2


def test_a_sliding_layer_with_too_wide_a_latent_stays_on_the_kernels(tiny):
    folder, _ = tiny("deepseek_v3", num_hidden_layers=2, first_k_dense_replace=2, kv_lora_rank=520)
    with planning_for(CARDS["H100"].gpu):
        windows = {"max_attention_window": [8, 4096]}
        _, program = compiled(folder, dtype="bfloat16", max_seq_len=4096, kv_cache_config=windows)
    assert [pool.spec.kind for pool in program.pools] == ["mla", "sliding"]
    [slow_path] = program.costs.slow_paths
    assert slow_path.startswith("latent_attention (1 call)")


def test_the_backend_setting_covers_latent_attention(tiny):
    with pytest.raises(ConfigError, match="backend is cuda, but this is not a GPU"):
        compiled(tiny("deepseek_v3")[0], transforms={"insert_cached_attention": {"backend": "cuda"}})


def ancestor(node, target):
    return node if node.target == target else ancestor(node.args[0], target)


def add_a_bias(node):
    linear = ancestor(node.args[2], aten.linear.default)
    linear.args = (*linear.args[:2], call(linear, aten.select.int, linear.args[1], 1, 0))


def scale_the_keys(node):
    node.update_arg(1, call(node, aten.mul.Tensor, node.args[1], 2))


def take_values_from_other_columns(node):
    packing = ancestor(node.args[2], aten.select.int)
    heads = ancestor(packing, aten.transpose.int)
    packing.update_arg(0, call(packing, aten.slice.Tensor, heads, 3, 0, 16))


@pytest.mark.parametrize("spoil", [add_a_bias, scale_the_keys, take_values_from_other_columns])
def test_a_near_miss_is_left_to_ordinary_attention(tiny, spoil):
    folder, cpu = tiny("deepseek_v3")[0], torch.device("cpu")
    program = traced_program(compiled(folder)[0], load_config(str(folder), None, {}), cpu, 64)
    spoiled = program.calls(attention)[0]
    spoil(spoiled)
    assert cache_latent_attention(program) == 3
    assert spoiled.users


def fusable(tiny, model_type):
    return compiled(tiny(model_type)[0], transforms={name: {"enabled": False} for name in LATER})[1]


def turn_the_other_way(program):
    node = program.calls(aten.sub.Tensor)[0]
    node.args = node.args[::-1]


def turn_keys_by_other_angles(program):
    [swapped] = program.calls(aten.stack.default)[1].users
    [node] = swapped.users
    node.update_arg(1, call(node, aten.mul.Tensor, node.args[1], node.args[1]))


def swap_no_halves(program):
    [negated, _] = (node := next(iter(program.calls(aten.neg.default)[0].users))).args[0]
    node.update_arg(0, [negated, negated.args[0]])


@pytest.mark.parametrize(
    ("model_type", "spoil"),
    [("deepseek_v3", turn_the_other_way), ("deepseek_v2", turn_keys_by_other_angles), ("minicpm3", swap_no_halves)],
)
def test_another_rotation_is_not_fused(tiny, model_type, spoil):
    program = fusable(tiny, model_type)
    spoil(program)
    assert fuse_latent_rope(program) == 3


def test_the_transforms_verify_and_complex_angles_are_tabulated(tiny):
    folder = tiny("deepseek_v2")[0]
    deploy(folder, verify=True)
    program = compiled(folder)[1]
    assert constants(program.graph).issuperset(program.calls(aten.polar.default))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "sizes", "settings"),
    [
        ("deepseek_v2", {}, {}),
        ("deepseek_v2", {}, {"kv": {"layout": "contiguous"}}),
        ("deepseek_v3", GROUPED, {"max_num_tokens": 56}),
    ],
    ids=["paged", "contiguous", "chunked"],
)
def test_on_the_gpu(tmp_path, model_type, sizes, settings):
    model = save_for_gpu(tmp_path, model_type, **LITE | EXPERTS | sizes)
    assert_runs_under_cuda_graphs(
        tmp_path, model, ["rope_write_latent", "latent_linear", "prefill_attention"], **settings
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "itemsize"), [("auto", 2), ("fp8", 1)])
def test_traffic_of_every_length_compiles_nothing(tmp_path, dtype, itemsize):
    save_for_gpu(tmp_path, "deepseek_v2", **LITE | EXPERTS)
    with on_gpu(tmp_path, {"dtype": dtype}, max_seq_len=4096, max_num_tokens=3000) as llm:
        assert pools(llm) == [("mla", 0, 2, 2 * 576 * itemsize)]
        for length in [*range(1, 70), *range(70, 4094, 97), 4094]:
            llm.generate([random_tokens(length, length, 4096)], greedy(2), use_tqdm=False)
        assert llm.stats()["compiles_after_warmup"] == 0
