"""The server's cost of a request at its usual size and at ten times that. Exits 1 if it grows faster than the work.

    python benchmarks/server_growth.py

Memory is the traced peak of what Python and NumPy allocate. Resident memory cannot be compared, since the usual request
fits in what the process has already freed. It is held to a limit, for the sake of what is not traced.

Steps of generation only sleep here, since attention over a longer stream is more work and would hide the rest.
"""

import argparse
import itertools
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import traced_memory
from server_process import EMBEDDER, MOST_GROWTH_BYTES, TINY, TINY_MODEL, Usage, as_json, post, serving, status

MOST_RATIO = 13  # ten, and room for a CPU clock that ticks every 10 ms and for lists that grow in leaps
TRACER = traced_memory.__file__
SLEEPING_STEPS = str(Path(__file__).with_name("simulated_gpu.py"))


def prompts(numbers: range) -> object:
    return {"prompt": [f"{number} " + "word " * 100 for number in numbers], "max_tokens": 16, "ignore_eos": True}


def stream(numbers: range) -> object:
    return {"prompt": str(numbers.start), "max_tokens": len(numbers), "ignore_eos": True, "stream": True}


def texts(numbers: range) -> object:
    return {"input": [f"{number} is a short sentence." for number in numbers]}


def toggle_tracing(pid: int) -> int:
    """Gives the sum of the server's and the engine's peaks, if they were tracing."""
    server = psutil.Process(pid)
    total = 0
    for process in [server, *server.children()]:
        answer = Path(os.environ[traced_memory.FOLDER_VARIABLE], str(process.pid))
        answer.write_text("")
        process.send_signal(signal.SIGUSR1)
        while not (peak := answer.read_text()):
            time.sleep(0.01)
        total += int(peak)
    return total


def compare(server: tuple[str, int], path: str, name: str, body: Callable[[range], object], usual: int) -> bool:
    url, pid = server
    sizes = [usual, 10 * usual]
    starts = itertools.count(100_000, 10 * usual)  # No request may find its prompts in the cache.

    def send(size: int) -> Usage:
        start = next(starts)
        data = as_json(body(range(start, start + size)))
        with Usage(pid) as usage:
            assert status(post(url, path, data)) == 200
        return usage

    def traced_bytes(size: int) -> int:
        """Tracing is slow, so this is not the request that is timed."""
        toggle_tracing(pid)
        send(size)
        return toggle_tracing(pid)

    send(usual // 10)  # This only warms up.
    small, large = map(send, sizes)
    small_bytes, large_bytes = map(traced_bytes, sizes)
    figures = {
        name: sizes,
        "cpu_seconds": [round(small.cpu_seconds, 2), round(large.cpu_seconds, 2)],
        "traced_mb": [round(small_bytes / 1e6, 2), round(large_bytes / 1e6, 2)],
        "grown_mb": round(large.grown_bytes / 1e6),
    }
    print(json.dumps(figures), flush=True)
    in_time = large.cpu_seconds <= MOST_RATIO * small.cpu_seconds
    return in_time and large_bytes <= MOST_RATIO * small_bytes and large.grown_bytes < MOST_GROWTH_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=TINY_MODEL, help="a Llama, which is shrunk")
    parser.add_argument("--embedder", default=EMBEDDER)
    options = parser.parse_args()
    command = [sys.executable, TRACER]
    without_steps = [*TINY, "--device=cpu", f"--set=plugins={json.dumps([TRACER, SLEEPING_STEPS])}"]
    with tempfile.TemporaryDirectory() as folder:
        os.environ[traced_memory.FOLDER_VARIABLE] = folder
        with serving(options.tokenizer, without_steps, command) as server:
            results = [compare(server, "/v1/completions", "prompts", prompts, 200)]
            results.append(compare(server, "/v1/completions", "streamed_tokens", stream, 3000))
        with serving(options.embedder, ["--plugins", TRACER], command) as server:
            results.append(compare(server, "/v1/embeddings", "texts", texts, 200))
    sys.exit(0 if all(results) else "A cost grew faster than the work.")


if __name__ == "__main__":
    main()
