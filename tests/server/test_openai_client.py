"""The client against streams and errors in the forms that servers send them."""

import asyncio
import itertools
import random
import socket

import pytest
from aiohttp import web

from jaxinfer.errors import StartupError
from jaxinfer_server import openai_client
from jaxinfer_server.openai_client import (
    CHAT,
    Event,
    EventParser,
    OpenAIClient,
    ServerError,
    Usage,
    api_root,
)
from mock_openai import DONE, HANG_UP, MockServer, chunk, event, refusal, usage


@pytest.fixture(scope="module")
def mock():
    with MockServer(root="/team/a/v1") as running:
        yield running


def ask(url, **options):
    async def collect():
        async with OpenAIClient(url, **options) as client:
            return [delta async for delta in client.stream(CHAT, {})]

    return asyncio.run(collect())


def reply_to(mock, answer, **options):
    mock.answer = lambda _: answer
    return ask(f"{mock.url}/team/a/", **options)


@pytest.mark.parametrize(
    ("given", "root"),
    [
        ("http://h:1", "http://h:1/v1"),
        ("http://h:1/v1/", "http://h:1/v1"),
        (" h:1 ", "http://h:1/v1"),
        ("https://h/a%20b/", "https://h/a%20b/v1"),
        ("https://h/v2/llm", "https://h/v2/llm/v1"),
        ("https://h/api/v4", "https://h/api/v4"),
        ("https://h/v1beta/openai/", "https://h/v1beta/openai"),
        ("http://[::1]:1/v1/chat/completions", "http://[::1]:1/v1"),
        ("http://h/?api-version=3", "http://h/v1?api-version=3"),
    ],
)
def test_the_root_of_the_routes(given, root):
    assert str(api_root(given)) == root


@pytest.mark.parametrize(
    "url", ["", "ftp://h", "http://", "http://h:port", "a..b", "http://u:pw@h"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(StartupError, match="URL"):
        OpenAIClient(url)


@pytest.mark.parametrize("seed", range(30))
def test_events_survive_any_line_ending_and_any_cuts(seed):
    draw = random.Random(seed)
    ending, wire, expected = draw.choice([b"\n", b"\r\n", b"\r"]), b"\xef\xbb\xbf" * (seed % 2), []
    for _ in range(20):
        name = draw.choice([b"", b"message"])
        texts = ["".join(draw.choices("a:é\u2028\x0b\x85{", k=5)).encode() for _ in range(3)]
        del texts[draw.randint(1, 3) :]
        lines = [b"data:" + draw.choice([b"", b" "]) + text for text in texts]
        for extra in (b": ping", b"id: 7", b"event: " + name):
            lines.insert(draw.randint(0, len(lines)), extra)
        wire += ending.join(lines) + ending * draw.randint(2, 3)
        expected.append(Event(name, b"\n".join(texts)))
    cuts, parser = sorted(draw.sample(range(1, len(wire)), len(wire) // 3)), EventParser()
    pieces = [wire[start:end] for start, end in itertools.pairwise([0, *cuts, len(wire)])]
    assert [each for piece in pieces for each in parser.feed(piece)] == expected


def test_a_whole_reply(mock):
    long = "é" * 300_000
    parts = [
        event({"choices": [], "prompt_filter_results": []}),
        chunk(role="assistant", content=""),
        b"event: ping\ndata: 12:00\n\n",
        chunk(reasoning_content="Hm"),
        chunk(reasoning="m", content=None),
        chunk(content=long),
        chunk(content=""),
        chunk(tool_calls=[{"index": 0}]),
        chunk("stop", content=""),
        usage(3, 5, cached=2).rstrip(),
    ]
    deltas = reply_to(mock, parts, api_key="sesame")
    assert [int(delta.has_token) for delta in deltas] == [0, 0, 1, 1, 1, 1, 1, 0, 0]
    assert "".join(delta.reasoning + delta.text for delta in deltas) == "Hmm" + long
    assert (deltas[-2].finish_reason, deltas[-1].usage) == ("stop", Usage(3, 5, 2))
    assert mock.requests[-1].headers["Authorization"] == "Bearer sesame"


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ([DONE], "no finish reason"),
        ([], "no finish reason"),
        ([HANG_UP], "connection was lost"),
        ([chunk("abort"), DONE], "cut the reply off"),
        ([event({"error": {"message": "Out of memory", "code": "oom"}})], r"\(oom\): Out of mem"),
        ([event({"error": "Overloaded"})], "failed: Overloaded"),
        ([event({"object": "error", "message": "Too long", "code": 400})], "failed: Too long"),
        ([b"event: error\ndata: Worker died\n\n"], "failed: Worker died"),
        ([b'error: {"code": 500, "message": "No slot"}\n\n'], "failed: No slot"),
        ([chunk("stop"), event({"error": "Late"})], "failed: Late"),
        ([b'data: {"choices": [\n\n'], "cannot be read"),
        ([event({"choices": [3]})], "cannot be read"),
    ],
)
def test_a_reply_that_is_not_whole_is_an_error(mock, ending, words):
    with pytest.raises(ServerError, match=words):
        reply_to(mock, [chunk(content="a"), *ending])


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (refusal(401, "Who?"), "401: It needs an API key. It says: Who"),
        (web.json_response({"detail": [{"msg": "no"}]}, status=422), "422: .*'msg': 'no'"),
        (web.Response(text="<h1>Bad\r\nGateway</h1>", status=502), "502: <h1>Bad Gateway"),
        (web.Response(status=503), "503: nothing"),
        (web.Response(status=308, headers={"Location": "/new"}), "redirects to /new"),
        (web.json_response({"choices": []}), "no stream of events"),
        (refusal(500, "\x1b[2J" + "x" * 9000), r"500: \\x1b\[2Jx{500,600}\.\.\.$"),
    ],
)
def test_a_refusal_keeps_the_servers_words(mock, response, words):
    with pytest.raises(ServerError, match=words):
        reply_to(mock, response)


def test_a_refusal_keeps_its_status_and_code(mock):
    with pytest.raises(ServerError) as caught:
        reply_to(mock, refusal(400, "Too long.", "context_length_exceeded"))
    assert (caught.value.status, caught.value.code) == (400, "context_length_exceeded")


def test_an_endless_event_is_refused(mock, monkeypatch):
    monkeypatch.setattr(openai_client, "MAX_EVENT_BYTES", 1 << 20)
    with pytest.raises(ServerError, match="over 1 MiB"):
        reply_to(mock, [b"data: ", *[b"x" * (1 << 16)] * 17])


def test_a_server_that_is_silent_or_gone(mock):
    with pytest.raises(ServerError, match=r"silent for 0\.05 s"):
        reply_to(mock, [asyncio.Event().wait()], silence_seconds=0.05)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ServerError, match=r"Cannot connect to .*: Connection refused"):
            ask(f"127.0.0.1:{closed.getsockname()[1]}")
    with pytest.raises(ServerError, match=r"Cannot connect to https.*SSL"):
        ask(mock.url.replace("http", "https"))
