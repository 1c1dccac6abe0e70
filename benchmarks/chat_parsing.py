"""Streamed chats over HTTP with reasoning and calls being looked for, against the same with nothing to look for.

    python benchmarks/chat_parsing.py MODEL --load-format dummy --chat-template FILE

The template must open the reasoning in its prompt, and have a switch for that. Other flags are the model's settings.
"""

import argparse
import asyncio
import json
import statistics
import time

import aiohttp
from server_process import serving, session

TOOL = {"name": "weather", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
RUNS = {
    "off": {"reasoning_effort": "none", "tool_choice": "none"},
    "reasoning": {"reasoning_effort": "high"},
    "text": {"reasoning_effort": "none"},
}


async def chat(http: aiohttp.ClientSession, body: dict[str, object]) -> None:
    async with http.post("/v1/chat/completions", data=json.dumps(body)) as response:
        response.raise_for_status()
        async for _ in response.content.iter_any():
            pass


async def tokens_per_second(url: str, run: str, requests: int, tokens: int) -> float:
    body = {"tools": [{"type": "function", "function": TOOL}], "max_tokens": tokens, "ignore_eos": True, "stream": True}
    bodies = [{"messages": [{"role": "user", "content": str(index)}], **body, **RUNS[run]} for index in range(requests)]
    async with session(url) as http:
        began = time.perf_counter()
        await asyncio.gather(*(chat(http, each) for each in bodies))
        return requests * tokens / (time.perf_counter() - began)


def measure(url: str, requests: int, tokens: int, rounds: int) -> None:
    rates: dict[str, list[float]] = {run: [] for run in RUNS}
    for _ in range(rounds):
        for run in RUNS:
            rates[run].append(asyncio.run(tokens_per_second(url, run, requests, tokens)))
    for run, found in rates.items():
        ratio = statistics.median(found) / statistics.median(rates["off"])
        print(json.dumps({"run": run, "tokens_per_second": list(map(round, found)), "of_off": round(ratio, 3)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=64, help="sent at once")
    parser.add_argument("--tokens", type=int, default=400, help="in each reply")
    parser.add_argument("--rounds", type=int, default=3)
    options, settings = parser.parse_known_args()
    with serving(options.model, settings) as (url, _):
        asyncio.run(tokens_per_second(url, "off", options.requests, 8))  # It fills the prefix cache.
        measure(url, options.requests, options.tokens, options.rounds)


if __name__ == "__main__":
    main()
