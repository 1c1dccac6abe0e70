"""Prometheus metrics. Each is there under our prefix, and under vLLM's for its dashboards and autoscalers."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from autodeploy.core.encoder_input import Tokens
from autodeploy.core.outputs import RequestOutput
from autodeploy.engine.request import Request

Stats = dict[str, Any]

_PREFIXES = ("autodeploy:", "vllm:")
_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]
_COUNTS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]
_SLEEP_STATES = ("awake", "weights_offloaded", "discard_all")  # vLLM's names for the levels

# name: (its kind, its key in the engine's stats, its meaning)
_FROM_STATS = {
    "num_requests_running": (GaugeMetricFamily, "running", "Sequences in the batch."),
    "num_requests_waiting": (GaugeMetricFamily, "waiting", "Sequences in the queue."),
    "compiles_after_warmup": (GaugeMetricFamily, "compiles_after_warmup", "Should stay 0."),
    "num_preemptions": (CounterMetricFamily, "preemptions", "Sequences sent back to the queue."),
    "mm_cache_queries": (CounterMetricFamily, "pictures", "Pictures in requests."),
    "mm_cache_hits": (CounterMetricFamily, "reused_pictures", "Pictures that had been processed already."),
    "spec_decode_num_draft_tokens": (CounterMetricFamily, "drafted_tokens", "Tokens that were drafted."),
    "spec_decode_num_accepted_tokens": (CounterMetricFamily, "accepted_tokens", "Drafts that were accepted."),
}


class Metrics:
    def __init__(self, model: str, stats: Callable[[], Stats]) -> None:
        self._model = model
        self._stats = stats
        self._registry = CollectorRegistry()
        self._encoding = 0  # sequences, which wait on this side of the engine

        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens.")
        self.generation_tokens = self._counter("generation_tokens", "Generated tokens.")
        self.cache_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up for reuse.")
        self.cache_hits = self._counter("prefix_cache_hits", "Prompt tokens that were reused.")
        self.rejections = self._counter("admission_rejections", "Requests that were refused for a full queue.")
        labels = ["model_name", "finished_reason"]
        ends = Counter("request_success", "Sequences that ended.", labels, registry=self._registry)
        self.ends = {reason: ends.labels(model, reason) for reason in ("stop", "length", "abort")}

        self.first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.inter_token = self._histogram("inter_token_latency_seconds", "Between updates, for each token.")
        self.per_token = self._histogram("request_time_per_output_token_seconds", "The mean gap between tokens.")
        self.latency = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue_time = self._histogram("request_queue_time_seconds", "From the queue to the first step.")
        self.prefill_time = self._histogram("request_prefill_time_seconds", "From the first step to the first token.")
        self.decode_time = self._histogram("request_decode_time_seconds", "From the first token to the last.")
        self.inference_time = self._histogram("request_inference_time_seconds", "Prefill and decode together.")
        self.prompt_length = self._histogram("request_prompt_tokens", "A request's prompt.")
        self.output_length = self._histogram("request_generation_tokens", "A request's output.")
        self.longest_output = self._histogram("request_max_num_generation_tokens", "Its longest sequence's output.")
        self.asked_sequences = self._histogram("request_params_n", "A request's n.")
        self.asked_tokens = self._histogram("request_params_max_tokens", "The most tokens that a sequence may get.")

    def collect(self) -> list[Metric]:
        """It waits for the engine's step."""
        families = [*self._registry.collect(), *self._from_stats(self.stats())]
        return [_prefixed(prefix, family) for prefix in _PREFIXES for family in families]

    def stats(self) -> Stats:
        stats = self._stats()
        return stats | {"running": stats["running"] + self._encoding}

    def total(self, counter: str, **labels: str) -> float:
        return self._registry.get_sample_value(f"{counter}_total", {"model_name": self._model, **labels}) or 0

    @contextmanager
    def encoding(self, sequences: list[Tokens], arrived: float) -> Iterator[None]:
        """Records a request to an encoder, which runs in the block."""
        self._encoding += len(sequences)
        try:
            yield
        except BaseException:
            self.ends["abort"].inc(len(sequences))
            raise
        finally:
            self._encoding -= len(sequences)
        tokens = sum(len(sequence.ids) for sequence in sequences)
        self.ends["stop"].inc(len(sequences))
        self.prompt_tokens.inc(tokens)
        self.prompt_length.observe(tokens)
        self.latency.observe(time.monotonic() - arrived)

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(name, meaning, ["model_name"], registry=self._registry).labels(self._model)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        buckets = _SECONDS if name.endswith("_seconds") else _COUNTS
        return Histogram(name, meaning, ["model_name"], registry=self._registry, buckets=buckets).labels(self._model)

    def _mean(self, name: str, meaning: str, total: float, count: float) -> Metric:
        """A histogram of which only the sum and the count are known."""
        family = HistogramMetricFamily(name, meaning, labels=["model_name"])
        family.add_metric([self._model], [("+Inf", count)], total)
        return family

    def _from_stats(self, stats: Stats) -> Iterator[Metric]:
        for name, (kind, key, meaning) in _FROM_STATS.items():
            family = kind(name, meaning, labels=["model_name"])
            family.add_metric([self._model], stats[key])
            yield family

        waiting = GaugeMetricFamily("num_requests_waiting_by_reason", "The queue.", labels=["model_name", "reason"])
        waiting.add_metric([self._model, "capacity"], stats["waiting"])
        yield waiting

        sleep = GaugeMetricFamily("engine_sleep_state", "1 for the present one.", labels=["model_name", "sleep_state"])
        for level, state in enumerate(_SLEEP_STATES):
            sleep.add_metric([self._model, state], level == stats["sleep_level"])
        yield sleep

        ended = sum(self.total("request_success", finished_reason=reason) for reason in self.ends)
        yield self._mean("request_num_preemptions", "A sequence's preemptions.", stats["preemptions"], ended)
        tokens = self.total("prompt_tokens") - self.total("prefix_cache_hits") + self.total("generation_tokens")
        yield self._mean("iteration_tokens_total", "Tokens that a step computes or generates.", tokens, stats["steps"])

        fullest = GaugeMetricFamily("kv_cache_usage_perc", "Use of the fullest pool, 0 to 1.", labels=["model_name"])
        fullest.add_metric([self._model], cache_use(stats))
        labels = ["model_name", "pool", "kind"]
        usage = GaugeMetricFamily("kv_pool_usage_perc", "Use of each pool, 0 to 1.", labels=labels)
        blocks = GaugeMetricFamily("kv_pool_blocks_in_use", "Blocks that live requests hold.", labels=labels)
        sizes = ["block_size", "num_gpu_blocks", "kv_cache_size_tokens", "kv_cache_max_concurrency"]
        info = GaugeMetricFamily("cache_config_info", "The size of each pool.", labels=labels + sizes)
        for index, pool in enumerate(stats["kv_pools"]):
            own = [self._model, str(index), pool["kind"]]
            usage.add_metric(own, pool["blocks_in_use"] / pool["blocks"])
            blocks.add_metric(own, pool["blocks_in_use"])
            figures = pool["tokens"] // pool["blocks"], pool["blocks"], pool["tokens"], pool["concurrent_requests"]
            info.add_metric([*own, *map(str, figures)], 1)
        yield from (fullest, usage, blocks, info)


def cache_use(stats: Stats) -> float:
    """Of the fullest pool, from 0 to 1."""
    return max((pool["blocks_in_use"] / pool["blocks"] for pool in stats["kv_pools"]), default=0)


def _prefixed(prefix: str, family: Metric) -> Metric:
    renamed = copy.copy(family)
    renamed.name = prefix + family.name
    # The times at which series were created would double their number.
    kept = (sample for sample in family.samples if not sample.name.endswith("_created"))
    renamed.samples = [sample._replace(name=prefix + sample.name) for sample in kept]
    return renamed


class Timeline:
    """Records one prompt's progress."""

    def __init__(self, metrics: Metrics, request: Request, arrived: float) -> None:
        self._metrics = metrics
        self._request = request
        self._arrived = arrived
        self._queued = self._first = self._latest = time.monotonic()
        self._length = 0  # of the longest sequence
        self._tokens = 0  # of all sequences

    def update(self, output: RequestOutput) -> None:
        now = time.monotonic()
        lengths = [len(each.token_ids) for each in output.outputs]
        length = max(lengths)
        tokens = sum(lengths)
        self._metrics.generation_tokens.inc(tokens - self._tokens)
        if not self._length:
            self._record_start(output, now)
        elif length > self._length:
            self._metrics.inter_token.observe((now - self._latest) / (length - self._length))
        self._length = length
        self._tokens = tokens
        self._latest = now
        if output.finished:
            self._record_end(output, now)

    def _record_start(self, output: RequestOutput, now: float) -> None:
        metrics = self._metrics
        self._first = now
        metrics.first_token.observe(now - self._arrived)
        metrics.prompt_tokens.inc(len(output.prompt_token_ids))
        metrics.cache_queries.inc(len(output.prompt_token_ids))
        metrics.cache_hits.inc(output.num_cached_tokens)

    def _record_end(self, output: RequestOutput, now: float) -> None:
        metrics = self._metrics
        sequence = self._request.completions[0].sequence
        scheduled = min(self._request.scheduled_at or self._queued, self._first)
        metrics.latency.observe(now - self._arrived)
        metrics.queue_time.observe(scheduled - self._queued)
        metrics.prefill_time.observe(self._first - scheduled)
        metrics.decode_time.observe(now - self._first)
        metrics.inference_time.observe(now - scheduled)
        metrics.prompt_length.observe(len(output.prompt_token_ids))
        metrics.output_length.observe(self._tokens)
        metrics.longest_output.observe(self._length)
        metrics.asked_sequences.observe(len(output.outputs))
        metrics.asked_tokens.observe(sequence.max_len - sequence.prompt_len)
        if self._length > 1:
            metrics.per_token.observe((now - self._first) / (self._length - 1))
