import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from autodeploy import __version__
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
        (["--max-model-len", "2K"], "max_seq_len", 2048),
        (["-tp", "2"], "world_size", 2),
        (["--tp_size=2", "--pp_size", "1"], "world_size", 2),
        (["--enforce-eager", "--dtype", "half"], "cuda_graph_config", None),
        (["--hf-overrides", '{"a": 1}', "--hf-overrides.b", "2"], "model_kwargs", {"a": 1, "b": 2}),
        (["--chat-template", "{{ messages }}"], "chat_template", "{{ messages }}"),
        (["--model", "other"], "model", "any"),
    ],
)
def test_a_flag_sets_its_setting(autodeploy, flags, key, value):
    assert autodeploy("config", "any", *flags, "--json").json()["settings"][key] == value


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "max_seqlen=8"], "nearest valid one is max_seq_len"),
        (["--set", "max_seq_len"], "--set takes KEY=VALUE"),
        (["--max-model-len", "8", "--max-seq-len", "9"], "max_seq_len and max_model_len both set max_seq_len"),
        (["--pipeline-parallel-size", "2"], "can only be 1. A model is split in one way"),
        (["--max-seq-len-to-capture", "2"], "max_seq_len_to_capture is not supported. Set cuda_graph_config"),
        (["--compilation-config.level=3"], "compilation_config is not supported"),
        (["--block-size"], "--block-size needs a value"),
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


def test_vllms_command_line_serves(autodeploy, monkeypatch):
    configs = []
    monkeypatch.setattr("autodeploy.server.run.run", lambda model, config, key: configs.append(config))
    Path("deploy.yaml").write_text("model: a/b\nport: 1\nserver: {max_queue: 7}\nmax-num-seqs: 3")
    flags = "--served-model-name x y --no-enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes"
    flags += " --allowed-media-domains a.org b.org --limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video 0"
    result = autodeploy("serve", "c/d", *flags.split(), "--config", "deploy.yaml", "--port", 2, "--host", "::1")
    assert result.err.count("is not needed") == 2
    [config] = configs
    assert (config.model, config.max_batch_size, config.kv_cache_config.enable_block_reuse) == ("c/d", 3, False)
    images = config.multimodal_config
    assert (images.allowed_media_domains, images.max_images) == (["a.org", "b.org"], 2)
    expected = {"host": "::1", "port": 2, "max_queue": 7, "served_model_name": ["x", "y"]}
    assert config.server.model_dump().items() >= expected.items()


@pytest.mark.parametrize(
    ("words", "model", "texts"),
    [
        ("--config my.yaml Hello", "a/b", ["Hello"]),
        ("Hello --config my.yaml", "a/b", ["Hello"]),
        ("--config my.yaml Hello there", "a/b", ["Hello", "there"]),
        ("--config my.yaml c/d Hello", "c/d", ["Hello"]),
        ("gpt2 Hello --config my.yaml", "gpt2", ["Hello"]),
        ("--config my.yaml -- --enforce-eager", "a/b", ["--enforce-eager"]),
    ],
)
def test_the_first_word_may_be_a_text_when_the_settings_name_the_model(autodeploy, monkeypatch, words, model, texts):
    def encode(target, texts: list[str] = typer.Argument(None), source: str = ""):  # noqa: B008
        print(json.dumps([target.model, texts]))
        raise typer.Exit

    monkeypatch.setattr("autodeploy.cli.app.COMMANDS", [encode])
    Path("my.yaml").write_text("model: a/b")
    assert autodeploy("encode", *words.split()).json() == [model, texts]


def test_a_model_must_be_named_and_a_json_log_says_so_in_json(autodeploy):
    status, _, err = autodeploy("config", "--log-format", "json")
    assert (status, json.loads(err)["level"]) == (2, "error")
    assert "No model is named" in err


def test_the_version(autodeploy):
    assert autodeploy("--version") == (0, f"autodeploy {__version__}\n", "")


def test_help_lists_every_setting_without_importing_torch():
    program = """
import sys
from autodeploy.cli.app import COMMANDS, run
for command in COMMANDS:
    try:
        run([command.__name__, "--help"])
    except SystemExit:
        pass
assert not sys.modules.keys() & {"torch", "transformers"}
"""
    run = [sys.executable, "-c", program]
    result = subprocess.run(run, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    pages = result.stdout.split("Usage: ")[1:]
    assert len(pages) == len(COMMANDS)
    assert all(f"--{name.replace('_', '-')}" in page for name in Config.model_fields for page in pages)
