"""Latency and throughput, as a caller that streams its requests sees them."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from autodeploy.engine.request import Request
    from autodeploy.llm import LLM


class Timeline(NamedTuple):
    """One request, in seconds on a common clock."""

    prompt_tokens: int
    sent: float
    tokens: list[float]  # when each one arrived


def run(llm: "LLM", requests: list["Request"], concurrency: int) -> Iterator[Timeline]:
    """Keeps `concurrency` requests running, and yields each one's timeline as it finishes."""
    timelines: dict[str, Timeline] = {}

    def send() -> Iterator["Request"]:
        for request in requests:
            timelines[request.output.request_id] = Timeline(
                len(request.output.prompt_token_ids), time.perf_counter(), []
            )
            yield request

    with closing(llm.stream(send(), concurrency=concurrency)) as outputs:
        for output in outputs:
            timeline = timelines[output.request_id]
            gained = len(output.outputs[0].token_ids) - len(timeline.tokens)
            timeline.tokens.extend([time.perf_counter()] * gained)
            if output.finished:
                yield timeline


def summarize(timelines: list[Timeline]) -> dict[str, Any]:
    seconds = max(each.tokens[-1] for each in timelines) - min(each.sent for each in timelines)
    prompt_tokens = sum(each.prompt_tokens for each in timelines)
    output_tokens = sum(len(each.tokens) for each in timelines)
    return {
        "requests": len(timelines),
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "seconds": seconds,
        "requests_per_second": len(timelines) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "total_tokens_per_second": (prompt_tokens + output_tokens) / seconds,
        "first_token_ms": _percentiles([each.tokens[0] - each.sent for each in timelines]),
        "inter_token_ms": _percentiles([late - early for each in timelines for early, late in pairwise(each.tokens)]),
        "request_ms": _percentiles([each.tokens[-1] - each.sent for each in timelines]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ms = 1000 * np.array(seconds)
    return {"mean": float(ms.mean()), **{f"p{rank}": float(np.percentile(ms, rank)) for rank in (50, 90, 99)}}
