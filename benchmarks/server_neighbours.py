"""Each heavy request beside a neighbour's stream. Exits 1 if one of them harms the neighbour or the server.

    python benchmarks/server_neighbours.py

Other flags are the model's settings. It prints one line of JSON for each request.
"""

import argparse
import json
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
from server_process import EMBEDDER, MOST_GROWTH_BYTES, TINY, TINY_MODEL, Usage, as_json, post, serving, status

MOST_HEALTH_SECONDS = 1.0
MOST_GAP_RATIO = 3.0  # for the mean gap and for the 99th percentile, each against its value on a quiet server
COMPLETIONS = "/v1/completions"
VOCABULARY = range(49_152)
AMBIGUOUS = 'start: s\ns: s s | /[a-z ]/ | ""'

Heavy = Callable[[str], object]  # It sends to a URL, and gives the outcome.
Neighbour = Callable[[str], Iterator[object]]  # It yields whenever some of its answer has arrived.


def answered(path: str, body: object) -> Heavy:
    data = as_json(body)
    return lambda url: status(post(url, path, data))


def abandoned(path: str, data: bytes, count: int, seconds: float, announced: int | None = None) -> Heavy:
    def send(url: str) -> str:
        connections = [post(url, path, data, announced) for _ in range(count)]
        time.sleep(seconds)
        for connection in connections:
            connection.close()
        time.sleep(seconds)  # Work that goes on regardless would show now.
        return "abandoned"

    return send


def generation_cases() -> Iterator[tuple[str, Heavy]]:
    """Each body is built only when its turn comes, and before its measurement."""
    short = {"prompt": "a", "max_tokens": 1}
    fan_out = {"prompt": ["a"] * 16, "n": 128, "max_tokens": 1}
    biases = dict.fromkeys(VOCABULARY, 1)
    yield "49,152 biases, 2,048 sequences", answered(COMPLETIONS, fan_out | {"logit_bias": biases})
    yield "49,152 stop ids, 2,048 sequences", answered(COMPLETIONS, fan_out | {"stop_token_ids": list(VOCABULARY)})
    yield "49,152 biases, one sequence", answered(COMPLETIONS, {"prompt": "a", "logit_bias": biases})
    yield "1.2 million unknown keys", answered(COMPLETIONS, short | dict.fromkeys(map(str, range(1_200_000)), 1))
    yield "5 million empty lists", answered(COMPLETIONS, short | {"metadata": [[]] * 5_000_000})
    yield "a prompt of 2.5 million ids", answered(COMPLETIONS, {"prompt": [12345] * 2_500_000})
    yield "a prompt of 15 MiB", answered(COMPLETIONS, {"prompt": "word " * (3 << 20)})
    yield "15 MiB to /tokenize", answered("/tokenize", {"prompt": "word " * (3 << 20)})
    yield "six abandoned /tokenize", abandoned("/tokenize", as_json({"prompt": "word " * 100_000}), 6, 0.2)
    yield "40 unfinished uploads", abandoned(COMPLETIONS, b" " * (15 << 20), 40, 0.1, announced=16 << 20)
    grammar = {"prompt": "a", "max_tokens": 4, "structured_outputs": {"grammar": AMBIGUOUS}}
    yield "an ambiguous grammar", answered(COMPLETIONS, grammar)
    echo = {"prompt": list(range(100, 2100)), "max_tokens": 1, "echo": True, "logprobs": 100, "stream": True}
    yield "an echo of 2,000 x 100 logprobs", answered(COMPLETIONS, echo)
    scored = {"prompt": "a", "max_tokens": 500, "ignore_eos": True, "logprobs": 100}
    yield "500 new tokens x 100 logprobs", answered(COMPLETIONS, scored)
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": f"f{index}", "parameters": schema}} for index in range(512)]
    chat = {"messages": [{"role": "user", "content": "a"}], "tools": tools, "tool_choice": "required", "max_tokens": 4}
    yield "512 tools", answered("/v1/chat/completions", chat)


def embedding_cases() -> Iterator[tuple[str, Heavy]]:
    texts = as_json({"input": ["word " * 250] * 2048})
    yield "2,048 abandoned texts", abandoned("/v1/embeddings", texts, 1, 0.5)
    cut = {"input": "word " * (3 << 20), "truncate_prompt_tokens": -1}
    yield "a text of 15 MiB, cut", answered("/v1/embeddings", cut)


def streaming(url: str) -> Iterator[object]:
    body = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "temperature": 0, "stream": True}
    with closing(post(url, COMPLETIONS, as_json(body))) as connection:
        response = connection.getresponse()
        while data := response.read1():
            yield data
    raise RuntimeError("The neighbour's stream ended.")


def embedding(url: str) -> Iterator[object]:
    """An encoder has no stream, so this neighbour sends one batch's worth of text after another."""
    body = as_json({"input": ["word " * 250] * 4, "encoding_format": "base64"})
    while status(post(url, "/v1/embeddings", body)) == 200:
        yield None
    raise RuntimeError("The neighbour was refused.")


def polling(url: str) -> Iterator[object]:
    while True:
        with urllib.request.urlopen(f"{url}/health") as response:
            yield response
        time.sleep(0.02)


@contextmanager
def gaps_of(arrivals: Iterator[object]) -> Iterator[list[float]]:
    """The seconds between arrivals, from before the block until after it."""
    gaps: list[float] = []
    began = threading.Event()
    done = threading.Event()
    failures: list[Exception] = []

    def follow() -> None:
        try:
            next(arrivals)
            next(arrivals)
            began.set()
            while not done.is_set():
                latest = time.perf_counter()
                next(arrivals)
                gaps.append(time.perf_counter() - latest)
        except Exception as error:
            failures.append(error)
            began.set()

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    began.wait()
    try:
        yield gaps
    finally:
        done.set()
        thread.join()
    if failures:
        raise failures[0]


def measure(url: str, pid: int, neighbour: Neighbour, name: str, heavy: Heavy, quiet_seconds: float) -> bool:
    arrivals = neighbour(url)
    with gaps_of(arrivals) as usual:
        time.sleep(quiet_seconds)
    with Usage(pid) as usage, gaps_of(polling(url)) as health, gaps_of(arrivals) as gaps:
        began = time.perf_counter()
        outcome = heavy(url)
        seconds = time.perf_counter() - began
        time.sleep(max(quiet_seconds - seconds, 0))
    ratios = {
        key: float(statistic(gaps) / statistic(usual))
        for key, statistic in [("mean_gap_ratio", np.mean), ("p99_gap_ratio", partial(np.percentile, q=99))]
    }
    harmless = usage.grown_bytes < MOST_GROWTH_BYTES and max(health) < MOST_HEALTH_SECONDS
    harmless &= max(ratios.values()) <= MOST_GAP_RATIO and not str(outcome).startswith("5")
    figures = {
        "seconds": seconds,
        "grown_mb": usage.grown_bytes / 1e6,
        "health_ms": 1000 * max(health),
        "usual_gap_ms": 1000 * float(np.mean(usual)),
        "longest_gap_ms": 1000 * max(gaps),
        **ratios,
    }
    rounded = {key: round(value, 2) for key, value in figures.items()}
    print(json.dumps({"request": name, "outcome": outcome, **rounded, "harmless": harmless}), flush=True)
    return harmless


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", help="with SmolLM2's vocabulary or a larger one; by default a tiny one")
    parser.add_argument("--embedder", default=EMBEDDER)
    parser.add_argument("--quiet-seconds", type=float, default=1, help="for which the usual gaps are measured")
    options, settings = parser.parse_known_args()
    servers = [
        (options.model or TINY_MODEL, settings if options.model else TINY + settings, streaming, generation_cases()),
        (options.embedder, [], embedding, embedding_cases()),
    ]
    harmless = True
    for model, own_settings, neighbour, cases in servers:
        with serving(model, own_settings) as (url, pid):
            for name, heavy in cases:
                harmless &= measure(url, pid, neighbour, name, heavy, options.quiet_seconds)
    sys.exit(0 if harmless else "A request harmed its neighbour or the server.")


if __name__ == "__main__":
    main()
