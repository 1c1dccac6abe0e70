import json
import runpy
from contextlib import nullcontext
from pathlib import Path

import jsonschema
import pydantic
import pytest
import torch
import yaml

from autodeploy import ConfigError
from autodeploy.configs.json_schema import registry_schema, settings_schema
from autodeploy.configs.layers import load_config
from autodeploy.configs.registry import FOLDER
from autodeploy.configs.schema import Config
from autodeploy.configs.yaml_file import read_yaml


def test_default_yaml_lists_every_setting_with_the_schemas_default():
    assert read_yaml(FOLDER / "default.yaml").data | {"transforms": {}} == Config().model_dump()


def test_settings_are_frozen():
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        Config().kv_cache_config.max_tokens = 64


def test_torch_objects_stand_for_their_names():
    config = Config(dtype=torch.bfloat16, device=torch.device("cuda", 1))
    assert (config.dtype, config.device) == ("bfloat16", "cuda:1")


def test_the_manual_is_current():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "settings_doc.py")
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["updated"](page), "run .venv/bin/python scripts/settings_doc.py"
    assert json.loads(script["SCHEMA"].read_text()) == settings_schema(), "run .venv/bin/python scripts/settings_doc.py"


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("", True),
        ((FOLDER / "default.yaml").read_text(), True),
        ("{max-model-len: 32k, dtype: half, enforce_eager: true, port: 1, runner: pooling}", True),
        ("{plugins: a.py, transforms: {a: false, b: null}, cuda_graph_config: false, kv_cache_config: null}", True),
        ("{limit_mm_per_prompt: {image: 2, video: 0}, structured_outputs_config: {backend: auto}}", True),
        ("limit_mm_per_prompt: {video: 1}", False),
        ("max_seqlen: 8", False),
        ("block_size: 0", False),
        ("server: {api_key: secret}", False),
        ("kv_cache_config: {dtype: int4}", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_json_schema_judges_a_file_as_we_do(tmp_path, text, valid):
    (tmp_path / "my.yaml").write_text(text)
    assert jsonschema.Draft202012Validator(settings_schema()).is_valid(yaml.safe_load(text)) == valid
    with nullcontext() if valid else pytest.raises(ConfigError):
        load_config("any", tmp_path / "my.yaml")


def test_our_registry_fits_its_json_schema():
    jsonschema.validate(read_yaml(FOLDER / "models.yaml").data, registry_schema())
