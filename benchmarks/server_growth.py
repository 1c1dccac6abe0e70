"""The server's cost of a request at its usual size and at ten times that. Exits 1 if it grows faster than the work.

    python benchmarks/server_growth.py

Steps of generation only sleep here, since attention over a longer stream is more work and would hide the rest.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

from server_process import EMBEDDER, TINY, TINY_MODEL, Usage, as_json, post, serving, status

MOST_RATIO = 13  # ten, and the noise of a CPU clock that ticks every 10 ms
UNSEEN_BYTES = 4_000_000  # of the smaller request, which fit in memory that the process had already freed
WITHOUT_STEPS = ["--plugins", str(Path(__file__).with_name("simulated_gpu.py"))]


def prompts(count: int) -> object:
    return {"prompt": [f"{index} " + "word " * 100 for index in range(count)], "max_tokens": 16, "ignore_eos": True}


def stream(count: int) -> object:
    return {"prompt": "a", "max_tokens": count, "ignore_eos": True, "stream": True}


def texts(count: int) -> object:
    return {"input": [f"{index} is a short sentence." for index in range(count)]}


def compare(server: tuple[str, int], path: str, name: str, body: Callable[[int], object], usual: int) -> bool:
    url, pid = server
    usages = []
    for count in (usual // 10, usual, 10 * usual):  # The first only warms up.
        data = as_json(body(count))
        with Usage(pid) as usage:
            assert status(post(url, path, data)) == 200
        usages.append(usage)
    _, small, large = usages
    figures = {
        name: [usual, 10 * usual],
        "cpu_seconds": [round(small.cpu_seconds, 2), round(large.cpu_seconds, 2)],
        "grown_mb": [round(small.grown_bytes / 1e6), round(large.grown_bytes / 1e6)],
    }
    print(json.dumps(figures), flush=True)
    in_time = large.cpu_seconds <= MOST_RATIO * small.cpu_seconds
    return in_time and large.grown_bytes <= MOST_RATIO * (small.grown_bytes + UNSEEN_BYTES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=TINY_MODEL, help="a Llama, which is shrunk")
    parser.add_argument("--embedder", default=EMBEDDER)
    options = parser.parse_args()
    with serving(options.tokenizer, [*TINY, *WITHOUT_STEPS, "--device=cpu"]) as server:
        results = [compare(server, "/v1/completions", "prompts", prompts, 200)]
        results.append(compare(server, "/v1/completions", "streamed_tokens", stream, 3000))
    with serving(options.embedder, []) as server:
        results.append(compare(server, "/v1/embeddings", "texts", texts, 200))
    sys.exit(0 if all(results) else "A cost grew faster than the work.")


if __name__ == "__main__":
    main()
