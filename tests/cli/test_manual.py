"""The manual's examples. For speed, one tiny model with SmolLM2's tokenizer stands in for the language models.

What needs a GPU, more processes or a data set is only parsed. The wheel's tests run the server's example.
"""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

from autodeploy.configs.layers import load_config
from autodeploy.configs.registry import Entry, Registry
from tests.helpers import save_tiny
from tests.manual import PAGES, ROOT, examples

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LANGUAGE_MODELS = re.compile(f"{SMOLLM2}|openai-community/gpt2|Qwen/Qwen3-0.6B")
SMALL_MODELS = re.compile(f"{LANGUAGE_MODELS.pattern}|MiniLM|^config ")
ONLY_PARSED = re.compile(r"^(serve|eval) |--registry|--url|world.size|cuda|OpenAI\(")
LINES = [line for _, code in examples("sh") for line in code.replace("\\\n", " ").splitlines()]
COMMANDS = sorted({found[1] for line in LINES if (found := re.search(r"(?:^|/|-m )autodeploy (\w+ .*)", line))})


@pytest.fixture(scope="module")
def with_stand_in(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("stand-in"), AutoTokenizer.from_pretrained(SMOLLM2)
    save_tiny(folder, "llama", num_hidden_layers=1, vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"max_new_tokens": 16, "eos_token_id": 2}')
    return lambda text: LANGUAGE_MODELS.sub(str(folder), text)


def runs(example):
    return SMALL_MODELS.search(example) and not ONLY_PARSED.search(example)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command(autodeploy, with_stand_in, monkeypatch, command):
    [requests] = [code for page, code in examples("json") if page == "cli.md"]
    Path("requests.jsonl").write_text(requests)
    if runs(command):
        status, out, err = autodeploy(*shlex.split(with_stand_in(command), comments=True))
        assert status == 0, err
        assert out or Path("results.jsonl").read_text()
    else:
        for name in re.findall(r"\S+\.yaml", command):
            Path(name).touch()
        monkeypatch.setattr("autodeploy.cli.options.Target", lambda *_: sys.exit("its options and settings are valid"))
        assert autodeploy(*shlex.split(command, comments=True)).status == "its options and settings are valid"


@pytest.mark.parametrize(("page", "code"), examples("python"), ids=lambda text: text[:20])
def test_a_program(with_stand_in, page, code):
    program = compile(with_stand_in(code), page, "exec")
    if runs(code) or not re.search(r"LLM\(|OpenAI\(|Anthropic\(|@transform", code):  # explain's tests run the transform
        exec(program, {"__name__": "__main__"})


@pytest.mark.parametrize(("page", "code"), examples("yaml"), ids=lambda text: text[:20])
def test_a_yaml_file(tmp_path, page, code):
    match yaml.safe_load(code):
        case [entry]:
            Entry.model_validate(entry)
        case {"models": _}:
            Registry.model_validate(yaml.safe_load(code))
        case {"jobs": _}:
            pass  # eval's tests run its commands.
        case {"applications": _}:
            schema = pytest.importorskip("ray.serve.schema")
            from autodeploy.replicas.application import Arguments, build

            [application] = schema.ServeDeploySchema.model_validate(yaml.safe_load(code)).applications
            assert application.import_path == f"{build.__module__}:{build.__name__}"
            build(Arguments(**application.args))
        case _:
            (tmp_path / "example.yaml").write_text(code)
            load_config("any/model", tmp_path / "example.yaml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path
    for name in re.findall(r"\bbenchmarks[./](\w+)", text):
        assert (ROOT / "benchmarks" / f"{name}.py").exists()
