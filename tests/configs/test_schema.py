import runpy
from pathlib import Path

import pydantic
import pytest
import torch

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
