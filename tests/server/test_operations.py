"""Keys, metrics, logs and flags."""

import json
import logging
import re
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from command_lines import options_of
from jaxinfer import RequestError, StartupError
from jaxinfer.config.options import EngineOptions
from jaxinfer_server import wire
from serving import SMALL, Server, run_cli, wait_for


def test_the_key_guards_all_but_health_and_metrics_and_logs_hold_no_secrets(tiny_folder):
    flags = *SMALL, "--served-model-name", "one", "two"
    with Server(tiny_folder, *flags, VLLM_API_KEY="sesame") as server:
        for path in ("/health", "/ping", "/metrics", "/v2/health/ready", "/v2/models/one/ready"):
            assert server.call(path)[0] == 200
        for path in ("/v1/models", "/version", "/v2", "/v2/models/one", "/nowhere?key=sesame"):
            assert server.call(path, headers={"Authorization": "Bearer sesam"})[0] == 401
        body = {"model": "two", "prompt": "my secret", "text_input": "my secret", "echo": True}
        for path in ("/v1/completions", "/tokenize", "/v2/models/one/generate"):
            assert server.call(path, body)[0] == 401
            assert server.call(path, body, {"Authorization": "Bearer sesame"})[0] == 200
        assert server.call("/v1/models", headers={"x-api-key": "sesame"})[0] == 200
        wait_for(lambda: "/v1/models 200" in server.log)
        assert len(re.findall(r"POST /v1/completions 200 prompt=\d+ .*generated=", server.log)) == 1
        assert "secret" not in server.log
        assert "sesame" not in server.log


def test_a_second_start_compiles_nothing(tiny_folder):
    for _ in range(2):
        with Server(tiny_folder, *SMALL) as server:
            log = server.log
    assert re.search(r"in [\d.]+ s\. Compilation cache: [1-9]\d* hits, 0 misses", log)
    assert re.search(r"Memory: weights .* scratch .* KV pool", log)


def test_metrics_count_what_happened(server):
    names = [
        "prompt_tokens_total",
        "generation_tokens_total",
        "request_success_total",
        "prefix_cache_hits_total",
        "time_to_first_token_seconds_count",
        "inter_token_latency_seconds_count",
    ]
    before = list(map(server.metric, names))
    for _ in range(2):
        server.complete(list(range(900, 940)), max_tokens=5, ignore_eos=True)
    assert [server.metric(n) - b for n, b in zip(names, before, strict=True)] == [
        80,
        10,
        2,
        32,
        2,
        8,
    ]
    assert (
        server.metric("cache_config_info", block_size="16", num_gpu_blocks="128", engine="0") == 1
    )
    server.wait_until_idle()


def test_a_context_that_cannot_fit_ends_the_start(tiny_folder):
    result = run_cli("serve", tiny_folder, "--port=0", *SMALL, "--gpu_memory_utilization=0.001")
    assert result.returncode == 1
    assert re.search(r"jaxinfer: error: .* does not fit: weights .* KV pool", result.stderr)
    assert "Traceback" not in result.stderr


def test_a_taken_port_is_named(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_cli("serve", tiny_folder, "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert "Choose another --host or --port" in result.stderr


def review(line):
    return options_of(f"model {line}")[0]


def test_vllm_flags_that_work():
    options = review("--max-model-len 8K -tp 2 --no-enable-prefix-caching --generation-config vllm")
    assert options == EngineOptions(
        max_model_len=8192,
        tensor_parallel_size=2,
        enable_prefix_caching=False,
        generation_config="vllm",
    )


@pytest.mark.parametrize(
    "line",
    ["--trust-remote-code", "--enforce-eager", "--enable-chunked-prefill", "--tokenizer-mode auto"],
)
def test_vllm_flags_with_nothing_to_do_are_logged(caplog, line):
    with caplog.at_level(logging.INFO):
        review(line)
    assert f"{line} has nothing to do here" in caplog.text


@pytest.mark.parametrize(
    "line",
    [
        "--lora-dtype float16",
        "--quantization bitsandbytes",
        "--load-format tensorizer",
    ],
)
def test_vllm_flags_that_we_cannot_honour_are_refused(line):
    with pytest.raises(StartupError, match=f"{line} is not supported"):
        review(line)


@given(st.integers(55, 70), st.text('[]{}"\\ a'), st.booleans())
def test_nesting_counts_brackets_outside_strings_only(depth, text, as_objects):
    value = text
    for _ in range(depth - 1):
        value = {text: value} if as_objects else [text, value]
    body = json.dumps({"a": value}).encode()
    if depth <= wire.MAX_NESTING:
        assert wire.parse_object(body) == {"a": value}
    else:
        with pytest.raises(RequestError, match="nested"):
            wire.parse_object(body)


def test_requests_take_the_model_s_defaults(tmp_path):
    folder = tiny.write_model(tmp_path)
    (folder / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(StartupError, match=r"top_p .* --generation-config vllm"):
        tiny.start(folder)
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 7}')
    with Server(folder, *SMALL) as server:

        def chat(**fields):
            body = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "seed": 0}
            reply = server.call("/v1/chat/completions", body | fields)[1]
            return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]

        assert chat() == chat(temperature=0, max_tokens=7) != chat(top_k=0)
