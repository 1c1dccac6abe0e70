"""Many clients against a small KV pool, a tenth of them invalid and a tenth hanging up. Exits 1 on any fault.

    python benchmarks/server_load.py distilbert/distilgpt2

Other flags are the model's settings.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import aiohttp
import psutil
from server_process import metric, serving, session

SMALL_POOL = ["--dtype=float32", "--set=kv_cache_config.max_tokens=1024", "--set=kv_cache_config.tokens_per_block=8"]
WORDS = "the of river seven quickly because house green walked said never between light and a".split()  # noqa: SIM905
INVALID = [{"prompt": ""}, {"prompt": [10**9]}, {"temperature": -1}, {"max_tokens": 10**9}, {"n": 0}, {"suffix": "a"}]
ALLOWED_GROWTH = 0.02


async def complete(http: aiohttp.ClientSession, body: dict[str, Any]) -> tuple[int, str]:
    async with http.post("/v1/completions", json=body) as response:
        text = await response.text()
    if response.status != 200:
        return response.status, text
    events = [line.removeprefix("data: ") for line in text.split("\n\n")[:-2]] if body.get("stream") else [text]
    return 200, "".join(json.loads(event)["choices"][0]["text"] for event in events)


async def one_round(http: aiohttp.ClientSession, cases: list[Any], requests: int, clients: int) -> Counter[str]:
    rng, numbers, outcomes = random.Random(1), iter(range(requests)), Counter[str]()

    async def client() -> None:
        for number in numbers:
            body, alone = rng.choice(cases)
            body = body | {"stream": rng.random() < 0.5}
            if number % 10 == 0:
                status, _ = await complete(http, body | rng.choice(INVALID))
                outcomes["refused" if status == 400 else f"fault: invalid got {status}"] += 1
            elif number % 10 == 1:
                await hang_up(http, body | {"max_tokens": 500, "ignore_eos": True}, rng)
                outcomes["hung up"] += 1
            else:
                status, text = await complete(http, body)
                outcomes["equal" if (status, text) == alone else f"fault: {status}, and not as alone"] += 1

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes


async def hang_up(http: aiohttp.ClientSession, body: dict[str, Any], rng: random.Random) -> None:
    """A stream leaves after its first token, and any other request at some moment, most often while it is queued."""
    with suppress(TimeoutError):
        async with asyncio.timeout(None if body["stream"] else rng.uniform(0, 3)):
            async with http.post("/v1/completions", json=body) as response:
                response.raise_for_status()
                await response.content.readany()
                response.close()


async def run(url: str, server: psutil.Process, options: argparse.Namespace) -> bool:
    rng, sizes, sound = random.Random(0), [], True
    openings = [" ".join(rng.choices(WORDS, k=16)) for _ in range(4)]  # shared, so that blocks are reused
    prompts = [" ".join([rng.choice(openings), *rng.choices(WORDS, k=rng.randint(1, 12))]) for _ in range(64)]
    bodies = [{"prompt": prompt, "max_tokens": rng.randint(1, 16), "temperature": 0} for prompt in prompts]
    async with session(url) as http:
        cases = [(body, await complete(http, body)) for body in bodies]
        assert all(status == 200 for _, (status, _) in cases), cases
        for _ in range(2):
            began = time.perf_counter()
            outcomes = await one_round(http, cases, options.requests, options.clients)
            seconds = round(time.perf_counter() - began)
            await asyncio.sleep(2)  # for the last hang-ups to arrive
            blocks = await metric(http, "kv_pool_blocks_in_use")
            sizes.append([process.memory_info().rss >> 20 for process in (server, *server.children())])
            figures = {"blocks_in_use": blocks, "preemptions": await metric(http, "num_preemptions_total")}
            print(json.dumps({"seconds": seconds, **outcomes, **figures, "server_and_engine_mib": sizes[-1]}))
            sound &= not blocks and not any(outcome.startswith("fault") for outcome in outcomes)
    return sound and sum(sizes[1]) <= (1 + ALLOWED_GROWTH) * sum(sizes[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000, help="in each of two rounds")
    parser.add_argument("--clients", type=int, default=200)
    options, settings = parser.parse_known_args()
    with serving(options.model, SMALL_POOL + settings) as (url, pid):
        sound = asyncio.run(run(url, psutil.Process(pid), options))
    sys.exit(0 if sound else "The load test found a fault.")


if __name__ == "__main__":
    main()
