"""What was measured of each request, and the figures that are made of it."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np


@dataclass
class Timeline:
    """One request, in seconds on a common clock."""

    sent: float  # At a given rate, this is when it was due, so that a backlog counts as latency.
    arrivals: list[float] = field(default_factory=list)  # These are of its tokens, or of a server's chunks.
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    is_follow_up: bool = False


def summarize(timelines: list[Timeline]) -> dict[str, Any]:
    seconds = max(each.arrivals[-1] for each in timelines) - min(each.sent for each in timelines)
    prompt_tokens = sum(each.prompt_tokens for each in timelines)
    output_tokens = sum(each.output_tokens for each in timelines)
    gaps = [late - early for each in timelines for early, late in pairwise(each.arrivals)]
    streams = [each for each in timelines if each.output_tokens > 1]
    paces = [(each.arrivals[-1] - each.arrivals[0]) / (each.output_tokens - 1) for each in streams]
    return {
        "requests": len(timelines),
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "prefix_hit_tokens": sum(each.cached_tokens for each in timelines),
        "seconds": seconds,
        "requests_per_second": len(timelines) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "total_tokens_per_second": (prompt_tokens + output_tokens) / seconds,
        "first_token_ms": _percentiles([each.arrivals[0] - each.sent for each in timelines]),
        "follow_up_ms": _percentiles([each.arrivals[0] - each.sent for each in timelines if each.is_follow_up]),
        "inter_token_ms": _percentiles(gaps),
        "per_output_token_ms": _percentiles(paces),
        "request_ms": _percentiles([each.arrivals[-1] - each.sent for each in timelines]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ms = 1000 * np.array(seconds)
    return {"mean": float(ms.mean()), **{f"p{rank}": float(np.percentile(ms, rank)) for rank in (50, 90, 99)}}
