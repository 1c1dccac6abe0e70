from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from autodeploy import ConfigError
from autodeploy.compiler.compiler import rewrites
from autodeploy.compiler.verify.rounding import compare
from autodeploy.compiler.verify.sample import Sample
from autodeploy.compiler.verify.verdict import verify
from autodeploy.configs import registry
from autodeploy.configs.layers import load_config
from autodeploy.model.source import Source
from autodeploy.transforms.plugins import load_plugins
from tests.helpers import compiled, deploy, greedy, save_model
from tests.tiny import tiny_config

FAULTS = str(Path(__file__).with_name("faults.py"))
MODELS = Path(__file__).parents[2] / "models"
FIRST, CACHED = {"before": "normalize_sliding_window"}, {"after": "group_kv_pools"}


def verdicts(folder, only=None, **settings):
    settings = {"device": "cpu", "max_seq_len": 128, "plugins": [FAULTS], **settings}
    config = load_config(str(folder), None, settings)
    load_plugins(config)
    device = torch.device(config.device)
    source = Source(str(folder), config, device)
    found = {}
    for rewrite in rewrites(source, config, device, config.max_seq_len):
        if only in (None, rewrite.stage.name):
            found[rewrite.stage.name] = verify(rewrite.before, rewrite.after, source)
            if only:
                break
    return found


def assert_sound(folder, **settings):
    found = verdicts(folder, **settings)
    assert {name: verdict.fault for name, verdict in found.items() if verdict.fault} == {}
    assert found["insert_cached_attention"].compared + found["cache_latent_attention"].compared
    assert found["fuse_norms"].compared


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Only a config, with the usual initializer_range, softcaps and epsilon, under which faults are faint."""
    folder = tmp_path_factory.mktemp("gemma")
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    config = tiny_config(
        "gemma2", sliding_window=512, query_pre_attn_scalar=16, num_hidden_layers=3, layer_types=layers
    )
    config.save_pretrained(folder)
    return folder


def planted(folder, name, place, **settings):
    settings = {"load_format": "dummy", "max_seq_len": 1024, "transforms": {name: place}, **settings}
    return verdicts(folder, name, **settings)[name]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("name", "place", "node"),
    [
        ("wrong_epsilon", FIRST, "add"),
        ("swapped_gate_and_up", FIRST, "linear"),
        ("window_off_by_one", FIRST, "masked_attention"),
        ("window_off_by_one", CACHED, "cached_attention"),
        ("dropped_softcap", FIRST, "masked_attention_1"),
        ("dropped_softcap", CACHED, "cached_attention"),
        ("dropped_final_softcap", FIRST, "div"),
    ],
)
def test_a_planted_fault_is_found_at_its_node(gemma, name, place, node, dtype):
    verdict = planted(gemma, name, place, dtype=dtype)
    assert verdict.fault
    assert verdict.node.startswith(node)


@pytest.mark.parametrize("dtype", ["float32", "float16"])  # one token in 512 is within bfloat16's bound
def test_a_window_that_is_wrong_inside_an_op_is_found(gemma, dtype):
    assert planted(gemma, "hidden_window_off_by_one", FIRST, dtype=dtype).node == "attend_to_one_less"


@pytest.mark.parametrize(
    ("name", "place", "words"),
    [
        ("dropped_write", CACHED, "cached_attention"),
        ("shared_cache", CACHED, "cached_attention"),
        ("ignored_decodes", CACHED, "cached_attention"),
        ("not_finite", FIRST, "no longer finite"),
        ("fixed_token_count", FIRST, "cannot run"),
    ],
)
def test_faults_of_caching_and_crashes_are_found(gemma, name, place, words):
    assert words in planted(gemma, name, place).fault


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["move_scale_to_queries", "add_nothing_with_plain_fx"])
def test_a_right_transform_passes_even_if_values_differ_on_the_way(gemma, name, dtype):
    verdict = planted(gemma, name, FIRST, dtype=dtype, max_seq_len=128)
    assert verdict.fault is None
    assert verdict.compared


def test_the_setting_refuses_a_guilty_pipeline_and_leaves_a_sound_one_alone(tiny):
    folder, _ = tiny("llama", num_hidden_layers=2)
    with pytest.raises(ConfigError, match=r"transform swapped_gate_and_up changes .* node linear_\d+ \(modeling_llama"):
        deploy(folder, verify=True, plugins=[FAULTS], transforms={"swapped_gate_and_up": FIRST})
    checked, plain = (deploy(folder, verify=on).generate([[5, 6]], greedy(), use_tqdm=False) for on in (True, False))
    assert checked == plain


def test_a_broken_graph_names_its_transform(tiny):
    with pytest.raises(ConfigError, match="use_before_definition leaves a broken graph"):
        deploy(tiny("llama", num_hidden_layers=2)[0], plugins=[FAULTS], transforms={"use_before_definition": FIRST})


def test_a_rotation_in_the_wrong_direction_shows_in_complex_numbers():
    rotations = torch.polar(torch.ones(4, 3), torch.arange(12.0).view(4, 3))
    error, bound = compare(rotations.conj(), rotations.conj(), rotations, 0, torch.float32)
    assert error > bound


def first_and_last_layer(model_type, **overrides):
    """Two layers have each fusion within a layer and across two, and both kinds of layer where there are two."""
    whole = vars(tiny_config(model_type, **overrides))
    kinds = {name: listed for name, listed in whole.items() if name.endswith("layer_types") and listed}
    assert all({*listed} == {listed[0], listed[-1]} for listed in kinds.values())
    ends = {name: [listed[0], listed[-1]] for name, listed in kinds.items()}
    return tiny_config(model_type, num_hidden_layers=2, **ends, **overrides)


def test_the_default_pipeline_passes_for_each_registry_architecture(tmp_path):
    names = [MODELS / own if (own := entry.test.random_weights) else entry.name for entry in registry.entries()]
    for model_type, config in {each.model_type: each for each in map(AutoConfig.from_pretrained, names)}.items():
        kind = {"architectures": config.architectures, **({"is_decoder": False} if model_type == "bert" else {})}
        first_and_last_layer(model_type, **kind).save_pretrained(tmp_path / model_type)
        assert_sound(tmp_path / model_type, load_format="dummy")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", ["gemma2", "gpt2", "deepseek_v2"])
def test_the_default_pipeline_passes_in_half_precision(tiny, model_type, device):
    assert_sound(tiny(model_type)[0], dtype="bfloat16", device=device)


def test_the_default_pipeline_passes_for_a_half_precision_checkpoint_in_float32(tmp_path):
    save_model(tmp_path, tiny_config("llama", num_hidden_layers=2)).bfloat16().save_pretrained(tmp_path)
    assert_sound(tmp_path, dtype="float32")


def test_the_default_pipeline_passes_with_slabs(tiny):
    assert_sound(tiny("mistral", num_hidden_layers=2)[0], kv_cache_config={"layout": "contiguous"})


@pytest.fixture(scope="module")
def program(tiny):
    return compiled(tiny("gemma2")[0], max_seq_len=200, kv_cache_config={"tokens_per_block": 8})[1]


@settings(max_examples=20)
@given(longest=st.integers(5, 300))
def test_the_steps_serve_every_token_of_the_sample_at_its_position(program, longest):
    sample = Sample(program, longest, 256, generates=True)
    _, steps = sample.serve(program)
    assert set(torch.cat([each.rows for each in steps]).tolist()) == set(range(sample.tokens))
    for _, rows, inputs in steps:
        assert all(torch.equal(inputs[name], sample.inputs[name][rows]) for name in ("tokens", "positions"))
    assert {length > 1 for step, *_ in steps for length in step.lengths} == {True, False}
