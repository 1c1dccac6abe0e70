"""Prometheus metrics. Where vLLM has the same one, the name is vLLM's under another prefix."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from autodeploy.core.outputs import RequestOutput

_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]
_TOKENS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]


class Metrics(Collector):
    def __init__(self, model: str, stats: Callable[[], dict[str, Any]]) -> None:
        self._model, self._stats = model, stats
        self.registry = CollectorRegistry()
        self.registry.register(self)

        def metric(kind: Any, name: str, meaning: str, **options: Any) -> Any:
            return kind(f"autodeploy:{name}", meaning, ["model_name"], registry=self.registry, **options).labels(model)

        def seconds(name: str, meaning: str) -> Any:
            return metric(Histogram, f"{name}_seconds", meaning, buckets=_SECONDS)

        self.prompt_tokens = metric(Counter, "prompt_tokens", "Prompt tokens.")
        self.generation_tokens = metric(Counter, "generation_tokens", "Generated tokens.")
        self.cache_queries = metric(Counter, "prefix_cache_queries", "Prompt tokens looked up for reuse.")
        self.cache_hits = metric(Counter, "prefix_cache_hits", "Prompt tokens that were reused.")
        self.first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self.inter_token = seconds("inter_token_latency", "Between a request's updates, for each token.")
        self.per_token = seconds("request_time_per_output_token", "A request's mean gap between tokens.")
        self.latency = seconds("e2e_request_latency", "From arrival to the last token.")
        self.prompt_length = metric(Histogram, "request_prompt_tokens", "A request's prompt.", buckets=_TOKENS)
        self.output_length = metric(Histogram, "request_generation_tokens", "A request's output.", buckets=_TOKENS)
        labels = ["model_name", "finished_reason"]
        ends = Counter("autodeploy:request_success", "Sequences that ended.", labels, registry=self.registry)
        self.ends = {reason: ends.labels(model, reason) for reason in ("stop", "length", "abort")}

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        pools = stats["kv_pools"]
        usage = [pool["blocks_in_use"] / pool["blocks"] for pool in pools]
        for kind, name, meaning, value in [
            (GaugeMetricFamily, "num_requests_running", "Sequences in the batch.", stats["running"]),
            (GaugeMetricFamily, "num_requests_waiting", "Sequences in the queue.", stats["waiting"]),
            (GaugeMetricFamily, "kv_cache_usage_perc", "Use of the fullest pool, 0 to 1.", max(usage, default=0)),
            (CounterMetricFamily, "num_preemptions", "Sequences sent back to the queue.", stats["preemptions"]),
            (GaugeMetricFamily, "compiles_after_warmup", "Should stay 0.", stats["compiles_after_warmup"]),
        ]:
            family = kind(f"autodeploy:{name}", meaning, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family
        for name, meaning, values in [
            ("kv_pool_usage_perc", "Use of each pool, 0 to 1.", usage),
            ("kv_pool_blocks_in_use", "Blocks that live requests hold.", [pool["blocks_in_use"] for pool in pools]),
        ]:
            family = GaugeMetricFamily(f"autodeploy:{name}", meaning, labels=["model_name", "pool", "kind"])
            for index, (pool, value) in enumerate(zip(pools, values, strict=True)):
                family.add_metric([self._model, str(index), pool["kind"]], value)
            yield family


class Timeline:
    """Records one prompt's progress."""

    def __init__(self, metrics: Metrics, arrived: float) -> None:
        self._metrics, self._arrived = metrics, arrived
        self._first = self._latest = arrived
        self._length = self._tokens = 0  # of the longest sequence, and of all

    def update(self, output: RequestOutput) -> None:
        metrics, now = self._metrics, time.monotonic()
        lengths = [len(each.token_ids) for each in output.outputs]
        length, tokens, prompt = max(lengths), sum(lengths), len(output.prompt_token_ids)
        metrics.generation_tokens.inc(tokens - self._tokens)
        if not self._length:
            self._first = now
            metrics.first_token.observe(now - self._arrived)
            metrics.prompt_tokens.inc(prompt)
            metrics.cache_queries.inc(prompt)
            metrics.cache_hits.inc(output.num_cached_tokens)
        elif length > self._length:
            metrics.inter_token.observe((now - self._latest) / (length - self._length))
        self._length, self._tokens, self._latest = length, tokens, now
        if output.finished:
            metrics.latency.observe(now - self._arrived)
            metrics.prompt_length.observe(prompt)
            metrics.output_length.observe(tokens)
            if length > 1:
                metrics.per_token.observe((now - self._first) / (length - 1))
