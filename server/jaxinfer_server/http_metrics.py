"""Requests by route and status, under the names that vLLM's HTTP layer exports."""

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from jaxinfer_server.record import RequestRecord

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class HttpMetrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._requests = Counter(
            "http_requests",
            "Answered requests; `status` is the class of `code`",
            ["method", "handler", "status", "code"],
            registry=self._registry,
        )
        self._durations = Histogram(
            "http_request_duration_seconds",
            "From a request's arrival to the end of its answer",
            ["method", "handler"],
            buckets=_SECONDS,
            registry=self._registry,
        )

    def count(self, record: RequestRecord, seconds: float) -> None:
        method, route, status = record.method, record.route, record.status
        self._requests.labels(method, route, f"{status // 100}xx", status).inc()
        self._durations.labels(method, route).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)
