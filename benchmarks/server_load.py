"""A seeded soak: valid, clumsy and abandoned requests from many clients, against a small KV pool.

    python benchmarks/server_load.py [MODEL]

It exits 1 on a 5xx, a greedy answer that differs from the one made alone, a block left in use, or memory that grows
after the first rounds. Other flags are the model's settings.
"""

import argparse
import asyncio
import json
import random
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

import aiohttp
from server_process import TINY, TINY_MODEL, Usage, as_json, metric, serving, session

Body = dict[str, Any]

SMALL_POOL = ["--dtype=float32", "--set=kv_cache_config.max_tokens=1024", "--set=kv_cache_config.tokens_per_block=8"]
SMALL_POOL += ["--max-seq-len=256"]  # A clumsy max_tokens may run to the end of the context.
ROUNDS = 10
WARM_ROUNDS = 3  # in which caches and allocators may still fill
ALLOWED_GROWTH = 0.02
COMPLETIONS = "/v1/completions"
WORDS = "the of river seven quickly because house green walked said never between light and a".split()  # noqa: SIM905
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}
VARIATIONS: list[Body] = [
    {"n": 3},
    {"temperature": 0.8, "top_p": 0.9, "seed": 1},
    {"stop": ["e", "the"]},
    {"logit_bias": {"5": 3}, "repetition_penalty": 1.2},
    {"structured_outputs": {"choice": ["yes", "no"]}},
    {"response_format": {"type": "json_object"}},
    {"prompt_logprobs": 2},
    {"cache_salt": "a"},
]
ODD_VALUES: list[Any] = [None, True, 0, -1, 1.5, 1e308, 10**30, "", "a", "\x00", "auto", [], [[]], [None], [-1], ["a"]]
ODD_VALUES += [{}, {"a": 1}, {"type": "text"}, {"type": []}, [{}], [{"type": "text"}], [{"role": "user"}]]
OTHER_FIELDS = """best_of echo frequency_penalty guided_json logit_bias logprobs max_tokens min_tokens model n
response_format seed stop stop_token_ids stream stream_options structured_outputs temperature tool_choice tools top_k
top_logprobs top_p truncate_prompt_tokens unknown""".split()  # noqa: SIM905


def any_request(rng: random.Random, text: str) -> tuple[str, Body]:
    """A valid request to one of the routes."""
    messages = [{"role": "user", "content": text}]
    common = {"max_tokens": rng.randint(1, 3), "temperature": 0, "stream": rng.random() < 0.5}
    forced = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}
    return rng.choice(
        [
            (COMPLETIONS, {"prompt": text, **common, **rng.choice(VARIATIONS)}),
            (COMPLETIONS, {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1, **common}),
            ("/v1/chat/completions", {"messages": messages, **common, **rng.choice([*VARIATIONS, forced])}),
            ("/v1/messages", {"messages": messages, **common}),
            ("/v1/responses", {"input": messages, "max_output_tokens": 2, "temperature": 0}),
            ("/tokenize", rng.choice([{"prompt": text}, {"messages": messages}])),
            ("/detokenize", {"tokens": [5, 6, 7]}),
        ]
    )


def spoiled(rng: random.Random, value: Any, is_body: bool = True) -> Any:
    """A copy with an odd value somewhere in it."""
    if isinstance(value, dict) and value and (is_body or rng.random() < 0.7):
        key = rng.choice(OTHER_FIELDS if is_body and rng.random() < 0.5 else list(value))
        odd = spoiled(rng, value.get(key), is_body=False)
        return value | {key: 1 if odd is None and key.startswith("max_") else odd}  # null would lift the limit
    if isinstance(value, list) and value and rng.random() < 0.7:
        return [spoiled(rng, value[0], is_body=False), *value[1:]]
    return rng.choice(ODD_VALUES)


class Soak:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self._cases: list[tuple[Body, str]] = []  # each with the text that it gets alone
        self.outcomes = Counter[str]()

    async def prepare(self) -> None:
        rng = random.Random(0)
        openings = [" ".join(rng.choices(WORDS, k=16)) for _ in range(4)]  # They are shared, so blocks are reused.
        for _ in range(64):
            prompt = " ".join([rng.choice(openings), *rng.choices(WORDS, k=rng.randint(1, 12))])
            body = {"prompt": prompt, "max_tokens": rng.randint(1, 4), "temperature": 0}
            self._cases.append((body, await self._text(body)))

    async def send(self, number: int) -> None:
        """What is sent depends on the number alone, so a fault can be repeated."""
        rng = random.Random(number)
        body, alone = rng.choice(self._cases)
        path, other = any_request(rng, body["prompt"])
        kind = rng.choices(["compared", "valid", "clumsy", "torn", "abandoned"], [25, 20, 40, 5, 10])[0]
        if kind == "compared":
            sound = await self._text(body | {"stream": rng.random() < 0.5}) == alone
        elif kind == "valid":
            sound = await self._status(path, as_json(other)) == 200
        elif kind == "clumsy":
            other = spoiled(rng, other)
            sound = await self._status(path, as_json(other)) < 500
        elif kind == "torn":
            data = as_json(other)
            sound = await self._status(path, data[: rng.randrange(len(data))]) == 400
        else:
            sound = await self._abandon(rng, body)
        self.outcomes[kind if sound else "faults"] += 1
        if not sound and self.outcomes["faults"] <= 20:
            print(f"Request {number} ({kind}) failed: {body if kind == 'compared' else (path, other)}", flush=True)

    async def _status(self, path: str, data: bytes) -> int:
        """A stream that ends in a failure of the server counts as a 500."""
        async with self._http.post(path, data=data) as response:
            answer = await response.read()
        return 500 if b'"server_error"' in answer or b'"api_error"' in answer else response.status

    async def _text(self, body: Body) -> str:
        async with self._http.post(COMPLETIONS, json=body, raise_for_status=True) as response:
            text = await response.text()
        events = [line.removeprefix("data: ") for line in text.split("\n\n")[:-2]] if body.get("stream") else [text]
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)

    async def _abandon(self, rng: random.Random, body: Body) -> bool:
        """Leave in the middle of the upload, while waiting, or once a stream has begun."""
        endless = as_json(body | {"max_tokens": 200, "ignore_eos": True, "stream": rng.random() < 0.5})
        headers = {"Content-Length": str(len(endless) + rng.choice([0, 0, 0, 1]))}
        with suppress(TimeoutError):
            async with asyncio.timeout(rng.uniform(0, 0.1)):
                async with self._http.post(COMPLETIONS, data=endless, headers=headers) as response:
                    await response.content.readany()
                    response.close()
                    return response.status == 200
        return True


async def run(url: str, pid: int, options: argparse.Namespace) -> bool:
    sizes = []
    async with session(url) as http:
        soak = Soak(http)
        await soak.prepare()
        per_round = options.requests // ROUNDS
        for first in range(0, ROUNDS * per_round, per_round):
            numbers = iter(range(first, first + per_round))

            async def client(numbers: Any = numbers) -> None:
                for number in numbers:
                    await soak.send(number)

            with Usage(pid) as usage:
                await asyncio.gather(*(client() for _ in range(options.clients)))
                await asyncio.sleep(2)  # for the last hang-ups to arrive
            blocks = await metric(http, "kv_pool_blocks_in_use")
            soak.outcomes["faults"] += bool(blocks)
            sizes.append(usage.resident_bytes())
            figures = {"blocks_in_use": blocks, "preemptions": await metric(http, "num_preemptions_total")}
            figures |= {"resident_mb": round(sizes[-1] / 1e6), "cpu_seconds": round(usage.cpu_seconds)}
            print(json.dumps({**soak.outcomes, **figures}), flush=True)
    return not soak.outcomes["faults"] and sizes[-1] <= (1 + ALLOWED_GROWTH) * max(sizes[:WARM_ROUNDS])


def template_flags(model: str) -> list[str]:
    """The soak also chats, so a model without a template is given a plain one."""
    from transformers import AutoTokenizer

    plain = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    return [] if AutoTokenizer.from_pretrained(model).chat_template else [f"--chat-template={plain}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", nargs="?", help="by default a tiny one")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--clients", type=int, default=100)
    options, settings = parser.parse_known_args()
    own = template_flags(options.model) if options.model else TINY
    with serving(options.model or TINY_MODEL, [*own, *SMALL_POOL, *settings]) as server:
        sound = asyncio.run(run(*server, options))
    sys.exit(0 if sound else "The soak found a fault.")


if __name__ == "__main__":
    main()
