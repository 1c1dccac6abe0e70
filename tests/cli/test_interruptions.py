"""Ctrl-C and a full disk, mostly in real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from autodeploy.cli.output_file import replacing
from tests.stand_in_hub import stand_in_hub

ROOT = Path(__file__).parents[2]
# As at a terminal, even if the tests run as a background job, which ignores Ctrl-C.
MAIN = "import signal; signal.signal(2, signal.default_int_handler); from autodeploy.cli import main; main()"


def start(*arguments, before="", stdout=subprocess.PIPE, **environment):
    command = [sys.executable, "-c", f"{before}\n{MAIN}", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, stdout=stdout, stderr=subprocess.PIPE, text=True
    )


def test_ctrl_c_while_torch_imports_numpy(tmp_path):
    hook = "lambda event, names: event == 'import' and names[0] == 'numpy.lib' and signal.raise_signal(2)"
    before = f"import signal, sys; sys.addaudithook({hook})"
    process = start("generate", "./no-such-model", "Hi", "--output", tmp_path / "out", before=before)
    assert (*process.communicate(), process.returncode) == ("", "", 130)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_does_not_wait_for_a_download(tmp_path):
    with stand_in_hub({"config.json": b"{}"}) as hub:
        hub.fault = "stalls downloads"
        settings = {"HF_HUB_OFFLINE": "0", "HF_HUB_DOWNLOAD_TIMEOUT": "9999", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        with start("plan", "org/model", HF_ENDPOINT=hub.url, HF_HUB_CACHE=str(tmp_path), **settings) as process:
            try:
                while not hub.stalled.wait(0.05):
                    assert process.poll() is None, process.stderr.read()
                process.send_signal(signal.SIGINT)
                assert "Traceback" not in process.communicate()[1]
                assert process.returncode == 130
            finally:
                process.kill()


@pytest.mark.parametrize(
    "stage", ["model.model_config.AutoConfig.from_pretrained", "model.source.trace", "model.checkpoint.Checkpoint.read"]
)
def test_no_stage_of_start_up_takes_ctrl_c_for_an_error(autodeploy, tiny, monkeypatch, stage):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    folder, _ = tiny("llama")
    monkeypatch.setattr(f"autodeploy.{stage}", interrupt)
    status, out, err = autodeploy("generate", folder, "Hi", "--skip-tokenizer-init", "--output", "out.jsonl")
    assert (status, out, "error" in err, os.listdir()) == (130, "", False, [])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_standard_output_on_a_full_disk_is_one_message():
    with Path("/dev/full").open("w") as full:
        process = start("config", "any/model", "--json", stdout=full)
    [message] = process.communicate()[1].splitlines()
    assert process.returncode == 2
    assert "No space left" in message


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (tmp_path / "page.html").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "page.html") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"page.html": "old"}
