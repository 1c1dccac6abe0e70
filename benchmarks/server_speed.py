"""Streaming over HTTP against the offline engine, and first-token time in open-loop traffic.

    python benchmarks/server_speed.py MODEL --load-format dummy --skip-tokenizer-init

Other flags are the model's settings. It prints one line of JSON for each of the three runs.
"""

import argparse
import asyncio
import json
import random
import subprocess
import time
from typing import Any

import aiohttp
import numpy as np
from server_process import AUTODEPLOY, metric, serving, session

SAMPLING = {"temperature": 0, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}


def body(prompt: list[int], max_tokens: int) -> bytes:
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps({"prompt": prompt, "max_tokens": max_tokens, **SAMPLING, **stream}).encode()


async def request(http: aiohttp.ClientSession, data: bytes, at: float) -> dict[str, float]:
    """Times count from `at`, when it was due, so that a late client cannot hide a delay."""
    await asyncio.sleep(at - time.perf_counter())
    first, pieces = None, []
    async with http.post("/v1/completions", data=data) as response:
        response.raise_for_status()
        async for piece in response.content.iter_any():  # parsed afterwards, so that the client keeps up
            first = first or time.perf_counter()
            pieces.append(piece)
    *chunks, last, _done, _ = b"".join(pieces).split(b"\n\n")
    usage = json.loads(last.removeprefix(b"data: "))["usage"]
    assert first
    return {"first": first - at, "chunks": len(chunks), "in": usage["prompt_tokens"], "out": usage["completion_tokens"]}


async def all_at_once(http: aiohttp.ClientSession, options: argparse.Namespace) -> dict[str, Any]:
    # Drawn in the order that `autodeploy bench` draws them, which gives the same lengths.
    rng, lengths = random.Random(0), range(options.shortest, options.longest + 1)
    outputs = [rng.choice(lengths) for _ in range(options.requests)]
    bodies = [body(rng.choices(range(options.vocab_size), k=rng.choice(lengths)), count) for count in outputs]
    began = time.perf_counter()
    results = await asyncio.gather(*(request(http, data, began) for data in bodies))
    seconds = time.perf_counter() - began
    total = {key: sum(result[key] for result in results) for key in ("in", "out", "chunks")}
    return {
        "prompt_tokens": total["in"],
        "output_tokens": total["out"],
        "output_tokens_per_second": total["out"] / seconds,
        "tokens_per_chunk": total["out"] / total["chunks"],
    }


async def open_loop(http: aiohttp.ClientSession, options: argparse.Namespace, rate: float) -> dict[str, Any]:
    """Two periods with the same Poisson arrivals and lengths but other tokens: only warmth sets them apart."""
    rng, plan, at = random.Random(1), [], 0.0
    while (at := at + rng.expovariate(rate)) < options.period:
        plan.append((at, rng.randint(1, 2 * options.longest), rng.randint(1, options.longest)))
    due = [
        (start + at, body(rng.choices(range(options.vocab_size), k=prompt), output))
        for start in (0, options.period)
        for at, prompt, output in plan
    ]
    began = time.perf_counter() + 0.2
    results = await asyncio.gather(*(request(http, data, began + at) for at, data in due))
    periods = 1000 * np.array([result["first"] for result in results]).reshape(2, -1)
    p50, p99 = np.percentile(periods, [50, 99], axis=1).round(1).tolist()
    return {"rate": rate, "requests": len(due), "p50_ms": p50, "p99_ms": p99, "p99_ratio": p99[0] / p99[1]}


async def over_http(url: str, options: argparse.Namespace, offline: dict[str, Any]) -> None:
    async with session(url) as http:
        if options.period:  # first, while the server is cold
            report("open loop", await open_loop(http, options, options.load * offline["requests_per_second"]))
        figures = await all_at_once(http, options)
        figures["of_offline"] = figures["output_tokens_per_second"] / offline["output_tokens_per_second"]
        report("http", figures | {"compiles_after_warmup": await metric(http, "compiles_after_warmup")})


def report(run: str, figures: dict[str, Any]) -> None:
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
    print(json.dumps({"run": run, **rounded}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=256, help="sent at once")
    parser.add_argument("--shortest", type=int, default=100, help="tokens in a prompt or an output")
    parser.add_argument("--longest", type=int, default=1024, help="the open loop's prompts go to twice this")
    parser.add_argument("--period", type=float, default=60, help="seconds in each half of the open loop; 0 skips it")
    parser.add_argument("--load", type=float, default=0.4, help="its request rate, as a part of the offline one")
    parser.add_argument("--vocab-size", type=int, default=30_000, help="prompts use the ids below this")
    options, settings = parser.parse_known_args()

    lengths = f"{options.shortest}-{options.longest}"
    load = [f"--{flag}={options.requests}" for flag in ("concurrency", "requests")]
    load += [f"--input-len={lengths}", f"--output-len={lengths}"]
    offline = json.loads(subprocess.check_output([*AUTODEPLOY, "bench", options.model, "--json", *load, *settings]))
    report("offline", {key: offline[key] for key in ("prompt_tokens", "output_tokens", "output_tokens_per_second")})
    with serving(options.model, settings) as (url, _):
        asyncio.run(over_http(url, options, offline))


if __name__ == "__main__":
    main()
