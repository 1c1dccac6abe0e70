"""Each of model_kwargs takes effect or is refused, whichever spelling it and the file have."""

import json

import pytest

from autodeploy import CheckpointError, ConfigError, UnsupportedModelError
from autodeploy.model.files import ModelFiles
from autodeploy.model.model_config import read_config
from autodeploy.model.task import Task, read_task

SCALED = {"rope_type": "linear", "factor": 2.0}
FILES = {
    "transformers 4": {
        "rope_theta": 500.0,
        "rope_scaling": {"type": "linear", "factor": 2.0},
        "torch_dtype": "float16",
    },
    "transformers 5": {"rope_parameters": {**SCALED, "rope_theta": 500.0}, "dtype": "float16"},
}


@pytest.fixture
def read(tmp_path):
    def read(stored, trust_remote_code=False, **overrides):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **stored}))
        return read_config(ModelFiles("model", tmp_path, None), overrides, trust_remote_code)

    return read


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, ("linear", 4.0, 500.0)),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, ("dynamic", 4.0, 500.0)),
        ({"rope_parameters": {"rope_theta": 7.0}}, ("linear", 2.0, 7.0)),
        ({"rope_theta": 7.0}, ("linear", 2.0, 7.0)),
        ({"rope_scaling": None}, ("default", None, 500.0)),
    ],
)
def test_rope(read, file, overrides, rope):
    found = read(FILES[file], **overrides).rope_parameters
    assert (found["rope_type"], found.get("factor"), found["rope_theta"]) == rope


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_dtype(read, file, key):
    assert str(read(FILES[file], **{key: "bfloat16"}).dtype) == "torch.bfloat16"


def test_an_override_leaves_the_files_infinities_alone(read):
    stored = {"model_type": "mamba2", "time_step_limit": [0.0, {"__float__": "Infinity"}]}
    assert list(read(stored, num_hidden_layers=2).time_step_limit) == [0.0, float("inf")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_named(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}', encoding)
    with pytest.raises(CheckpointError, match="no byte-order mark"):
        read_config(ModelFiles("model", tmp_path, None), {}, False)


def test_an_alias_in_the_file_does_not_win(read):
    assert read({"model_type": "gpt2", "num_hidden_layers": 5}, n_layer=2).num_hidden_layers == 2


def test_a_multimodal_config_passes_the_decoders_keys_on(read):
    text = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    config = read({"model_type": "gemma3", "text_config": text}, num_hidden_layers=2).text_config
    assert (config.num_hidden_layers, config.layer_types) == (2, text["layer_types"][:2])


@pytest.mark.parametrize(
    ("stored", "overrides", "message"),
    [
        ({"model_type": "gemma3", "text_config": {}}, {"text_config": {"hiden_size": 8}}, "Did you mean hidden_size"),
        ({"model_type": "gemma3_text"}, {"rope_parameters": SCALED}, "by layer type"),
        (
            {"model_type": "gemma3_text", "rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
            {"rope_theta": 7.0},
            "no effect",
        ),
        ({}, {"rope_parameters": {"factor": 4.0}}, "Give a rope_type"),
        ({}, {"rope_parameters": SCALED, "rope_scaling": None}, "one setting"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(read, stored, overrides, message):
    with pytest.raises(ConfigError, match=message):
        read(stored, **overrides)


def test_a_known_architecture_under_a_new_type_needs_no_remote_code(read):
    renamed = {"model_type": "new_name", "architectures": ["LlamaForCausalLM"]}
    assert read({**renamed, "auto_map": {"AutoConfig": "code.LlamaConfig"}}).model_type == "llama"
    trusted = read({**renamed, "auto_map": {"AutoConfig": "code.LlamaConfig"}}, trust_remote_code=True, auto_map=None)
    assert (trusted.model_type, hasattr(trusted, "auto_map")) == ("llama", False)
    with pytest.raises(UnsupportedModelError, match="trust_remote_code"):
        read({**renamed, "auto_map": {"AutoConfig": "code.ChangedConfig"}})


def test_a_classifier_with_an_encoder_and_a_decoder_is_refused_for_that(read, tmp_path):
    files = ModelFiles("model", tmp_path, None)
    with pytest.raises(UnsupportedModelError, match="both an encoder and a decoder"):
        read_task(files, read({"model_type": "bart", "architectures": ["BartForSequenceClassification"]}))
    assert read_task(files, read({"model_type": "bart", "architectures": ["BartForCausalLM"]})) is Task.GENERATE
