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
    assert registry.files_for("Google/Gemma-3-1B-it") == ["gemma3_1b.yaml"]
    assert registry.files_for("someone/else") == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"models\.yaml: .*models"),
        ("models:\n- name: a/b\n- name:", r"models\.yaml:3: models\.1\.name"),
        ("models:\n- name: a/b\n  yaml_extras: []", r"models\.yaml:3: .*yaml_extras"),
        ("models:\n- name: a/b\n  references:\n  - {task: t, samples: 1, source: s}", r"models\.yaml:4: .*scores"),
        ("models:\n- name: a/b\n- name: A/B", r"models\.yaml:3: A/B .*models\.yaml:2"),
    ],
)
def test_a_mistake_in_the_registry_is_given_with_its_line(tmp_path, monkeypatch, text, message):
    (tmp_path / "models.yaml").write_text(text)
    monkeypatch.setattr(registry, "FOLDER", tmp_path)
    with pytest.raises(ConfigError, match=message):
        registry.entries()
