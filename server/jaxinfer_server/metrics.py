"""Prometheus metrics under vLLM's names, and the periodic line in the log."""

import asyncio
import collections
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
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
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from jaxinfer.engine.async_client import OutputStream
from jaxinfer.engine.client import EngineClient
from jaxinfer.frontend.request import Output, Request

logger = logging.getLogger(__name__)

LOG_SECONDS = 10
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class _TokenGaps(Collector):
    """A histogram that is filled in bulk: `Histogram.observe` is too slow for every token."""

    def __init__(self, labels: dict[str, str]) -> None:
        self._unbinned: list[float] = []
        self._labels = labels
        self._counts = np.zeros(len(_SECONDS) + 1, int)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._unbinned.append(seconds)
        if len(self._unbinned) > 4096:
            self._bin()

    def _bin(self) -> None:
        self._counts += np.bincount(
            np.searchsorted(_SECONDS, self._unbinned), minlength=len(self._counts)
        )
        self._sum += sum(self._unbinned)
        self._unbinned.clear()

    def collect(self) -> Iterator[HistogramMetricFamily]:
        self._bin()
        name, text = "vllm:inter_token_latency_seconds", "From one token to the next"
        family = HistogramMetricFamily(name, text, labels=list(self._labels))
        buckets = zip([*map(str, _SECONDS), "+Inf"], self._counts.cumsum().tolist(), strict=True)
        family.add_metric(list(self._labels.values()), list(buckets), self._sum)
        yield family


class _Adapters(Collector):
    """Gateways route by these labels, and take the series with the latest time as its value."""

    def __init__(self, client: EngineClient, slots: int) -> None:
        self._client = client
        self._slots = slots

    def collect(self) -> Iterator[GaugeMetricFamily]:
        stats = self._client.stats
        labels = {
            "max_lora": str(self._slots),
            "running_lora_adapters": ",".join(sorted(set(stats.running_adapters))),
            "waiting_lora_adapters": ",".join(sorted(set(stats.waiting_adapters))),
        }
        family = GaugeMetricFamily(
            "vllm:lora_requests_info", "The adapters of open requests", labels=list(labels)
        )
        family.add_metric(list(labels.values()), time.time())
        yield family


class Metrics:
    """Each choice of a request counts as one request, and its prompt counts once."""

    def __init__(self, model: str, client: EngineClient, adapter_slots: int = 0) -> None:
        self._registry = CollectorRegistry()
        self._labels = {"model_name": model, "engine": "0"}
        self._client = client
        self._counted = client.stats  # the engine's counters at the last export
        self.generated_tokens = 0  # a plain count, since `Counter.inc` is too slow for each token
        self._prompt_tokens = self._exported_tokens = 0
        self.token_gaps = _TokenGaps(self._labels)
        self._registry.register(self.token_gaps)
        if adapter_slots:
            self._registry.register(_Adapters(client, adapter_slots))
        ProcessCollector(registry=self._registry)
        for name, text, read in [
            ("num_requests_running", "Requests with a slot", lambda: client.stats.running),
            ("num_requests_waiting", "Requests in the queue", lambda: client.stats.waiting),
            ("kv_cache_usage_perc", "Share of blocks that requests hold", self._usage),
            ("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc", self._usage),
        ]:
            self._metric(Gauge, name, text).set_function(read)
        config = {
            "block_size": str(client.block_size),
            "num_gpu_blocks": str(client.stats.num_blocks),
        }
        self._metric(Gauge, "cache_config_info", "The KV cache's shape", config).set(1)
        self._prompt = self._metric(Counter, "prompt_tokens", "Prompt tokens, cached or not")
        self._generated = self._metric(Counter, "generation_tokens", "Generated tokens")
        self._preemptions = self._metric(Counter, "num_preemptions", "Preempted requests")
        self._queries = self._metric(Counter, "prefix_cache_queries", "Tokens looked up")
        self._hits = self._metric(Counter, "prefix_cache_hits", "Tokens found")
        self._drafted = self._metric(Counter, "spec_decode_num_draft_tokens", "Draft tokens")
        self._accepted = self._metric(Counter, "spec_decode_num_accepted_tokens", "Accepted drafts")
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
        before, now = self._counted, self._client.stats
        self._preemptions.inc(now.preemptions - before.preemptions)
        self._drafted.inc(now.draft_tokens - before.draft_tokens)
        self._accepted.inc(now.accepted_tokens - before.accepted_tokens)
        self._generated.inc(self.generated_tokens - self._exported_tokens)
        self._counted, self._exported_tokens = now, self.generated_tokens
        return generate_latest(self._registry)

    def started(self, output: Output, arrived_at: float, now: float) -> None:
        if not output.index:
            tokens = len(output.request.prompt_ids)
            self._prompt.inc(tokens)
            self._prompt_tokens += tokens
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
            prompt_before, generated_before = self._prompt_tokens, self.generated_tokens
            await asyncio.sleep(LOG_SECONDS)
            prompt = self._prompt_tokens - prompt_before
            generated, stats = self.generated_tokens - generated_before, self._client.stats
            if prompt or generated or stats.running:
                logger.info(
                    "Throughput: %.1f prompt tokens/s, %.1f generated tokens/s. "
                    "Running: %d, waiting: %d, KV cache: %.1f%%",
                    prompt / LOG_SECONDS,
                    generated / LOG_SECONDS,
                    stats.running,
                    stats.waiting,
                    100 * self._usage(),
                )

    def _usage(self) -> float:
        return self._client.stats.used_blocks / self._client.stats.num_blocks

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)

    def _metric(
        self, kind: Any, name: str, text: str, labels: dict[str, str] | None = None, **options: Any
    ) -> Any:
        labels = self._labels | (labels or {})
        metric = kind(f"vllm:{name}", text, list(labels), registry=self._registry, **options)
        return metric.labels(**labels)


@dataclass(slots=True)
class _Progress:
    admitted_at: float
    first_at: float
    last_at: float
    tokens: int = 0


@dataclass(frozen=True)
class RequestUsage:
    """What one HTTP request took. With no token, it counts as queued until it was closed."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    finish: str  # the distinct reasons of its choices, joined by commas
    queue: float  # seconds from its arrival to a slot
    prefill: float  # from there to the first token
    first_token: float  # the sum of those two
    decode: float  # from the first token to the last


class RequestTracker:
    """Times the choices of one HTTP request, for the metrics and for its line in the log."""

    def __init__(self, metrics: Metrics, arrived_at: float) -> None:
        self.summary = ""  # set by `close`
        self.usage: RequestUsage | None = None  # set by `close`
        self._metrics = metrics
        self._arrived_at = arrived_at
        self._progress: dict[tuple[Request, int], _Progress] = {}
        self._endings: collections.Counter[str] = collections.Counter()

    def observe(self, output: Output, now: float) -> None:
        metrics, tokens = self._metrics, len(output.token_ids)
        metrics.generated_tokens += tokens
        if progress := self._progress.get((output.request, output.index)):
            metrics.token_gaps.add(now - progress.last_at)
        else:
            progress = _Progress(output.admitted_at or now, now, now)
            self._progress[output.request, output.index] = progress
            metrics.started(output, self._arrived_at, now)
        progress.last_at = now
        progress.tokens += tokens
        if output.finish_reason:
            self._endings[output.finish_reason] += 1
            metrics.ended(output, progress.tokens, self._arrived_at, progress.first_at, now)

    def close(self, stream: OutputStream) -> None:
        reason = "error" if stream.error else "abort"
        self._metrics.cut_short(stream.unfinished, reason)
        endings = self._endings + collections.Counter({reason: stream.unfinished})
        first_at = min((p.first_at for p in self._progress.values()), default=time.monotonic())
        admitted_at = min((p.admitted_at for p in self._progress.values()), default=first_at)
        last_at = max((p.last_at for p in self._progress.values()), default=first_at)
        self.usage = RequestUsage(
            prompt_tokens=stream.prompt_tokens,
            cached_tokens=stream.cached_tokens,
            generated_tokens=stream.completion_tokens,
            finish=",".join(sorted(endings)),
            queue=admitted_at - self._arrived_at,
            prefill=first_at - admitted_at,
            first_token=first_at - self._arrived_at,
            decode=last_at - first_at,
        )
        self.summary = (
            f"prompt={stream.prompt_tokens} cached={stream.cached_tokens} "
            f"generated={stream.completion_tokens} finish={','.join(sorted(endings))} "
            f"first_token={first_at - self._arrived_at:.3f}s"
        )
