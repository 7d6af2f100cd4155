"""Prometheus metrics under vLLM's names, and the periodic line in the log."""

import asyncio
import collections
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from jaxinfer.engine.async_client import OutputStream
from jaxinfer.engine.client import EngineClient
from jaxinfer.frontend.request import Output, Request
from jaxinfer_server import histograms

logger = logging.getLogger(__name__)

LOG_SECONDS = 10
# The histograms that get one value from a request, by their bucket edges.
_HISTOGRAMS = [
    (histograms.FIRST_TOKEN_SECONDS, {"time_to_first_token_seconds": "From arrival to a token"}),
    (
        histograms.TOKEN_SECONDS,
        {"request_time_per_output_token_seconds": "A request's mean time between tokens"},
    ),
    (
        histograms.REQUEST_SECONDS,
        {
            "e2e_request_latency_seconds": "From arrival to the last token",
            "request_queue_time_seconds": "From arrival to getting a slot",
            "request_prefill_time_seconds": "From getting a slot to the first token",
            "request_decode_time_seconds": "From the first token to the last",
            "request_inference_time_seconds": "From getting a slot to the last token",
        },
    ),
    (
        histograms.TOKENS,
        {
            "request_prompt_tokens": "A request's prompt tokens",
            "request_generation_tokens": "A request's generated tokens",
            "request_max_num_generation_tokens": "The longest of a prompt's replies",
            "request_params_max_tokens": "The most tokens that a request could generate",
        },
    ),
    (histograms.CHOICES, {"request_params_n": "The replies that were asked for a prompt"}),
]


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


@dataclass(slots=True)
class _Progress:
    """Of one choice, since its first output."""

    arrived_at: float
    admitted_at: float
    first_at: float
    last_at: float
    tokens: int = 0


class Metrics:
    """Each choice of a request counts as one request, and its prompt counts once."""

    def __init__(self, model: str, client: EngineClient, adapter_slots: int = 0) -> None:
        self._registry = CollectorRegistry()
        self._labels = {"model_name": model, "engine": "0"}
        self._client = client
        self._counted = client.stats  # the engine's counters at the last export
        self.generated_tokens = 0  # a plain count, since `Counter.inc` is too slow for each token
        self._exported_tokens = 0
        self.token_gaps = histograms.TokenGaps(self._labels)
        self._registry.register(self.token_gaps)
        self._registry.register(histograms.StepSizes(self._labels, client))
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
        self._drafts = self._metric(
            Counter, "spec_decode_num_drafts", "Drafts of one or more tokens"
        )
        self._drafted = self._metric(Counter, "spec_decode_num_draft_tokens", "Draft tokens")
        self._accepted = self._metric(Counter, "spec_decode_num_accepted_tokens", "Accepted drafts")
        self._accepted_at = Counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Accepted draft tokens, by their place in the draft",
            [*self._labels, "position"],
            registry=self._registry,
        )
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
            name: self._metric(Histogram, name, text, buckets=edges)
            for edges, texts in _HISTOGRAMS
            for name, text in texts.items()
        }

    def render(self) -> bytes:
        before, now = self._counted, self._client.stats
        self._preemptions.inc(now.preemptions - before.preemptions)
        self._prompt.inc(now.prompt_tokens - before.prompt_tokens)
        for accepted, drafts in (now.verified_drafts - before.verified_drafts).items():
            self._drafts.inc(drafts)
            for position in range(accepted):
                self._accepted_at.labels(**self._labels, position=position).inc(drafts)
        self._drafted.inc(now.draft_tokens - before.draft_tokens)
        self._accepted.inc(now.accepted_tokens - before.accepted_tokens)
        self._generated.inc(self.generated_tokens - self._exported_tokens)
        self._counted, self._exported_tokens = now, self.generated_tokens
        return generate_latest(self._registry)

    def started(self, output: Output, progress: _Progress) -> None:
        if not output.index:
            self._queries.inc(len(output.request.prompt_ids))
            self._hits.inc(output.cached_tokens)
        self._observe(
            time_to_first_token_seconds=progress.first_at - progress.arrived_at,
            request_queue_time_seconds=progress.admitted_at - progress.arrived_at,
            request_prefill_time_seconds=progress.first_at - progress.admitted_at,
        )

    def ended(self, output: Output, progress: _Progress) -> None:
        self._endings[str(output.finish_reason)].inc()
        decode = progress.last_at - progress.first_at
        self._observe(
            e2e_request_latency_seconds=progress.last_at - progress.arrived_at,
            request_inference_time_seconds=progress.last_at - progress.admitted_at,
            request_decode_time_seconds=decode,
            request_time_per_output_token_seconds=decode / max(progress.tokens - 1, 1),
            request_prompt_tokens=len(output.request.prompt_ids),
            request_generation_tokens=progress.tokens,
        )
        if output.request.max_tokens:
            self._observe(request_params_max_tokens=output.request.max_tokens)

    def all_ended(self, request: Request, longest: int) -> None:
        self._observe(request_params_n=request.params.n, request_max_num_generation_tokens=longest)

    def cut_short(self, count: int, reason: str) -> None:
        self._endings[reason].inc(count)

    async def log_throughput(self) -> None:
        while True:
            before, generated_before = self._client.stats, self.generated_tokens
            await asyncio.sleep(LOG_SECONDS)
            generated, stats = self.generated_tokens - generated_before, self._client.stats
            prompt = stats.prompt_tokens - before.prompt_tokens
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
        self.usage: RequestUsage | None = None  # set by `close`
        self._metrics = metrics
        self._arrived_at = arrived_at
        self._progress: dict[tuple[Request, int], _Progress] = {}
        self._lengths: dict[Request, list[int]] = {}  # of the choices that have ended
        self._endings: collections.Counter[str] = collections.Counter()

    def observe(self, output: Output, now: float) -> None:
        metrics, tokens = self._metrics, len(output.token_ids)
        metrics.generated_tokens += tokens
        if progress := self._progress.get((output.request, output.index)):
            metrics.token_gaps.add(now - progress.last_at)
        else:
            # One that failed before it got a slot has no time of admission.
            progress = _Progress(self._arrived_at, output.admitted_at or now, now, now)
            self._progress[output.request, output.index] = progress
            metrics.started(output, progress)
        progress.last_at = now
        progress.tokens += tokens
        if output.finish_reason:
            self._endings[output.finish_reason] += 1
            metrics.ended(output, progress)
            lengths = self._lengths.setdefault(output.request, [])
            lengths.append(progress.tokens)
            if len(lengths) == output.request.params.candidates:
                metrics.all_ended(output.request, max(lengths))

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
