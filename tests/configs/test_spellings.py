import pytest

from autodeploy import ConfigError
from autodeploy.configs.aliases import ALIASES, ALREADY_SO, NOT_NEEDED
from autodeploy.configs.layers import load_config
from autodeploy.configs.refusals import refusal
from autodeploy.configs.schema import Config
from autodeploy.runtime.buckets import Buckets
from tests.manual import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text="", **overrides):
        (tmp_path / "my.yaml").write_text(text)
        return load_config("any", tmp_path / "my.yaml", overrides)

    return load


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_model_len": "32k", "max_num_seqs": 3}, {"max_seq_len": 32_000, "max_batch_size": 3}),
        ({"max_model_len": -1, "max_num_batched_tokens": "2K"}, {"max_num_tokens": 2048}),
        ({"tensor_parallel_size": 2, "dtype": "half"}, {"world_size": 2, "dtype": "float16"}),
        (
            {"enable_prefix_caching": False, "kv_cache_dtype": "fp8_e4m3", "block_size": 16},
            {"kv_cache_config": {"enable_block_reuse": False, "dtype": "fp8", "tokens_per_block": 16}},
        ),
        ({"enforce_eager": True, "hf_overrides": {"a": 1}}, {"cuda_graph_config": None, "model_kwargs": {"a": 1}}),
        ({"enforce_eager": False, "block_size": None, "pipeline_parallel_size": 1, "runner": "pooling"}, {}),
        ({"limit_mm_per_prompt": {"image": 2, "video": 0}}, {"multimodal_config": {"max_images": 2}}),
        ({"structured_outputs_config": {"backend": "auto"}, "disable_log_requests": True}, {}),
        (
            {"speculative_config": {"method": "ngram", "rejection_sample_method": "standard"}},
            {"speculative_config": {"method": "suffix"}},
        ),
        ({"max_model_len": "64", "max_seq_len": 64}, {"max_seq_len": 64}),
    ],
)
def test_their_names_mean_ours_as_keywords_and_as_keys(load, theirs, ours):
    in_a_file = str(theirs).replace("None", "null")
    assert load(**theirs).model_dump() == load(in_a_file).model_dump() == load(**ours).model_dump()


def test_a_later_layer_wins_in_either_spelling(load):
    assert load("max_seq_len: 8", max_model_len=9).max_seq_len == 9
    assert load("max_model_len: 8", max_seq_len=9).max_seq_len == 9
    assert load("gpu_memory_utilization: 0.5", free_gpu_memory_fraction=0.3).gpu_memory_utilization is None
    assert load("\nblock_size: 8").origin("kv_cache_config.tokens_per_block").endswith("my.yaml:2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_seq_len: 8\nmax_model_len: 9", ":2: max_seq_len and max_model_len both set max_seq_len"),
        ("max-seq-len: 8\nmax_seq_len: 9", ":2: .*disagree"),
        ("block_size: 8\nkv_cache_config:\n  tokens_per_block: 4", "both set kv_cache_config.tokens_per_block"),
        ("enforce_eager: true\ncuda_graph_config: {batch_sizes: [1]}", "disagree"),
        ("gpu_memory_utilization: 0.5\nfree_gpu_memory_fraction: 0.5", ":1: .*both size the cache"),
        ("max_num_seqs: 0", ":1: max_num_seqs is 0, but should be greater than 0"),
        ("enforce_eager: maybe", ":1: enforce_eager is 'maybe', but should be true or false"),
        ("max_model_length: 8", "nearest valid one is max_model_len"),
        ("data_parallel_size: 2", ":1: data_parallel_size can only be 1. .*--replicas"),
        ("max_input_len: 8", ":1: max_input_len is not supported. max_seq_len limits"),
        ("limit_mm_per_prompt: {video: 1}", "since only images are served"),
        ("speculative_config: {method: ngram, prompt_lookup_max: 4}", "longest match"),
        ("speculative_config: {method: mtp, adaptve: false}", "nearest valid one is speculative_config.adaptive"),
        ("server:\n  api_key: secret", ":2: .*never comes from a file"),
        ("cuda_graph_config: {batch_sizes: [8], max_batch_size: 4}", "no batch_sizes above"),
    ],
)
def test_a_refusal_says_what_to_do(load, text, message):
    with pytest.raises(ConfigError, match=message) as error:
        load(text)
    assert "secret" not in str(error.value)


def test_the_tables_agree_with_the_settings():
    assert {alias.setting for alias in ALIASES.values()} <= set(Config.dotted_keys())
    assert not {*ALIASES, *NOT_NEEDED, *ALREADY_SO} & set(Config.dotted_keys())
    assert all(map(refusal, ALREADY_SO))


def test_the_manual_names_every_alias():
    page = (ROOT / "docs" / "migrating.md").read_text()
    assert [name for name in (*ALIASES, *NOT_NEEDED) if f"`{name.rpartition('.')[2]}`" not in page] == []


def test_graphs_are_captured_up_to_their_own_max_batch_size(load):
    graphs = load("cuda_graph_config: {max_batch_size: 12}").cuda_graph_config
    assert Buckets(graphs, 256, 8192).batch_sizes == [1, 2, 4, 8, 12]
    assert Buckets(graphs, 3, 8192).batch_sizes == [1, 2, 3]


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "my.yaml").write_text("model: weights\ntokenizer: org/name\nchat_template: chat.jinja")
    config = load_config(None, tmp_path / "my.yaml")
    assert (config.model, config.tokenizer) == (str(tmp_path / "weights"), "org/name")
    assert config.chat_template == str(tmp_path / "chat.jinja")
    assert load_config("other/model", tmp_path / "my.yaml").model == "other/model"


def test_a_folder_in_the_working_directory_does_not_stand_in_for_one_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "weights", "conf":
        (tmp_path / name).mkdir()
    (tmp_path / "conf" / "my.yaml").write_text("model: weights")
    with pytest.raises(ConfigError, match=r"my\.yaml:1: weights is a folder in the working directory"):
        load_config(None, "conf/my.yaml")
