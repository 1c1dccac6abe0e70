import json
from pathlib import Path

import pytest

from autodeploy import RequestError
from autodeploy.llm import LLM
from autodeploy.text.grammar import GrammarMatcher

ABC = "A, B, C, D,"
GPT2 = ["generate", "openai-community/gpt2", "--dtype", "float32", "--max-seq-len", 64, "--temperature", 0]
SMOL = [
    "generate",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "--dtype",
    "float32",
    "--max-seq-len",
    64,
    "--temperature",
    0,
]
FRANCE = "What is the capital of France?"
PARIS = "The capital of France is Paris."
FILES = ["--input", "in.jsonl", "--output", "out.jsonl"]


def save(*requests):
    Path("in.jsonl").write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in requests))


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_prompts_print_in_order_though_the_second_finishes_first(autodeploy):
    status, out, _ = autodeploy(*GPT2, ABC, ABC + " E, F,", ABC, "--stop", ", H")
    assert (status, out) == (0, " E, F, G\n\n G\n\n E, F, G\n")


def test_chat_answers_as_text_or_json(autodeploy):
    assert autodeploy(*SMOL, "--chat", FRANCE)[:2] == (0, PARIS + "\n")
    record = autodeploy(*SMOL, "--chat", FRANCE, "--json").json()
    assert (len(record["prompt_token_ids"]), record["outputs"][0]["text"]) == (37, PARIS)


def test_a_file_may_hold_conversations(autodeploy):
    save({"messages": [{"role": "user", "content": FRANCE}]}, {"messages": "Hello"})
    status, out, _ = autodeploy(*SMOL, "--input", "in.jsonl")
    answer, refusal = records(out)
    assert (status, answer["outputs"][0]["text"], list(refusal)) == (2, PARIS, ["line", "error"])


def test_a_bad_line_is_reported_by_number_and_harms_no_other(autodeploy):
    save(
        {"id": "first", "prompt": ABC, "max_tokens": 6.0, "logprobs": 1},
        "",
        '{"prompt": "cut off',
        {"id": 7, "prompt": [50257]},
        {"text": ABC},
        {"prompt": ABC, "\x1b[2J\nin.jsonl:9: forged": 1, "id": "\x9b2J"},
        {"prompt": ABC, "tools": []},
        {"prompt": 5},
        {"prompt": "\ud800"},
        {"prompt": [32, 11, 347, 11, 327, 11, 360, 11], "max_tokens": None},
    )
    status, out, err = autodeploy(*GPT2, *FILES, "--max-tokens", 2)
    first, *bad, last = records(Path("out.jsonl").read_text())
    assert (status, out) == (2, "")
    assert (first["id"], first["outputs"][0]["text"], len(first["outputs"][0]["logprobs"])) == ("first", " E, F, G,", 6)
    assert (last["line"], last["outputs"][0]["text"], last["outputs"][0]["finish_reason"]) == (10, " E,", "length")
    assert [record["line"] for record in bad] == [3, 4, 5, 6, 7, 8, 9]
    assert bad[1]["id"] == 7
    assert all(f"in.jsonl:{record['line']}: {record['error']}" in err for record in bad)
    assert "7 of 9 requests" in err
    assert not {"\x1b", "\x9b"} & set(err + Path("out.jsonl").read_text())
    assert "\nin.jsonl:9: forged" not in err


@pytest.mark.parametrize(("line", "flags"), [("not JSON", []), ({"prompt": ABC}, ["--max-seq-len", 4096])])
def test_a_failed_run_leaves_the_old_output(autodeploy, line, flags):
    save(line)
    Path("out.jsonl").write_text("old")
    assert autodeploy(*GPT2, *FILES, *flags).status == 2
    assert {file.name: file.read_text() for file in Path().glob("out*")} == {"out.jsonl": "old"}


def test_a_line_that_fails_while_it_runs_harms_no_other(autodeploy, monkeypatch):
    monkeypatch.setattr(GrammarMatcher, "error", RequestError("The grammar is too complex."))
    save({"prompt": ABC, "structured_outputs": {"regex": "a+"}}, {"prompt": ABC})
    status, _, err = autodeploy(*GPT2, *FILES, "--max-tokens", 2)
    bad, good = records(Path("out.jsonl").read_text())
    assert (status, bad["error"], good["outputs"][0]["text"]) == (2, "The grammar is too complex.", " E,")
    assert "in.jsonl:1: The grammar" in err


def test_ctrl_c_keeps_what_finished_and_resume_goes_on_from_it(autodeploy, monkeypatch):
    stream = LLM.stream

    def interrupted_after_one(self, requests, **options):
        for result in stream(self, requests, **options):
            yield result
            if result.finished:
                raise KeyboardInterrupt

    monkeypatch.setattr(LLM, "stream", interrupted_after_one)
    save({"prompt": ABC, "max_tokens": 50}, {"prompt": ABC, "max_tokens": 2})
    Path("out.jsonl").write_text("old")
    status, _, err = autodeploy(*GPT2, *FILES)
    [kept] = records(Path("out.jsonl.partial").read_text())
    assert (status, kept["line"], kept["outputs"][0]["text"]) == (130, 2, " E,")
    assert "out.jsonl.partial" in err
    assert Path("out.jsonl").read_text() == "old"

    # The marks show which results are taken and not made again. The last line is torn.
    kept["outputs"][0]["text"] = "kept"
    bare = {key: value for key, value in kept.items() if key != "request_digest"}
    Path("out.jsonl.partial").write_text(f'{json.dumps(kept)}\n{{"line": 1, "out')
    Path("out.jsonl.partial2").write_text(json.dumps(kept | {"line": 1}))
    save({"prompt": ABC, "max_tokens": 1}, {"prompt": ABC, "max_tokens": 2})
    monkeypatch.setattr(LLM, "stream", stream)
    status, _, err = autodeploy(*GPT2, *FILES, "--resume")
    written = records(Path("out.jsonl").read_text())
    assert (status, [record["outputs"][0]["text"] for record in written]) == (0, [" E", "kept"])
    assert written[1] == bare
    assert [file.name for file in Path().glob("*.partial*")] == ["out.jsonl.partial2"]
    assert "partial2 is kept" in err


def test_the_input_is_safe_when_it_comes_as_standard_input(autodeploy, monkeypatch):
    save({"prompt": ABC})
    with Path("in.jsonl").open() as redirected:
        monkeypatch.setattr("sys.stdin", redirected)
        status, _, err = autodeploy("generate", "./absent-model", "--input", "-", "--output", "in.jsonl")
    assert (status, "would replace the input" in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either prompts"),
        ([ABC, "--input", "in.jsonl"], "either prompts"),
        ([ABC, "--resume"], "Give --output FILE"),
        ([ABC, "--top-p", 2], "top_p must be"),
        (["--input", "absent.jsonl"], "absent.jsonl: No such file"),
        (["--input", "in.jsonl", "--output", "./in.jsonl"], "would replace the input"),
    ],
)
def test_a_mistake_shows_before_the_model_is_read(autodeploy, arguments, message):
    save({"prompt": ABC})
    status, _, err = autodeploy("generate", "./absent-model", *arguments)
    assert status == 2
    assert message in err
