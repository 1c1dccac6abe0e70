from pathlib import Path

import pytest

from autodeploy import LLM

# Llama-3.2-1B's architecture, shrunk.
SHRUNK = "{num_hidden_layers: 1, hidden_size: 64, intermediate_size: 64, vocab_size: 128}"
MODEL = Path(__file__).parents[1] / "models" / "llama-3.2-1b"
BENCH = [
    "bench",
    MODEL,
    "--load-format",
    "dummy",
    "--skip-tokenizer-init",
    "--max-seq-len",
    64,
    "--model-kwargs",
    SHRUNK,
]


def test_the_report_counts_every_token(autodeploy):
    flags = [
        "--batch",
        2,
        "--requests",
        5,
        "--input-len",
        "8-16",
        "--output-len",
        6,
        "--temperature",
        0.8,
        "--top-p",
        0.9,
    ]
    report = autodeploy(*BENCH, *flags, "--json").json()
    assert (report["requests"], report["output_tokens"], report["compiles_after_warmup"]) == (5, 30, 0)
    assert 5 * 8 < report["prompt_tokens"] < 5 * 16
    assert list(report["first_token_ms"]) == list(report["inter_token_ms"]) == ["mean", "p50", "p90", "p99"]


def test_no_sampling_field_is_left_to_the_model(autodeploy, monkeypatch):
    given, prepare = [], LLM.prepare
    monkeypatch.setattr(LLM, "prepare", lambda llm, ids, params: given.append(params) or prepare(llm, ids, params))
    assert autodeploy(*BENCH, "--input-len", 8, "--output-len", 1).status == 0
    assert given[0].with_defaults({}) == given[0]


def test_the_table_has_no_inter_token_row_for_single_tokens(autodeploy):
    status, out, _ = autodeploy(*BENCH, "--input-len", 8, "--output-len", 1)
    assert status == 0
    assert "32 in, 4 out" in out
    assert "First token" in out
    assert "Inter-token" not in out


@pytest.mark.parametrize(
    ("length", "message"),
    [("0", "positive number"), ("9-8", "range such as"), ("1k", "'1k'"), ("61", "max_seq_len, 64")],
)
def test_a_wrong_length_is_refused(autodeploy, length, message):
    status, _, err = autodeploy(*BENCH, "--input-len", length, "--output-len", 4)
    assert status == 2
    assert message in err
