"""Prometheus metrics under vLLM's names, and the periodic line in the log."""

import asyncio
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from jaxinfer.engine.core import SchedulerStats
from jaxinfer.frontend.request import Output

logger = logging.getLogger(__name__)

LOG_SECONDS = 10
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class _TokenGaps(Collector):
    """A histogram that is filled in bulk: `Histogram.observe` is too slow for every token."""

    def __init__(self, labels: dict[str, str]) -> None:
        self.unsorted: list[float] = []
        self._labels = labels
        self._counts = np.zeros(len(_SECONDS) + 1, int)
        self._sum = 0.0

    def sort_in(self) -> None:
        self._counts += np.bincount(
            np.searchsorted(_SECONDS, self.unsorted), minlength=len(self._counts)
        )
        self._sum += sum(self.unsorted)
        self.unsorted.clear()

    def collect(self) -> Iterator[HistogramMetricFamily]:
        self.sort_in()
        name, text = "vllm:inter_token_latency_seconds", "From one token to the next"
        family = HistogramMetricFamily(name, text, labels=list(self._labels))
        buckets = zip([*map(str, _SECONDS), "+Inf"], self._counts.cumsum().tolist(), strict=True)
        family.add_metric(list(self._labels.values()), list(buckets), self._sum)
        yield family


class Metrics:
    """Each choice of a request counts as one request, and its prompt counts once."""

    def __init__(self, model: str, page_size: int, load: SchedulerStats) -> None:
        self._registry = CollectorRegistry()
        self._labels = {"model_name": model, "engine": "0"}
        self._load = load
        self._recent_prompt_tokens = self._recent_generated_tokens = 0
        self._gaps = _TokenGaps(self._labels)
        self.token_gaps = self._gaps.unsorted  # seconds, to be appended to
        self._registry.register(self._gaps)
        ProcessCollector(registry=self._registry)
        for name, text, read in [
            ("num_requests_running", "Requests with a slot", lambda: self._load.running),
            ("num_requests_waiting", "Requests in the queue", lambda: self._load.waiting),
            ("kv_cache_usage_perc", "Share of pages that requests hold", self._usage),
            ("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc", self._usage),
        ]:
            self._metric(Gauge, name, text).set_function(read)
        config = {"block_size": str(page_size), "num_gpu_blocks": str(load.pages)}
        self._metric(Gauge, "cache_config_info", "The KV cache's shape", config).set(1)
        self._prompt = self._metric(Counter, "prompt_tokens", "Prompt tokens, cached or not")
        self._generated = self._metric(Counter, "generation_tokens", "Generated tokens")
        self._preemptions = self._metric(Counter, "num_preemptions", "Requests that lost pages")
        self._queries = self._metric(Counter, "prefix_cache_queries", "Tokens looked up")
        self._hits = self._metric(Counter, "prefix_cache_hits", "Tokens found")
        self._guessed = self._metric(Counter, "spec_decode_num_draft_tokens", "Tokens guessed")
        self._accepted = self._metric(Counter, "spec_decode_num_accepted_tokens", "Right guesses")
        endings = Counter(
            "vllm:request_success",
            "Requests that have ended",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )
        self._endings = {
            reason: endings.labels(**self._labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        self._histograms = {
            name: self._metric(
                Histogram, name, text, buckets=_SECONDS if name.endswith("seconds") else _TOKENS
            )
            for name, text in {
                "time_to_first_token_seconds": "From arrival to the first token",
                "e2e_request_latency_seconds": "From arrival to the last token",
                "request_time_per_output_token_seconds": "A request's mean time between tokens",
                "request_queue_time_seconds": "From arrival to getting a slot",
                "request_prefill_time_seconds": "From getting a slot to the first token",
                "request_decode_time_seconds": "From the first token to the last",
                "request_prompt_tokens": "A request's prompt tokens",
                "request_generation_tokens": "A request's generated tokens",
            }.items()
        }

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def stepped(self, outputs: list[Output], load: SchedulerStats) -> None:
        generated = sum(len(output.token_ids) for output in outputs)
        self._generated.inc(generated)
        self._recent_generated_tokens += generated
        self._preemptions.inc(load.preemptions - self._load.preemptions)
        self._guessed.inc(load.guessed - self._load.guessed)
        self._accepted.inc(load.accepted - self._load.accepted)
        self._load = load
        if len(self.token_gaps) > 4096:
            self._gaps.sort_in()

    def started(self, output: Output, arrived_at: float, now: float) -> None:
        if not output.index:
            tokens = len(output.request.prompt_ids)
            self._prompt.inc(tokens)
            self._recent_prompt_tokens += tokens
            self._queries.inc(tokens)
            self._hits.inc(output.cached_tokens)
        self._observe(
            time_to_first_token_seconds=now - arrived_at,
            request_queue_time_seconds=output.admitted_at - arrived_at,
            request_prefill_time_seconds=now - output.admitted_at,
        )

    def ended(
        self, output: Output, tokens: int, arrived_at: float, first_at: float, now: float
    ) -> None:
        self._endings[str(output.finish_reason)].inc()
        self._observe(
            e2e_request_latency_seconds=now - arrived_at,
            request_decode_time_seconds=now - first_at,
            request_time_per_output_token_seconds=(now - first_at) / max(tokens - 1, 1),
            request_prompt_tokens=len(output.request.prompt_ids),
            request_generation_tokens=tokens,
        )

    def cut_short(self, count: int, reason: str) -> None:
        self._endings[reason].inc(count)

    async def log_throughput(self) -> None:
        while True:
            await asyncio.sleep(LOG_SECONDS)
            prompt, generated = self._recent_prompt_tokens, self._recent_generated_tokens
            self._recent_prompt_tokens = self._recent_generated_tokens = 0
            if prompt or generated or self._load.running:
                logger.info(
                    "Throughput: %.1f prompt tokens/s, %.1f generated tokens/s. "
                    "Running: %d, waiting: %d, KV cache: %.1f%%",
                    *(prompt / LOG_SECONDS, generated / LOG_SECONDS),
                    *(self._load.running, self._load.waiting, 100 * self._usage()),
                )

    def _usage(self) -> float:
        return self._load.used_pages / self._load.pages

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)

    def _metric(
        self, kind: Any, name: str, text: str, labels: dict[str, str] | None = None, **options: Any
    ) -> Any:
        labels = self._labels | (labels or {})
        metric = kind(f"vllm:{name}", text, list(labels), registry=self._registry, **options)
        return metric.labels(**labels)
