"""Run a workload on any server that speaks OpenAI's API."""

import asyncio
import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from autodeploy.errors import ConfigError
from autodeploy.tools.benchmark.timeline import Timeline
from autodeploy.tools.benchmark.workload import Session, Turn, following

# The API does not tell a vocabulary's size, and every model has these.
TOKEN_IDS = range(3, 256)

_PATIENCE = aiohttp.ClientTimeout(sock_connect=30, sock_read=600)
_LONGEST_LINE = 16 << 20  # A chunk may repeat the ids of the whole prompt.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


class _Failure(Exception):
    pass


@dataclass
class RemoteRun:
    url: str
    api_key: str | None
    model: str | None  # None is the first one that the server lists.
    fields: dict[str, Any]  # Every request's body has these.
    failures: list[str] = field(default_factory=list)
    lacks_usage: bool = False
    lacks_token_ids: bool = False

    def __post_init__(self) -> None:
        if not re.match(r"https?://[^/]", self.url):
            raise ConfigError(f"--url takes an address such as http://localhost:8000, not {self.url!r}.")
        base = re.sub(r"(/chat)?/completions$", "", self.url.rstrip("/"))
        self._base = base if base.endswith("/v1") else f"{base}/v1"

    async def run(self, sessions: list[Session], concurrency: int | None, finished: Callable[[Timeline], None]) -> None:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        connector = aiohttp.TCPConnector(limit=0)
        http = aiohttp.ClientSession(
            connector=connector, headers=headers, timeout=_PATIENCE, read_bufsize=_LONGEST_LINE
        )
        async with http:
            self.model = self.model or await self._first_model(http)
            places = asyncio.Semaphore(concurrency or len(sessions))
            start = time.perf_counter()

            async def client(session: Session) -> None:
                due = None if session.arrival is None else start + session.arrival
                if due:
                    await asyncio.sleep(due - time.perf_counter())
                async with places:
                    try:
                        await self._converse(http, session, due or time.perf_counter(), finished)
                    except (_Failure, aiohttp.ClientError, TimeoutError) as error:
                        self.failures.append(str(error) or type(error).__name__)
                    except _MALFORMED as error:
                        self.failures.append(f"The answer is not in OpenAI's form ({error!r})")

            await asyncio.gather(*map(client, sessions))

    async def _first_model(self, http: aiohttp.ClientSession) -> str:
        try:
            async with http.get(f"{self._base}/models") as response:
                await _check_status(response)
                return (await response.json())["data"][0]["id"]
        except (_Failure, aiohttp.ClientError, TimeoutError, *_MALFORMED) as error:
            raise ConfigError(f"The server lists no model ({error}). Check --url, or give MODEL.") from None

    async def _converse(
        self, http: aiohttp.ClientSession, session: Session, sent: float, finished: Callable[[Timeline], None]
    ) -> None:
        turn = session.turns[0]
        for done in range(1, len(session.turns) + 1):
            timeline = Timeline(sent, is_follow_up=done > 1)
            answer = await self._ask(http, turn, timeline, wants_ids=done < len(session.turns))
            finished(timeline)
            if done < len(session.turns):
                if not answer:
                    self.lacks_token_ids = True
                    answer = [TOKEN_IDS[0]] * timeline.output_tokens
                turn = following(session.turns[done], turn, answer)
                sent = time.perf_counter()

    async def _ask(self, http: aiohttp.ClientSession, turn: Turn, timeline: Timeline, wants_ids: bool) -> list[int]:
        """Fills in the timeline, and gives the answer's ids if the server tells them."""
        body = {"model": self.model, "max_tokens": turn.max_tokens, **self.fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"messages": turn.messages} if turn.prompt is None else {"prompt": turn.prompt}
        if wants_ids:
            body["return_token_ids"] = True
        route = "chat/completions" if turn.prompt is None else "completions"
        answer: list[int] = []
        usage = None
        has_ended = False
        async with http.post(f"{self._base}/{route}", json=body, allow_redirects=False) as response:
            await _check_status(response)
            async for line in response.content:
                now = time.perf_counter()
                if not line.startswith(b"data:"):
                    continue
                if line[5:].strip() == b"[DONE]":
                    has_ended = True
                    continue
                chunk = json.loads(line[5:])
                if chunk.get("error"):
                    raise _Failure(f"The stream ended with an error: {chunk['error']}")
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or []:
                    answer += choice.get("token_ids") or []
                    has_ended = has_ended or bool(choice.get("finish_reason"))
                    if _brings_tokens(choice) or (has_ended and not timeline.arrivals):
                        timeline.arrivals.append(now)
        if not (has_ended and timeline.arrivals):
            raise _Failure("The answer is not a whole stream of events")
        self._count(timeline, turn, usage)
        return answer

    def _count(self, timeline: Timeline, turn: Turn, usage: dict[str, Any] | None) -> None:
        if usage:
            timeline.prompt_tokens = usage["prompt_tokens"]
            timeline.output_tokens = usage["completion_tokens"]
            timeline.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        else:
            self.lacks_usage = True
            timeline.prompt_tokens = len(turn.prompt) if isinstance(turn.prompt, list) else 0
            timeline.output_tokens = len(timeline.arrivals)


def _brings_tokens(choice: dict[str, Any]) -> bool:
    """A chat may open with its role alone, and any stream may close with its finish reason alone."""
    if "delta" in choice:
        return any(value for key, value in choice["delta"].items() if key != "role")
    # A token may have no text, as half of a character has none.
    return bool(choice.get("text") or choice.get("token_ids")) or not choice.get("finish_reason")


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = (await response.content.read(500)).decode(errors="replace")
        remedy = " Give --api-key" if response.status == 401 else ""
        raise _Failure(f"HTTP {response.status}: {text.strip()}{remedy}")
