from pathlib import Path

import pytest

from autodeploy import ConfigError
from autodeploy.configs import registry
from autodeploy.configs.layers import load_config


@pytest.mark.parametrize("entry", registry.entries(), ids=lambda entry: entry.name)
def test_an_entry_is_complete_and_its_test_settings_stay_out_of_deployments(entry):
    deployed = load_config(entry.name)
    tested = load_config(entry.name, overrides=entry.test.settings)
    assert all(getattr(deployed, key) != getattr(tested, key) for key in entry.test.settings)
    if entry.test.random_weights:
        assert (Path(__file__).parents[1] / "models" / entry.test.random_weights / "config.json").is_file()


def test_every_file_belongs_to_a_model():
    used = {file for entry in registry.entries() for file in entry.yaml_extra}
    assert {file.name for file in registry.FOLDER.glob("*.yaml")} == {"default.yaml", "models.yaml", *used}


def test_a_model_is_found_in_any_letter_case_and_needs_no_entry():
    assert registry.entries_for("Google/Gemma-3-1B-it", [])[0].yaml_extra == ["gemma3_1b.yaml"]
    assert registry.entries_for("someone/else", []) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: a/b", r"models\.yaml:1: models: .*list"),
        ("- a/b", r"models\.yaml:1: .*`- name: org/model`"),
        ("- name: a\n  settings: {model: b}", r"models\.yaml:1: .*beside `name`"),
        ("models:\n- name: a/b\n- name:", r"models\.yaml:3: models\.1\.name"),
        ("models:\n- name: a/b\n  yaml_extras: []", r"models\.yaml:3: .*yaml_extras"),
        ("models:\n- name: a/b\n  references:\n  - {task: t, samples: 1, source: s}", r"models\.yaml:4: .*scores"),
        ("models:\n- name: a/b\n- name: A/B", r"models\.yaml:3: A/B .*models\.yaml:2"),
    ],
)
def test_a_mistake_in_the_registry_is_given_with_its_line(tmp_path, text, message):
    (tmp_path / "models.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        registry.entries(tmp_path / "models.yaml")


OWN = """
models:
  - name: google/gemma-3-1b-it
    yaml_extra: small.yaml
    settings: {max_num_seqs: 3}
  - name: tuned
    settings:
      max_seq_len: 64
  - name: tuned-fp8
    model: ./tuned
    settings: {quantization: fp8}
  - name: broken/entry
    settings:
      max_seq_len: long
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "small.yaml").write_text("max_batch_size: 2\nmax_num_tokens: 16")
    (tmp_path / "own.yaml").write_text(OWN)
    return tmp_path / "own.yaml"


def test_a_users_entry_lies_over_ours_and_under_the_users_settings(own, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_REGISTRY", str(own))
    config = load_config("google/gemma-3-1b-it")
    assert (config.kv_cache_config.avg_seq_len, config.max_batch_size, config.max_num_tokens) == (4096, 3, 16)
    assert config.origin("max_batch_size") == f"{own}:5"
    assert load_config("google/gemma-3-1b-it", None, {"max_batch_size": 9}).max_batch_size == 9


def test_a_folder_is_found_by_any_path_and_a_variant_adds_to_it(own):
    settings = {"registry_file": own}
    assert load_config(own.parent / "tuned" / ".." / "tuned", None, settings).max_seq_len == 64
    variant = load_config("tuned-fp8", None, settings)
    assert (variant.model, variant.max_seq_len, variant.quantization) == (str(own.parent / "tuned"), 64, "fp8")
    assert variant.server.served_model_name == "tuned-fp8"


def test_a_mistake_in_an_entrys_settings_has_its_line(own):
    with pytest.raises(ConfigError, match=r"own\.yaml:14: max_seq_len is 'long'"):
        load_config("broken/entry", None, {"registry_file": own})
