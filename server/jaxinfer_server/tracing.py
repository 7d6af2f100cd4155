"""An OpenTelemetry span for each request, with the name and the attributes of vLLM's."""

import os
import re
import time
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxinfer.errors import StartupError
from jaxinfer_server.redaction import without_content

if TYPE_CHECKING:
    from jaxinfer_server.record import RequestRecord

_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


def check(endpoint: str) -> None:
    _exporter_class()
    schemes = "(grpc://|https?://)?" if _protocol() == "grpc" else "https?://"
    if not re.fullmatch(rf"{schemes}[^/\s]+(/[^/\s]\S*|/)?", endpoint):
        raise StartupError(
            "--otlp-traces-endpoint takes a collector's URL: http://HOST:4317 for gRPC, or "
            "http://HOST:4318/v1/traces for http/protobuf."
        )


class Tracer:
    """Spans are made as their requests end, and are sent by another thread."""

    def __init__(self, endpoint: str, model: str) -> None:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        if _protocol() == "grpc" and not endpoint.startswith("http"):
            endpoint = f"http://{endpoint.removeprefix('grpc://')}"  # with no TLS, as in vLLM
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "jaxinfer"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter_class()(endpoint=endpoint)))
        self._tracer = self._provider.get_tracer("jaxinfer")
        self._propagator = TraceContextTextMapPropagator()
        self._model = model

    def trace(self, record: "RequestRecord", headers: Mapping[str, str], seconds: float) -> str:
        """Returns the trace's id."""
        from opentelemetry.trace import SpanKind, StatusCode

        now = time.time_ns()
        span = self._tracer.start_span(
            "llm_request",
            self._propagator.extract(headers),
            SpanKind.SERVER,
            {k: v for k, v in self._attributes(record, seconds).items() if v is not None},
            start_time=now - int(seconds * 1e9),
        )
        if record.error:
            span.set_status(StatusCode.ERROR, without_content(str(record.error)))
        span.end(now)
        return f"{span.get_span_context().trace_id:032x}"

    def flush(self) -> None:
        self._provider.shutdown()

    def _attributes(self, record: "RequestRecord", seconds: float) -> dict[str, Any]:
        attributes = {
            "http.route": record.route,
            "http.response.status_code": record.status,
            "error.type": record.error and (record.error.code or str(record.error.status)),
            "gen_ai.request.id": record.id,
            "gen_ai.response.model": self._model,
            "gen_ai.latency.e2e": seconds,
        }
        if params := record.params:
            for name in ("max_tokens", "temperature", "top_p", "n"):
                attributes[f"gen_ai.request.{name}"] = getattr(params, name)
        if usage := record.tracker and record.tracker.usage:
            attributes |= {
                "gen_ai.usage.prompt_tokens": usage.prompt_tokens,
                "gen_ai.usage.completion_tokens": usage.generated_tokens,
                "gen_ai.latency.time_in_queue": usage.queue,
                "gen_ai.latency.time_to_first_token": usage.first_token,
                "gen_ai.latency.time_in_model_prefill": usage.prefill,
                "gen_ai.latency.time_in_model_decode": usage.decode,
                "gen_ai.latency.time_in_model_inference": usage.prefill + usage.decode,
            }
        return attributes


def _protocol() -> str:
    return next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), "grpc")


def _exporter_class() -> Any:
    if not (name := _EXPORTERS.get(_protocol())):
        raise StartupError(
            f"Traces cannot be sent as {_protocol()}. Set {_PROTOCOL_VARIABLES[0]} to grpc or "
            "http/protobuf."
        )
    try:
        module = import_module(f"opentelemetry.exporter.otlp.proto.{name}.trace_exporter")
    except ModuleNotFoundError:
        raise StartupError(
            "--otlp-traces-endpoint needs OpenTelemetry. Install jaxinfer with its `otel` extra."
        ) from None
    return module.OTLPSpanExporter
