"""`jaxinfer run-batch`."""

import json
import subprocess
import time

import psutil
import pytest

from jaxinfer import SamplingParams, StartupError
from jaxinfer.cli.main import main
from jaxinfer_server.batch.backlog import Backlog
from jaxinfer_server.batch.lines import Lines
from jaxinfer_server.batch.results import Results
from serving import JAXINFER, SMALL, environment, run_cli, wait_for


def request(name, url="/v1/completions", **body):
    body = body or {"prompt": f"é {name}", "temperature": 0, "max_tokens": 30}
    return json.dumps(
        {"custom_id": str(name), "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def arguments(model, folder, *more):
    return "run-batch", "--model", model, "-i", folder / "in", "-o", folder / "out", *SMALL, *more


def rows(folder):
    return [json.loads(line) for line in (folder / "out").read_bytes().splitlines()]


def test_each_line_gets_its_row(tiny_folder, tiny_llm, tmp_path):
    hi = [{"role": "user", "content": "Hi"}]
    lines = [
        request("good"),
        request("chat", "/v1/chat/completions", messages=hi, max_tokens=2),
        request("response", "/v1/responses", input="Hi", max_output_tokens=2),
        "",
        "{not json",
        "{not json",
        request("good"),
        request("url", "/v1/moderations"),
        request("long", prompt="x" * 999),
        request("stream", prompt="a", stream=True),
        request("model", prompt="a", model="other"),
        request("product", prompt="a", n=1024, logprobs=20, max_tokens=200),
    ]
    (tmp_path / "in").write_bytes("\r\n".join(lines).encode("utf-16"))
    result = run_cli(*arguments(tiny_folder, tmp_path))
    assert result.returncode == 0, result.stderr
    assert "11 requests: 3 answered, 8 failed" in result.stderr
    answers = {
        row["custom_id"]: row["response"]["body"] for row in rows(tmp_path) if not row["error"]
    }
    expected = tiny_llm.generate("é good", SamplingParams(temperature=0, max_tokens=30))[0]
    assert answers["good"]["choices"][0]["text"] == expected.outputs[0].text
    assert (answers["chat"]["object"], answers["response"]["object"]) == (
        "chat.completion",
        "response",
    )
    errors = {
        row["error"]["line"]: row["error"]["message"] for row in rows(tmp_path) if row["error"]
    }
    words = {
        5: "JSON",
        6: "JSON",
        7: "Line 1 has",
        8: "url",
        9: "too long",
        10: "stream",
        11: "other",
        12: "logprobs",
    }
    assert all(words[line] in errors[line] for line in words)
    before = (tmp_path / "out").read_bytes()
    summary = run_cli(*arguments(tiny_folder, tmp_path)).stderr
    assert "11 done before" in summary and "8 of those done before failed" in summary
    assert (tmp_path / "out").read_bytes() == before
    mended = "--retry-failed", "--served-model-name", "other"
    summary = run_cli(*arguments(tiny_folder, tmp_path, *mended)).stderr
    assert "1 answered, 7 failed, 3 done before" in summary
    assert [row["error"] for row in rows(tmp_path) if row["custom_id"] == "model"] == [None]
    assert len(rows(tmp_path)) == 11


@pytest.mark.slow
def test_a_killed_shard_resumes(tiny_folder, tmp_path):
    (tmp_path / "in").write_text("".join(f"{request(number)}\n" for number in range(1200)))
    command, out = arguments(tiny_folder, tmp_path, "--shard", "1/2"), tmp_path / "out"
    with subprocess.Popen([*JAXINFER, *command], env=environment()) as process:
        wait_for(lambda: out.exists() and out.stat().st_size > 20_000, 300)
        process.kill()
    out.write_bytes(out.read_bytes()[:-25])
    assert out.read_bytes().count(b"\n") < 590
    assert run_cli(*command).returncode == 0
    assert sorted(int(row["custom_id"]) for row in rows(tmp_path)) == list(range(1, 1200, 2))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    (tmp_path / "in").write_bytes(newline.join(['{"a": "é\u2028"}', " ", "{}"]).encode(encoding))
    assert list(Lines(tmp_path / "in")) == [(1, '{"a": "é\u2028"}'.encode()), (3, b"{}")]


def backlog(folder, model="model"):
    results = Results(folder / "out")
    return Backlog(Lines(folder / "in"), results, model), results


def test_any_cut_of_the_output_resumes(tmp_path):
    (tmp_path / "in").write_text(f"{request(1)}\n{request(2)}\n")
    tasks, results = backlog(tmp_path)
    for task in tasks:
        results.write(task.row_id, task.custom_id, {"text": "é"}, None)
    with pytest.raises(StartupError, match="another run"):
        backlog(tmp_path)
    del results
    whole = (tmp_path / "out").read_bytes()
    with pytest.raises(StartupError, match="another model"):
        backlog(tmp_path, "other")
    for size in range(len(whole) + 1):
        (tmp_path / "out").unlink()
        (tmp_path / "out").write_bytes(whole[:size])
        tasks, results = backlog(tmp_path)
        results.resume()
        assert sum(tasks.done) == len(rows(tmp_path)) == whole[:size].count(b"\n")


@pytest.mark.parametrize("content", [b"notes", b"notes\n", b"\xff\n", request(1).encode() + b"\n"])
def test_another_file_is_never_overwritten(tmp_path, content):
    (tmp_path / "in").write_text(request(1))
    (tmp_path / "out").write_bytes(content)
    with pytest.raises(StartupError, match="Choose another -o"):
        backlog(tmp_path)
    assert (tmp_path / "out").read_bytes() == content


@pytest.mark.slow
def test_memory_grows_only_by_the_ids(tiny_folder, tmp_path):
    peaks = []
    for count in (10, 10_000, 100_000):  # the first fills the caches
        (folder := tmp_path / str(count)).mkdir()
        lines = (
            request(n, prompt=f"a{n}", max_tokens=1, user="x" * 1000) + "\n" for n in range(count)
        )
        (folder / "in").write_text("".join(lines))
        peaks.append(0)
        with psutil.Popen(
            [*JAXINFER, *arguments(tiny_folder, folder)], env=environment()
        ) as process:
            while process.poll() is None:
                peaks[-1] = max(peaks[-1], process.memory_info().rss)
                time.sleep(0.05)
        assert len(rows(folder)) == count
    print(f"{(peaks[2] - peaks[1]) / 90_000:.0f} bytes for each line")
    assert peaks[2] - peaks[1] < 90_000 * 400


REQUESTS = [json.loads(request(name)) for name in ("a", "]", "c")]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(REQUESTS),
        "\ufeff\n" + json.dumps(REQUESTS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
        "[\n" + "".join(f"{json.dumps(one)},\n" for one in REQUESTS) + "]",
        "\n".join(json.dumps(one, indent="\t") for one in REQUESTS),
        json.dumps(REQUESTS[:1], indent=1) + json.dumps(REQUESTS[1:]),
    ],
)
def test_a_json_document_gives_the_requests_that_lines_give(tmp_path, text):
    (tmp_path / "in").write_bytes(text.encode())
    lines = list(Lines(tmp_path / "in"))
    assert [json.loads(line.data) for line in lines] == REQUESTS
    for number, data in lines:
        assert data.decode().split("\n")[0] in text.split("\n")[number - 1]


def test_any_cut_of_an_array_is_refused_with_its_line(tmp_path):
    text = json.dumps(REQUESTS[:2], indent=1)
    for size in range(1, len(text)):
        (tmp_path / "in").write_text(text[:size])
        with pytest.raises(StartupError, match=r"cut off or broken at line \d+"):
            Lines(tmp_path / "in")


@pytest.mark.parametrize(
    "text", ["id,prompt\n1,Hi\n", json.dumps({"requests": REQUESTS}, indent=1)]
)
def test_a_file_with_no_request_is_one_message(tmp_path, capsys, text):
    (tmp_path / "in").write_text(text)
    assert main(list(map(str, arguments("unused", tmp_path)))) != 0
    assert "holds no request" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_retry_leaves_other_shards_rows_and_keeps_the_lock(tmp_path):
    (tmp_path / "in").write_text("\n".join(map(request, range(4))))
    tasks, results = backlog(tmp_path)
    for task, error in zip(tasks, [None, "bad", "bad", None], strict=True):
        results.write(task.row_id, task.custom_id, None, error)
    del tasks, results
    tasks, results = backlog(tmp_path)
    tasks.reopen_failed(range(0, 4, 2), results)
    assert list(tasks.done) == [True, True, False, True]
    results.write(tasks[2].row_id, "2", None, None)
    assert [row["custom_id"] for row in rows(tmp_path)] == ["0", "1", "3", "2"]
    with pytest.raises(StartupError, match="another run"):
        backlog(tmp_path)


def test_a_repeated_custom_id_is_noticed_within_one_line(tmp_path):
    (tmp_path / "in").write_text(json.dumps(REQUESTS[:1] * 3))
    tasks, _ = backlog(tmp_path)
    assert [task.earlier_use for task in tasks] == [None, 1, 1]
    assert len({task.row_id for task in tasks}) == 3
