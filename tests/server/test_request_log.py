"""A request's id, its line in the log, its counters and its span."""

import json
import logging
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from command_lines import options_of
from jaxinfer import StartupError
from jaxinfer.cli import logs
from jaxinfer.frontend.request_id import on_behalf_of
from jaxinfer_server import service  # noqa: F401 - its phrases are looked for
from jaxinfer_server.errors import ApiError
from jaxinfer_server.redaction import without_content
from serving import SMALL, Server, wait_for

SCRIPTED = sys.executable, str(Path(__file__).parents[1] / "support/scripted_server.py")
SECRET = "my secret and more"
BODY = {"prompt": SECRET, "cache_salt": "ok", "max_tokens": 9, "temperature": 0.5}
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = queue.SimpleQueue()

    def Export(self, request, context):
        for resource in request.resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                self.spans.put(span)
        return trace_service_pb2.ExportTraceServiceResponse()

    def span_of(self, request_id):
        while True:
            span = self.spans.get(timeout=60)
            values = {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}
            if values["gen_ai.request.id"] == request_id:
                return span, values


@pytest.fixture(scope="module")
def server(tiny_folder):
    listener, collector = grpc.server(ThreadPoolExecutor(1)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
    endpoint = f"grpc://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    flags = *SMALL, "--log-format=json", "--otlp-traces-endpoint", endpoint
    with Server(tiny_folder, *flags, command=SCRIPTED, OTEL_BSP_SCHEDULE_DELAY="50") as server:
        server.collector = collector
        yield server
    listener.stop(0)


def ask(server, body, request_id=None, path="/v1/completions", **headers):
    """The echoed id, the answer, and the request's lines in the log."""
    headers |= {"X-Request-Id": request_id} if request_id else {}
    response = server.send(path, body, headers).getresponse()
    echoed, text = response.getheader("X-Request-Id").encode("latin-1").decode(), response.read()

    def lines():
        entries = map(json.loads, server.log.split("\n")[:-1])
        own = [entry for entry in entries if entry.get("request_id") == echoed]
        return own if own and "status" in own[-1] else None

    return echoed, text.decode(), wait_for(lines)


def test_an_id_is_made_and_names_the_reply_and_its_line(server):
    request_id, text, (line,) = ask(server, BODY)
    assert json.loads(text)["id"] == f"cmpl-{request_id}" != f"cmpl-{ask(server, BODY)[0]}"
    wanted = {"level": "INFO", "route": "/v1/completions", "status": 200, "finish": "stop"}
    assert wanted.items() <= line.items()


@pytest.mark.parametrize(
    ("given", "echoed"),
    [
        (b"req-1", "req-1"),
        ('%s "é" <b>'.encode(), '%s "é" <b>'),
        (b"a\tb\xff\xc2\x9b\xe2\x80\xa8", "a%09b%FF%C2%9B%E2%80%A8"),
    ],
)
def test_a_given_id_is_echoed_and_stays_text(server, given, echoed):
    assert ask(server, BODY | {"stream": True}, given)[0] == echoed


def test_an_id_past_the_limit_is_replaced(server):
    assert len(ask(server, BODY, "x" * 1025)[0]) == 32


def test_a_line_from_another_thread_has_the_id_too(server):
    body = {"input": "Hi", "tools": [{"type": "web_search"}], "max_output_tokens": 16}
    first, _ = ask(server, body, path="/v1/responses")[2]
    assert "hosted tool" in first["message"]


@pytest.mark.parametrize(
    ("fields", "status", "reason"),
    [
        ({"model": SECRET}, 404, "does not exist"),
        ({"temperature": -3}, 400, "must be a number"),
        ({"prompt": SECRET * 99}, 400, "maximum context length is 256"),
        ({"structured_outputs": {"regex": f"({SECRET}"}}, 400, "cannot be enforced"),
        ({"structured_outputs": {"json": {"type": SECRET}}}, 400, "structured_outputs"),
        ({"logit_bias": {SECRET: 1}}, 400, "logit_bias"),
    ],
)
def test_a_failure_s_line_has_its_reason_and_no_content(server, fields, status, reason):
    (line,) = ask(server, BODY | fields)[2]
    assert (line["level"], line["status"]) == ("WARNING", status)
    assert reason in line["message"]
    assert not any(word in server.log for word in ("secret", "and more"))


def test_a_stream_that_fails_is_logged_as_an_error(server):
    (line,) = ask(server, BODY | {"cache_salt": "a\0", "stream": True})[2]
    assert (line["level"], line["status"], line["error"]) == ("ERROR", 200, "generation_failed")


@given(
    st.text(st.characters(min_codepoint=0x3B1, max_codepoint=0x3C9) | st.sampled_from("'\" 7\n"))
)
def test_whatever_a_message_quotes_is_left_out(text):
    message = f"The model {text!r} does not exist. This server has: {text}."
    assert without_content(message).replace("…", "").isascii()
    assert "does not exist" in without_content(message)


def test_an_unforeseen_error_logs_its_place_but_not_its_text(caplog):
    try:
        raise KeyError(SECRET)
    except KeyError as error:
        assert ApiError.of(error).status == 500
    assert ("KeyError" in caplog.text, __file__ in caplog.text) == (True, True)
    assert SECRET not in caplog.text


def test_requests_are_counted_by_route_and_status(server):
    def count(code):
        families = text_string_to_metric_families(server.call("/metrics")[1])
        wanted = {"handler": "/tokenize", "code": code, "status": f"{code[0]}xx", "method": "POST"}
        samples = (sample for family in families for sample in family.samples)
        return [s.value for s in samples if (s.name, s.labels) == ("http_requests_total", wanted)]

    for body in ({"prompt": "a"}, {"prompt": "b"}, {}):
        ask(server, body, path="/tokenize")
    assert (count("200"), count("400")) == ([2], [1])


def test_a_span_joins_the_caller_s_trace(server):
    _, text, (line,) = ask(server, BODY, "traced", traceparent=f"00-{TRACE}-{PARENT}-01")
    span, values = server.collector.span_of("traced")
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == (
        "llm_request",
        TRACE,
        PARENT,
    )
    assert line["trace_id"] == TRACE
    usage = json.loads(text)["usage"]
    assert values["gen_ai.usage.prompt_tokens"] == usage["prompt_tokens"]
    assert values["gen_ai.usage.completion_tokens"] == usage["completion_tokens"]
    assert (values["gen_ai.request.temperature"], values["gen_ai.request.max_tokens"]) == (0.5, 9)
    assert 0 < values["gen_ai.latency.time_to_first_token"] < values["gen_ai.latency.e2e"]

    ask(server, BODY | {"model": SECRET}, "failed")
    span, values = server.collector.span_of("failed")
    assert (span.status.code, values["error.type"]) == (2, "model_not_found")
    assert "secret" not in str(span)


def test_traces_need_the_extra_and_a_url(monkeypatch):
    with pytest.raises(StartupError, match="takes a collector's URL"):
        options_of("m --otlp-traces-endpoint ftp://127.0.0.1")
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc.trace_exporter", None)
    with pytest.raises(StartupError, match="`otel` extra"):
        options_of("m --otlp-traces-endpoint 127.0.0.1:4317")


def test_a_text_log_quotes_an_odd_id_and_follows_the_level(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "WARNING")
    logs.configure(None, "text")
    with on_behalf_of('x] "forged"'):
        logging.getLogger("jaxinfer").info("quiet")
        logging.getLogger("jaxinfer").warning("loud")
    logs.configure("info", "text")
    assert capsys.readouterr().err.split(maxsplit=2)[2] == 'WARNING ["x] \\"forged\\""] loud\n'
    with pytest.raises(StartupError, match="cannot be loud"):
        logs.configure("loud", "text")
