"""The series that dashboards and alerts written for vLLM ask for, and their values."""

import asyncio
import logging
import re
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fake_executor import fake_engine, request
from jaxinfer.config.speculative import SpeculativeConfig
from jaxinfer.frontend.request import Output
from jaxinfer_server import metrics as metrics_module
from jaxinfer_server.metrics import Metrics, RequestTracker

# What the queries of vLLM's Grafana dashboards read, and what its older dashboards did.
PLAIN_SERIES = [
    "prompt_tokens_total",
    "generation_tokens_total",
    "request_success_total",
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "gpu_cache_usage_perc",
]
# Each histogram's edges in vLLM 0.36, as its `le` labels spell them.
REQUEST = """0.3 0.5 0.8 1.0 1.5 2.0 2.5 5.0 10.0 15.0 20.0 30.0 40.0 50.0 60.0 120.0 240.0 480.0
    960.0 1920.0 7680.0"""
FIRST_TOKEN = """0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0
    40.0 80.0 160.0 640.0 2560.0"""
TOKEN = "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0 40.0 80.0"
LENGTH = """1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0 1000.0 2000.0 5000.0 10000.0 20000.0
    50000.0 100000.0 200000.0 500000.0 1e+06"""
STEP = "1.0 8.0 16.0 32.0 64.0 128.0 256.0 512.0 1024.0 2048.0 4096.0 8192.0 16384.0"
HISTOGRAMS = {
    "e2e_request_latency_seconds": REQUEST,
    "request_queue_time_seconds": REQUEST,
    "request_prefill_time_seconds": REQUEST,
    "request_decode_time_seconds": REQUEST,
    "request_inference_time_seconds": REQUEST,
    "time_to_first_token_seconds": FIRST_TOKEN,
    "inter_token_latency_seconds": TOKEN,
    "time_per_output_token_seconds": TOKEN,
    "request_time_per_output_token_seconds": TOKEN,
    "request_prompt_tokens": LENGTH,
    "request_generation_tokens": LENGTH,
    "request_max_num_generation_tokens": LENGTH,
    "request_params_max_tokens": LENGTH,
    "request_params_n": "1.0 2.0 5.0 10.0 20.0",
    "iteration_tokens_total": STEP,
}
# Those of our own, which users' rules may name as well.
OWN_SECONDS = "0.001 0.0025 0.005 0.0075 0.01 0.025 0.075 0.75 7.5 25.0 75.0 100.0 250.0 750.0"


def samples(text, name, **labels):
    return [
        sample
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
    ]


class Watched:
    """Metrics of an engine that the test steps by hand."""

    def __init__(self, **settings):
        self.engine = fake_engine(64, **settings)
        self.client = SimpleNamespace(stats=self.engine.stats(), block_size=4)
        self.metrics = Metrics("m", self.client)

    def step(self):
        outputs = self.engine.step()
        self.client.stats = self.engine.stats()
        return outputs

    def value(self, name, **labels):
        (sample,) = samples(self.metrics.render().decode(), name, **labels)
        return sample.value


@pytest.fixture(scope="module")
def at_the_start():
    return Watched().metrics.render().decode()


def test_every_series_of_the_dashboards_is_there_before_any_request(at_the_start):
    sums = [f"{name}_{part}" for name in HISTOGRAMS for part in ("sum", "count")]
    for name in PLAIN_SERIES + sums:
        assert samples(at_the_start, name, model_name="m", engine="0"), name
    assert samples(at_the_start, "request_success_total", finished_reason="length")


@pytest.mark.parametrize("name", HISTOGRAMS)
def test_a_histogram_has_the_edges_of_vllm_and_its_own(at_the_start, name):
    edges = [sample.labels["le"] for sample in samples(at_the_start, f"{name}_bucket")]
    own = OWN_SECONDS if name.endswith("seconds") else ""
    assert {*HISTOGRAMS[name].split(), *own.split(), "+Inf"} <= set(edges)
    assert list(map(float, edges)) == sorted(set(map(float, edges)))


def test_the_counter_and_the_log_advance_during_a_prefill(monkeypatch, caplog):
    watched = Watched(step_tokens=8)
    watched.engine.add(request([1] * 100, 1))
    monkeypatch.setattr(metrics_module, "LOG_SECONDS", 0.01)
    caplog.set_level(logging.INFO, metrics_module.__name__)

    async def prefill():
        logger = asyncio.create_task(watched.metrics.log_throughput())
        await asyncio.sleep(0)
        assert not any(watched.step() for _ in range(4))
        while not caplog.text:
            await asyncio.sleep(0.01)
        logger.cancel()

    asyncio.run(prefill())
    assert "2400.0 prompt tokens/s, 0.0 generated" in caplog.text
    assert watched.value("prompt_tokens_total") == 24
    assert watched.value("iteration_tokens_total_sum") == 24
    steps = [watched.value("iteration_tokens_total_bucket", le=le) for le in ("1.0", "8.0", "+Inf")]
    assert steps == [0, 3, 3]


def test_the_times_and_lengths_of_a_request_with_two_choices():
    watched, asked = Watched(), request([1] * 7, 9, n=2)
    tracker = RequestTracker(watched.metrics, arrived_at=100)
    for index, now, reason in [(0, 103, None), (1, 104, "stop"), (0, 105, None), (0, 109, "stop")]:
        assert watched.value("request_params_n_count") == 0
        output = Output(asked, index, token_ids=[1], admitted_at=101, finish_reason=reason)
        tracker.observe(output, now)
    expected = {
        "request_queue_time_seconds": (2, 1 + 1),
        "request_prefill_time_seconds": (2, 2 + 3),
        "request_decode_time_seconds": (2, 6 + 0),
        "request_inference_time_seconds": (2, 8 + 3),
        "e2e_request_latency_seconds": (2, 9 + 4),
        "inter_token_latency_seconds": (2, 2 + 4),
        "time_per_output_token_seconds": (2, 2 + 4),
        "request_params_max_tokens": (2, 9 + 9),
        "request_params_n": (1, 2),
        "request_max_num_generation_tokens": (1, 3),
    }
    for name, values in expected.items():
        assert (watched.value(f"{name}_count"), watched.value(f"{name}_sum")) == values, name
    counts = {"prompt_tokens": 7, "cached_tokens": 4, "completion_tokens": 4}
    tracker.close(SimpleNamespace(error=None, unfinished=0, **counts))
    assert tracker.usage == metrics_module.RequestUsage(
        7, 4, 4, "stop", queue=1, prefill=2, first_token=3, decode=6
    )


def test_a_request_that_fails_before_it_has_a_slot_has_only_queued():
    watched = Watched()
    RequestTracker(watched.metrics, 100).observe(Output.error(request([1], 1), 0, "no"), 102)
    assert watched.value("request_queue_time_seconds_sum") == 2
    assert watched.value("request_prefill_time_seconds_sum") == 0


def test_accepted_drafts_are_counted_by_position():
    watched = Watched(
        speculative=SpeculativeConfig.parse({"method": "ngram", "prompt_lookup_max": 2})
    )
    watched.engine.add(request([0, 2] * 8, 150, allowed_token_ids=[0, 2]))
    while watched.engine.busy:
        watched.step()
        if watched.client.stats.draft_tokens % 16 == 1:
            watched.metrics.render()
    text = watched.metrics.render().decode()
    by_position = [s.value for s in samples(text, "spec_decode_num_accepted_tokens_per_pos_total")]
    assert by_position == sorted(by_position, reverse=True)
    assert sum(by_position) == watched.value("spec_decode_num_accepted_tokens_total") > 0
    drafts = watched.value("spec_decode_num_drafts_total")
    assert by_position[0] < drafts < watched.value("spec_decode_num_draft_tokens_total")


def test_a_server_counts_a_prompt_once_as_its_usage_does(server):
    for fields in ({"n": 3}, {"use_beam_search": True, "n": 2}, {"echo": True, "logprobs": 0}):
        before = server.metric("prompt_tokens_total")
        usage = server.complete([list(range(700, 740)), [5]], max_tokens=2, **fields)["usage"]
        assert server.metric("prompt_tokens_total") - before == usage["prompt_tokens"] == 41


def test_the_manual_names_every_series(at_the_start, pytestconfig):
    manual = (pytestconfig.rootpath / "docs/metrics.md").read_text()
    for name in re.findall(r"^# TYPE vllm:(\w+)", at_the_start, re.MULTILINE):
        assert name.endswith("_created") or f"`{name}`" in manual
