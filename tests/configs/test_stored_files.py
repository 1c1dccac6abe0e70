"""Settings and registry files as each release wrote them. Users keep copies, so these files are never edited."""

from pathlib import Path

import pytest
import yaml

from autodeploy.configs import registry
from autodeploy.configs.layers import load_config
from autodeploy.transforms import pipeline

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())


def assert_holds(loaded, stored):
    if isinstance(stored, dict):
        for key, item in stored.items():
            assert_holds(loaded[key], item)
    elif isinstance(stored, list):
        for own, item in zip(loaded, stored, strict=True):
            assert_holds(own, item)
    else:
        assert loaded == stored


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_copy_of_the_defaults_opens_whole_and_keeps_todays_transforms(release):
    file = release / "default.yaml"
    config = load_config("any/model", file)
    assert_holds(config.model_dump(), yaml.safe_load(file.read_text()))
    assert pipeline.stages(config) == pipeline.stages(load_config("any/model"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_registry_opens_whole(release):
    file = release / "models.yaml"
    entries = [entry.model_dump() for entry in registry.entries(file)]
    assert_holds(entries, yaml.safe_load(file.read_text())["models"])
    config = load_config("google/gemma-3-1b-it", None, {"registry_file": str(file)})
    assert config.origin("kv_cache_config.avg_seq_len").endswith("gemma3_1b.yaml:4")
