"""`jaxinfer bench`, against our server and against one whose faults are scripted."""

import asyncio
import gc
import json
import re
import signal
import subprocess
from array import array
from tempfile import TemporaryFile
from types import SimpleNamespace

import numpy as np
import pytest

from jaxinfer.cli.main import main
from jaxinfer_server.bench import load as load_module
from jaxinfer_server.bench.load import Load, Reply, arrival_times, measure
from jaxinfer_server.bench.report import summarize
from jaxinfer_server.openai_client import Delta, Usage
from mock_openai import DONE, HANG_UP, MockServer, chunk, obedient, refusal, usage
from serving import JAXINFER, wait_for

SHORT = "--num-prompts", 4, "--output-len", 3


@pytest.fixture
def mock():
    with MockServer() as running:
        yield running


@pytest.fixture
def bench(tmp_path, capsys):
    def run(target, *flags):
        saved = tmp_path / "result.json"
        arguments = "bench", "--base-url", target.url, "--result-filename", saved, *flags
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        gc.unfreeze()
        out, err = capsys.readouterr()
        result = json.loads(saved.read_text()) if saved.exists() else None
        return SimpleNamespace(status=status, out=out, err=err, result=result)

    return run


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_our_server_counts_the_same_and_a_second_run_finds_no_cache(bench, server, backend):
    names = "prompt_tokens_total", "generation_tokens_total"
    for _ in range(2):
        before = list(map(server.metric, names))
        run = bench(
            server, "--num-prompts=2", "--input-len=40", "--output-len=3", "--backend", backend
        )
        inputs, outputs = np.subtract(list(map(server.metric, names)), before)
        assert (run.status, run.result["total_output_tokens"], outputs) == (0, 6, 9)
        assert run.result["total_input_tokens"] == pytest.approx(inputs * 2 / 3, abs=3)
        # A chat's template starts with the same block of 16 tokens every time.
        assert run.result["total_cached_tokens"] == (32 if backend == "openai-chat" else 0)
        assert 0 < run.result["p50_ttft_ms"] < run.result["p50_e2el_ms"]
    if backend == "openai":
        assert run.result["total_input_tokens"] == pytest.approx(80, abs=4)


def test_a_reply_is_timed_from_its_first_token_to_its_finish_reason(monkeypatch):
    clock = SimpleNamespace(now=10)
    monkeypatch.setattr(load_module, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    async def stream(route, body):
        for clock.now, delta in [
            (11, Delta()),
            (13, Delta(reasoning="a", has_token=True)),
            (14, Delta("b", has_token=True)),
            (17, Delta(finish_reason="length")),
            (19, Delta(usage=Usage(5, 3, None))),
        ]:
            yield delta

    reply = asyncio.run(measure(SimpleNamespace(stream=stream), "", {"max_tokens": 3}))
    assert reply == Reply(array("d", [3, 4]), 7, 3, Usage(5, 3, None))


def test_the_figures_follow_their_definitions():
    replies = [
        Reply(array("d", [1, 2, 5]), 5, 3, Usage(10, 3, 0)),
        Reply(array("d", [3, 5]), 6, 4, Usage(10, 4, 1)),
        Reply(array("d", [2]), 2, 1, Usage(10, 1, None)),
    ]
    settings = {"num_prompts": 3, "request_rate": None, "input_len": 10, "ignore_eos": True}
    result = summarize(Load(replies, seconds=8), settings)
    expected = {
        "request_throughput": 3 / 8,
        "output_throughput": 1,
        "total_token_throughput": 38 / 8,
        "total_cached_tokens": 1,
        "mean_ttft_ms": 2000,
        "p90_ttft_ms": 2800,
        "mean_tpot_ms": 1500,
        "median_itl_ms": 2000,
        "p99_itl_ms": 2980,
        "p50_e2el_ms": 5000,
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    assert result["notes"] == []


def test_arrivals_are_a_seeded_poisson_process():
    gaps = np.diff(arrival_times(5000, 20, seed=1))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.05, 0.05), rel=0.05)
    assert arrival_times(5, 20, 1) == arrival_times(5, 20, 1) != arrival_times(5, 20, 2)


def test_a_seed_repeats_all_of_a_prompt_but_its_start(bench, mock):
    for _ in range(2):
        assert bench(mock, *SHORT, "--random_input_len", 30, "--max-concurrency", 1).status == 0
    prompts = [body["prompt"].split() for body in mock.bodies]
    assert {len(words) for words in prompts} == {30}
    assert len({tuple(words[:8]) for words in prompts}) == 10
    assert [words[8:] for words in prompts[:5]] == [words[8:] for words in prompts[5:]]
    assert all(body["ignore_eos"] and body["model"] == "first" for body in mock.bodies)


@pytest.mark.parametrize(
    ("count", "flags", "together"), [(150, (), 150), (9, ("--max-concurrency", 3), 3)]
)
def test_as_many_requests_are_open_as_were_asked_for(bench, mock, count, flags, together):
    barrier = asyncio.Barrier(together)

    def answer(body):
        waits = [asyncio.wait_for(barrier.wait(), 20)] if len(mock.bodies) > 1 else []
        return [*waits, *obedient(body)]

    mock.answer = answer
    run = bench(mock, "--num-prompts", count, "--input-len=9", "--output-len=1", *flags)
    assert (run.result["completed"], run.result["max_concurrent_requests"]) == (count, together)


def test_failures_are_counted_by_reason_and_are_in_no_figure(bench, mock):
    def answer(body):
        number = len(mock.bodies)
        if number in (2, 3, 4):
            return refusal(429, f"Request {number} found the queue full.", "queue_full")
        return [chunk(content="a"), HANG_UP] if number == 5 else obedient(body)

    mock.answer = answer
    run = bench(mock, "--num-prompts=6", "--output-len=3")
    assert (run.status, run.result["completed"], run.result["total_output_tokens"]) == (1, 2, 6)
    assert [(f["count"], f["status"]) for f in run.result["failures"]] == [(3, 429), (1, None)]
    assert "1 failed: The connection was lost" in run.out


def test_a_run_in_which_all_fail_has_no_figures(bench, mock):
    mock.answer = lambda body: refusal(500, "No.") if len(mock.bodies) > 1 else obedient(body)
    run = bench(mock, *SHORT)
    assert (run.status, run.result["failed"], run.result["p99_ttft_ms"]) == (1, 4, None)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ([], "gave no usage for 4 replies"),
        ([usage(1024, 1)], "4 replies were shorter than asked"),
        ([usage(1024, 9)], "4 replies were longer than asked"),
        ([usage(1024, 3)], "An event carried 3.0 tokens"),
        ([usage(2000, 3)], "counted 2000.0 tokens in a prompt of 1024 words"),
        ([usage(1024, 3, cached=512)], "50% of the input came from the prefix cache"),
    ],
)
def test_what_would_mislead_is_said(bench, mock, ending, words):
    mock.answer = lambda _: [chunk(content="a"), chunk("stop"), *ending, DONE]
    run = bench(mock, *SHORT)
    assert words in run.out
    assert (run.result["output_throughput"] is None) == (not ending)


def test_a_rate_that_the_limit_held_back_is_said(bench, mock):
    mock.answer = lambda body: [asyncio.sleep(0.01), *obedient(body)]
    run = bench(mock, *SHORT, "--request-rate=1e6", "--max-concurrency=1")
    assert "held back 3 requests" in run.out


@pytest.mark.parametrize(
    ("field", "complaint", "cure"),
    [
        ("ignore_eos", "Extra inputs are not permitted", ["--no-ignore-eos"]),
        ("stream_options", "Unknown: stream_options", ["--extra-body", '{"stream_options": null}']),
        ("max_tokens", "Use max_completion_tokens", ["--extra-body", '{"max_tokens": null}']),
    ],
)
def test_a_refused_field_gets_a_cure_that_works(bench, mock, field, complaint, cure):
    def answer(body):
        return refusal(400, complaint, "unsupported_parameter") if field in body else obedient(body)

    mock.answer = answer
    run = bench(mock, *SHORT)
    assert (run.status, run.result) == (1, None)
    assert all(part in run.err for part in [complaint, *cure])
    assert bench(mock, *SHORT, *cure).result["total_output_tokens"] == 12


def test_another_refusal_is_not_blamed_on_ignore_eos(bench, server):
    run = bench(server, "--input-len=600")
    assert run.status == 1
    assert "context_length_exceeded" in run.err
    assert "--no-ignore-eos" not in run.err


def test_a_file_is_repeated_with_a_fresh_start_for_each_pass(bench, mock, tmp_path):
    parts = [{"type": "text", "text": "c"}]
    lines = [
        {"prompt": "a\u2028é", "output_tokens": 2},
        {"messages": [{"role": "system", "content": "b"}, {"role": "user", "content": "?"}]},
        {"messages": [{"role": "user", "content": parts}]},
    ]
    path = tmp_path / "own.jsonl"
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    path.write_text(text, encoding="utf-8-sig")
    flags = "--dataset-path", path, "--max-concurrency=1", "--num-prompts=4"
    assert "Add --backend openai-chat" in bench(mock, *flags).err
    assert bench(mock, *flags, "--backend=openai-chat").status == 0
    trial, a, b, c, again = (body["messages"][0]["content"] for body in mock.bodies)
    start = c[0]["text"]
    assert (a, b, c[1:]) == (f"{start}\na\u2028é", f"{start}\nb", parts)
    assert len({trial, a, again}) == 3
    assert [body["max_tokens"] for body in mock.bodies] == [2, 2, 128, 128, 2]
    assert not any("ignore_eos" in body for body in mock.bodies)


def test_a_text_file_has_a_prompt_on_each_line(bench, mock, tmp_path):
    (path := tmp_path / "own.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\n{two\r\n")
    assert bench(mock, "--dataset-path", path, "--max-concurrency=1").result["completed"] == 2
    assert [body["prompt"].split("\n")[1] for body in mock.bodies[1:]] == ["one", "{two"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "Cannot read"),
        (b"\n", "holds no prompt"),
        (b'{"prompt": "a"}\nplain', "Line 2 of"),
        (b'{"text": "a"}', "one of prompt and messages"),
        (b'{"prompt": "a", "output_tokens": 0}', "output_tokens"),
        ('{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_before_any_request(bench, mock, tmp_path, content, words):
    path = tmp_path / "own.jsonl"
    if content:
        path.write_bytes(content)
    run = bench(mock, "--dataset-path", path)
    assert (run.status, mock.requests) == (1, [])
    assert words in run.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--num-prompts=0"], "must be from 1"),
        (["--request-rate=nan"], "or inf"),
        (["--request-rate=0"], "or inf"),
        (["--num-prompts=1000000"], "Lower --num-prompts"),
        (["--input-len=9", "--dataset-path=a"], "not allowed with"),
        (["--extra-body=[]"], "must be a JSON object"),
        (['--extra-body={"n": 2}'], "cannot set n"),
        (['--extra-body={"max_tokens": 2}'], "Use --output-len"),
        (["--result-filename=."], "Choose another --result-filename"),
        (["--api-key=a\nb"], "printable ASCII"),
    ],
)
def test_a_bad_flag_is_refused_before_any_request(bench, mock, flags, words):
    run = bench(mock, *flags)
    assert run.status and not mock.requests
    assert words in run.err


def test_a_server_that_lists_no_model_needs_its_name(bench, mock, monkeypatch):
    mock.models = {"data": []}
    assert "--model" in bench(mock, *SHORT).err
    monkeypatch.setenv("JAXINFER_API_KEY", "sesame")
    run = bench(mock, *SHORT, "--model=mine")
    assert (run.status, mock.bodies[-1]["model"]) == (0, "mine")
    assert mock.requests[-1].headers["Authorization"] == "Bearer sesame"
    assert "sesame" not in run.out + run.err + json.dumps(run.result)


def test_ctrl_c_prints_what_was_measured_and_jax_is_never_imported(mock):
    mock.answer = lambda body: obedient(body) if len(mock.bodies) < 4 else [asyncio.Event().wait()]
    python, *module = JAXINFER
    command = [python, "-Ximporttime", *module, "bench", "--url", mock.url, "--max-concurrency=1"]
    with TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                wait_for(lambda: len(mock.bodies) == 4)
            finally:
                process.send_signal(signal.SIGINT)
        log.seek(0)
        text = log.read()
    assert process.returncode == 130
    assert re.search(r"Completed requests +2\n", text)
    assert "Interrupted, with 98 requests" in text
    assert not re.search(r"Traceback|\| +(jax|tokenizers)\n", text)
