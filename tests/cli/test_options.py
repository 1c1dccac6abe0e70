import subprocess
import sys
from pathlib import Path

import pytest

from autodeploy.cli.app import COMMANDS
from autodeploy.configs.schema import Config


def test_a_flag_beats_the_file_and_set_keeps_the_other_keys(autodeploy):
    Path("my.yaml").write_text("max_batch_size: 1\nkv_cache_config: {tokens_per_block: 4}\n")
    flags = ["--config", "my.yaml", "--max-batch-size", 8, "--set", "kv_cache_config.max_tokens=64"]
    report = autodeploy("config", "any", *flags, "--json").json()
    assert report["settings"]["max_batch_size"] == 8
    assert report["settings"]["kv_cache_config"].items() >= {"tokens_per_block": 4, "max_tokens": 64}.items()
    assert report["origins"]["max_batch_size"] == "an argument"
    assert report["origins"]["kv_cache_config.tokens_per_block"] == "my.yaml:2"


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        (["--max-seq-len", "64"], "max_seq_len", 64),
        (["--max_seq_len=64"], "max_seq_len", 64),
        (["--no_enable_chunked_prefill"], "enable_chunked_prefill", False),
        (["--trust-remote-code"], "trust_remote_code", True),
        (["--revision", "12e4567"], "revision", "12e4567"),
        (["--device", "cuda:1"], "device", "cuda:1"),
        (["--cuda-graph-config", "null"], "cuda_graph_config", None),
        (
            ["--model_kwargs", "{n_layer: 2}", "--set", "model_kwargs.eps=1e-5"],
            "model_kwargs",
            {"n_layer": 2, "eps": 1e-5},
        ),
        (["--plugins", "json", "--plugins", "math"], "plugins", ["json", "math"]),
    ],
)
def test_a_flag_sets_its_setting(autodeploy, flags, key, value):
    assert autodeploy("config", "any", *flags, "--json").json()["settings"][key] == value


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "max_seqlen=8"], "nearest valid one is max_seq_len"),
        (["--set", "max_seq_len"], "--set takes KEY=VALUE"),
        (["--set", "model=other"], "unknown setting model"),
        (["--set", "model_kwargs={a: 1}", "--set", "model_kwargs={b: 1}"], "given twice"),
        (["--max-batch-size", "many"], "should be a valid integer"),
        (["--model-kwargs", "{a: 1"], "invalid YAML"),
        (["--config", "absent.yaml"], "absent.yaml: No such file"),
    ],
)
def test_a_mistake_exits_2_with_one_line(autodeploy, flags, message):
    status, out, err = autodeploy("generate", "any", "Hello", *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("command", [command.__name__ for command in COMMANDS])
def test_help_lists_every_setting_without_importing_torch(command):
    run = [sys.executable, "-X", "importtime", "-m", "autodeploy", command, "--help"]
    result = subprocess.run(run, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}
    assert all(f"--{name.replace('_', '-')}" in result.stdout for name in Config.model_fields)
