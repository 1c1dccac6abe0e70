"""A batch's files as each release wrote them, with SmolLM2-135M-Instruct. These files are never edited.

results.jsonl is from a whole run with FLAGS, and the .partial file from the same run, ended with Ctrl-C. A tiny model
with the same tokenizer goes on from them, so a result that is made again differs from the stored one.
"""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.helpers import save_tiny
from tests.server.running import SMOLLM2

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())
FLAGS = ["--input=requests.jsonl", "--output=results.jsonl", "--temperature=0", "--dtype=float32"]

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    save_tiny(folder, "llama", num_hidden_layers=1, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(folder)
    return folder


def by_line(path):
    return {record["line"]: record for record in map(json.loads, Path(path).read_text().splitlines())}


def test_a_half_finished_run_goes_on_and_loses_nothing(autodeploy, model, release):
    shutil.copytree(release, ".", dirs_exist_ok=True)
    status, _, err = autodeploy("generate", model, *FLAGS, "--max-tokens=12", "--resume")
    assert (status, "4 of 6 requests have results" in err, "0.1.0" in err) == (2, True, True)
    assert not Path("results.jsonl.partial").exists()

    written = by_line("results.jsonl")
    messages = {line: [output.pop("message") for output in each.get("outputs", [])] for line, each in written.items()}
    assert messages[1] == [None, None]
    assert messages[2][0]["content"] == "The capital of France is Paris."
    whole = by_line(release / "results.jsonl")
    assert list(written) == list(whole)
    made = written.pop(7)
    assert written == by_line(release / "results.jsonl.partial")
    assert (made.keys(), made["outputs"][0].keys()) == (whole[7].keys(), whole[7]["outputs"][0].keys())
    assert (made["prompt_token_ids"], len(made["outputs"][0]["token_ids"])) == (whole[7]["prompt_token_ids"], 40)


def test_a_result_of_another_length_is_made_again_and_its_file_stays(autodeploy, model, release):
    shutil.copytree(release, ".", dirs_exist_ok=True)
    err = autodeploy("generate", model, *FLAGS, "--max-tokens=13", "--resume").err
    assert "3 of 6 requests have results" in err
    assert len(by_line("results.jsonl")[1]["outputs"][0]["token_ids"]) == 13
    assert Path("results.jsonl.partial").read_bytes() == (release / "results.jsonl.partial").read_bytes()
