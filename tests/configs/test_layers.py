from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.configs.layers import load_config
from autodeploy.configs.schema import KvCacheConfig
from autodeploy.errors import ConfigError

DEFAULTS = load_config("any")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads the texts as the files 1.yaml, 2.yaml and so on."""
    monkeypatch.chdir(tmp_path)

    def load(*texts, model="any", **overrides):
        files = [Path(f"{number}.yaml") for number in range(1, len(texts) + 1)]
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        return load_config(model, files, overrides)

    return load


def test_false_turns_off_what_is_on_by_default(load):
    config = load("enable_chunked_prefill: false\nkv_cache_config: {enable_block_reuse: 'false'}")
    assert config.enable_chunked_prefill is False
    assert config.kv_cache_config.enable_block_reuse is False


def test_later_layers_win_and_each_value_knows_its_origin(load):
    config = load(
        "max_batch_size: 1\nmax_num_tokens: 16\nkv_cache_config:\n  tokens_per_block: 4\n",
        "\nmax_num_tokens: 32\n",
        model="google/gemma-3-1b-it",
        max_batch_size=8,
    )
    assert (config.max_batch_size, config.origin("max_batch_size")) == (8, "an argument")
    assert (config.max_num_tokens, config.origin("max_num_tokens")) == (32, "2.yaml:2")
    assert config.origin("kv_cache_config.tokens_per_block") == "1.yaml:4"
    assert config.origin("kv_cache_config.avg_seq_len").startswith("configs/gemma3_1b.yaml:")
    assert config.origin("kv_cache_config.layout").startswith("configs/default.yaml:")


@pytest.mark.parametrize(
    "override",
    [
        {"kv_cache_config.max_tokens": 64},
        {"kv_cache_config": {"max_tokens": 64}},
        {"kv_cache_config": KvCacheConfig(max_tokens=64)},
    ],
)
def test_a_nested_override_keeps_the_other_keys(load, override):
    config = load("kv_cache_config: {tokens_per_block: 4}", **override)
    assert config.kv_cache_config == KvCacheConfig(tokens_per_block=4, max_tokens=64)


@pytest.mark.parametrize(
    "text", ["", "# nothing\n", "---\n", "kv_cache_config:\ntransforms:\nmodel_kwargs:\nplugins:\n"]
)
def test_an_empty_file_or_section_changes_nothing(load, text):
    assert load(text).model_dump() == DEFAULTS.model_dump()


def test_other_spellings_are_read_as_meant(load):
    config = load(
        "dtype: BFloat16\ndevice: CUDA:1\nmax_seq_len: '2048'\nmodel_kwargs: {rms_norm_eps: 1e-5}\n"
        "kv_cache_config: {free_gpu_memory_fraction: 8e-1}\nscheduler_config: {context_chunking_policy: equal_progress}"
    )
    assert (config.dtype, config.device, config.max_seq_len) == ("bfloat16", "cuda:1", 2048)
    assert config.model_kwargs == {"rms_norm_eps": 1e-5}
    assert config.kv_cache_config.free_gpu_memory_fraction == 0.8
    assert config.scheduler_config.context_chunking_policy == "EQUAL_PROGRESS"


@pytest.mark.parametrize("off", ["null", "false"])
def test_graphs_turn_off_and_on_again(load, off):
    assert load(f"cuda_graph_config: {off}").cuda_graph_config is None
    config = load(f"cuda_graph_config: {off}", "cuda_graph_config: {batch_sizes: [1, 4]}")
    assert (config.cuda_graph_config.batch_sizes, config.cuda_graph_config.enable_padding) == ([1, 4], True)


def test_transforms_merge_in_order_and_keep_their_options(load):
    first = next(iter(DEFAULTS.transforms))
    config = load(f"transforms:\n  mine: {{depth: 2}}\n  bare:\n  {first}:\n", "transforms:\n  mine: false\n")
    assert list(config.transforms) == [*DEFAULTS.transforms, "mine", "bare"]
    assert config.transforms["mine"] == {"depth": 2, "enabled": False}
    assert config.transforms["bare"] == {}
    assert config.origin("transforms.mine.depth") == "1.yaml:2"
    assert config.origin("transforms.mine.enabled") == "2.yaml:2"


@pytest.mark.parametrize(("text", "others"), [("[mine.py, some.module]", ["some.module"]), ("mine.py", [])])
def test_a_plugin_file_is_relative_to_the_yaml_that_names_it(tmp_path, text, others):
    (tmp_path / "my.yaml").write_text(f"plugins: {text}")
    assert load_config("any", tmp_path / "my.yaml").plugins == [str(tmp_path / "mine.py"), *others]


def test_a_plugin_argument_may_be_a_path():
    assert load_config("any", overrides={"plugins": [Path("mine.py")]}).plugins == ["mine.py"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dtype: auto\nmax_seqlen: 8", "1.yaml:2: unknown setting max_seqlen. The nearest valid one is max_seq_len."),
        ("kv_cache_config:\n  max_token: 8", "1.yaml:2: .*kv_cache_config.max_token. .* kv_cache_config.max_tokens."),
        ("tokens_per_block: 8", "1.yaml:1: .* is kv_cache_config.tokens_per_block."),
        ("Max-Batch-Size: 8", "1.yaml:1: .* is max_batch_size."),
        ("kv_cache_config.layout: paged", "1.yaml:1: .*nested keys"),
        ("max_batch_size: 1\nmax_batch_size: 2", "1.yaml:2: max_batch_size is already set at 1.yaml:1"),
        ("kv_cache_config:\n\tlayout: paged", "1.yaml:2: .*tab"),
        ("max_batch_size: 0", "1.yaml:1: max_batch_size is 0, but should be greater than 0."),
        ("max_batch_size: true", "1.yaml:1: .*should be a number"),
        ("max_batch_size: 1.5", "1.yaml:1: .*should be a valid integer"),
        ("dtype: int4", "1.yaml:1: .*'bfloat16'"),
        ("device: gpu", "1.yaml:1: .*'cuda:N'"),
        ("revision: 1.10", "1.yaml:1: .*in quotes"),
        ("cuda_graph_config:\n  batch_sizes:\n  - 1\n  - -2", "1.yaml:2: cuda_graph_config.batch_sizes.1 is -2"),
        ("transforms: [a, b]", "1.yaml:1: transforms .*should be a mapping"),
        ("quantization: awq", "1.yaml:1: quantization is 'awq', but should be 'fp8'"),
        ("max_batch_size=8", "1.yaml:1: expected lines of 'setting: value'"),
    ],
)
def test_a_mistake_names_its_file_line_and_remedy(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_a_missing_file_and_a_mapping_in_its_place_are_refused():
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_config("any", "absent.yaml")
    with pytest.raises(ConfigError, match="as keywords"):
        load_config("any", {"max_seq_len": 8})


def test_loading_leaves_its_arguments_alone():
    overrides = {"model_kwargs": {"rope": {"factor": 2}}, "model_kwargs.rope.type": "linear"}
    assert load_config("any", overrides=overrides).model_kwargs == {"rope": {"factor": 2, "type": "linear"}}
    assert overrides["model_kwargs"] == {"rope": {"factor": 2}}


SIZES = st.dictionaries(st.sampled_from(["tokens_per_block", "max_tokens", "avg_seq_len"]), st.integers(1, 99))


@given(st.lists(SIZES, max_size=4))
def test_a_key_comes_from_the_last_file_that_has_it(tmp_path_factory, layers):
    files = [tmp_path_factory.getbasetemp() / f"layer{index}.yaml" for index in range(len(layers))]
    expected = {}
    for file, layer in zip(files, layers, strict=True):
        file.write_text(yaml.safe_dump({"kv_cache_config": layer}, sort_keys=False))
        expected |= {key: (value, f"{file}:{line}") for line, (key, value) in enumerate(layer.items(), start=2)}
    config = load_config("any", files)
    assert config.kv_cache_config == KvCacheConfig(**{key: value for key, (value, _) in expected.items()})
    assert all(config.origin(f"kv_cache_config.{key}") == place for key, (_, place) in expected.items())


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=2),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(DEFAULTS.dotted_keys()), VALUES, max_size=3))
def test_any_argument_is_accepted_or_blamed(overrides):
    try:
        load_config("any", overrides=overrides)
    except ConfigError as error:
        assert str(error).startswith("an argument: ")


def test_a_quoted_switch_of_a_transform_is_a_boolean_for_every_reader():
    config = load_config("any/model", None, {"transforms.quantize_fp8.enabled": "false"})
    assert config.transforms["quantize_fp8"] == {"enabled": False}


def test_an_empty_section_within_another_changes_nothing(tmp_path):
    (tmp_path / "my.yaml").write_text("kv_cache_config:\n  block_reuse_config:\n    # snapshot_interval: 64\n")
    assert load_config("any/model", tmp_path / "my.yaml").model_dump() == load_config("any/model").model_dump()
