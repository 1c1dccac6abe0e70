"""A log line of throughput, queue and cache use, every few seconds while there is traffic."""

import logging
import threading
import time
from contextlib import suppress

from autodeploy.errors import AutoDeployError
from autodeploy.server.metrics import Metrics, cache_use

log = logging.getLogger("autodeploy")

_PERIOD_SECONDS = 10
_COUNTERS = ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits")
_TEXT = (
    "Prompts %(prompt_tokens_per_second).1f tokens/s, output %(output_tokens_per_second).1f tokens/s, "
    "%(running)d running, %(waiting)d waiting, KV cache %(kv_cache_percent).1f%% used, "
    "%(reused_percent).1f%% of prompt tokens reused."
)


class PeriodicLine:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._totals = dict.fromkeys(_COUNTERS, 0.0)
        self._was_busy = False

    def start(self) -> None:
        """Its thread ends with the engine."""
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        with suppress(AutoDeployError):
            while True:
                began = time.monotonic()
                time.sleep(_PERIOD_SECONDS)
                self.write(time.monotonic() - began)

    def write(self, seconds: float) -> None:
        """Covers the time since the last call. An idle server says so once, and is then quiet."""
        totals = {name: self._metrics.total(name) for name in _COUNTERS}
        gained = {name: totals[name] - self._totals[name] for name in _COUNTERS}
        self._totals = totals
        stats = self._metrics.stats()
        fields = {
            "prompt_tokens_per_second": round(gained["prompt_tokens"] / seconds, 1),
            "output_tokens_per_second": round(gained["generation_tokens"] / seconds, 1),
            "running": stats["running"],
            "waiting": stats["waiting"],
            "kv_cache_percent": round(100 * cache_use(stats), 1),
            "reused_percent": round(100 * gained["prefix_cache_hits"] / (gained["prefix_cache_queries"] or 1), 1),
        }
        is_busy = any(fields.values())
        if is_busy or self._was_busy:
            log.info(_TEXT, fields, extra={"fields": fields})
        self._was_busy = is_busy
