import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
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


def test_an_agents_follow_ups_come_from_the_cache_at_any_rate(autodeploy):
    flags = "--workload agent --shared-len 8 --turns 3 --input-len 4 --output-len 4 --requests 2 --block-size 4"
    report = autodeploy(*BENCH, *flags.split(), "--request-rate", 100, "--concurrency", 1, "--json").json()
    assert (report["requests"], report["prompt_tokens"], report["output_tokens"]) == (6, 2 * (12 + 20 + 28), 24)
    # An answer's last token is never computed, so its block is not cached.
    assert report["prefix_hit_tokens"] == 8 + 2 * (12 + 20)
    assert report["follow_up_ms"]["mean"] > 0


@pytest.fixture
def server():
    """Another engine's server. It answers the ids 7, 8, 9 in two chunks, and some prompts in a way of their own."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, "application/json", '{"data": [{"id": "theirs"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            stand_in.seen.append((self.path, self.headers["Authorization"], body))
            if body.get("prompt") == "refuse":
                return self.answer(400, "application/json", '{"error": "too long"}')
            choices = [
                {"text": "a", "token_ids": [7]},
                {"text": "bc", "token_ids": [8, 9]},
                {"finish_reason": "length"},
            ]
            if "messages" in body:
                choices = [{"delta": {"role": "assistant"}}, {"delta": {"content": "a"}, "finish_reason": "stop"}]
            chunks = [{"choices": [choice]} for choice in choices]
            chunks.append({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}})
            events = [f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks] + ["data: [DONE]\n\n"]
            return self.answer(200, "text/event-stream", "".join(events[: 1 if body.get("prompt") == "cut" else None]))

        def answer(self, status, kind, text):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        stand_in.seen = []
        stand_in.url = f"http://127.0.0.1:{stand_in.server_port}"
        threading.Thread(target=stand_in.serve_forever, args=[0.01]).start()
        yield stand_in
        stand_in.shutdown()


def test_a_server_is_sent_each_turn_with_its_own_answers(autodeploy, server, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_API_KEY", "for another server")
    flags = "--turns 2 --shared-len 3 --input-len 2 --requests 2 --json"
    report = autodeploy("bench", "--url", f"{server.url}/v1/", *flags.split()).json()
    assert (report["model"], report["requests"], report["output_tokens"], report["failed"]) == ("theirs", 4, 12, 0)
    assert {(path, key) for path, key, _ in server.seen} == {("/v1/completions", None)}
    first, follow_up, other, _ = (body["prompt"] for *_, body in server.seen)
    assert (follow_up[:8], len(follow_up), other[:3]) == ([*first, 7, 8, 9], 10, first[:3])


def test_a_data_set_goes_to_a_server_and_failures_are_counted(autodeploy, server):
    lines = [
        {"prompt": "Hello", "output_tokens": 7.0},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"conversations": [{"from": "gpt", "value": "no"}, {"from": "human", "value": "refuse"}]},
        {"text": "cut"},
    ]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    Path("data.json").write_text(json.dumps(lines, indent=1), encoding="utf-8-sig")
    for file in "data.jsonl", "data.json":
        flags = "--dataset", file, "--api-key", "k", "--request-rate", "inf", "--concurrency", 1, "--json"
        status, out, err = autodeploy("bench", "m", "--url", server.url, *flags)
        assert (status, json.loads(out)["requests"], json.loads(out)["failed"]) == (1, 2, 2)
        assert "HTTP 400" in err
    assert server.seen[:4] == server.seen[4:]
    sent = [(path, key, body["model"], body["max_tokens"]) for path, key, body in server.seen[:2]]
    assert sent == [("/v1/completions", "Bearer k", "m", 7), ("/v1/chat/completions", "Bearer k", "m", 128)]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('{"prompt": "a"}\n{"question": "a"}', [], "data.jsonl:2: A request needs"),
        ('{"prompt": "a", "max_tokens": 0}', [], "data.jsonl:1: max_tokens"),
        ('[\n\n{"prompt": "a"},\n]', [], "data.jsonl:4: Invalid JSON"),
        ('{"prompt": "refuse"}', [], "No request succeeded. HTTP 400"),
        ('{"prompt": "a"}', ["--turns", 2], "--dataset has the prompts"),
        ('{"prompt": "a"}', ["--request-rate", 0], "positive number"),
        ('{"prompt": "a"}', ["--max-num-seqs", 2], "max_num_seqs has no effect"),
    ],
)
def test_a_mistake_is_named(autodeploy, server, content, flags, message):
    Path("data.jsonl").write_text(content)
    status, _, err = autodeploy("bench", "--url", server.url, "--dataset", "data.jsonl", *flags)
    assert (status, message in err) == (2, True), err
