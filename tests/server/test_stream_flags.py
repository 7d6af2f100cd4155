"""vLLM's flags that change every reply: usage, tokens named by id, and keep-alive comments."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from command_lines import options_of
from jaxinfer import StartupError
from serving import SMALL, Server, parse_events, wait_for

KEY = {"Authorization": "Bearer none"}
FLAGS = "--enable-force-include-usage", "--return-tokens-as-token-ids"
CONTROL = "--api-key", "none", "--enable-control-routes"
MESSAGES = [{"role": "user", "content": "Hello"}]
SHORT = {"model": "m", "max_tokens": 5, "temperature": 0}


@pytest.fixture(scope="module")
def server(tiny_folder):
    flags = *SMALL, *FLAGS, *CONTROL, "--served-model-name=m", "--sse-keep-alive-interval=0.1"
    with Server(tiny_folder, *flags) as server:
        yield server


@pytest.mark.parametrize("asked", [None, {"include_usage": False}])
def test_every_chunk_has_the_usage_so_far(server, asked):
    whole = server.client.chat.completions.create(messages=MESSAGES, **SHORT)
    *chunks, last = server.client.chat.completions.create(
        messages=MESSAGES, stream=True, stream_options=asked, **SHORT
    )
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts[0], counts[-1], counts) == (0, 5, sorted(counts))
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_logprobs_name_tokens_by_id_unless_the_request_declines(server):
    def completion(**extra):
        extra |= {"return_token_ids": True}
        reply = server.client.completions.create(prompt="a", logprobs=0, extra_body=extra, **SHORT)
        return reply.choices[0]

    by_id, by_text = completion(), completion(return_tokens_as_token_ids=False)
    assert by_id.logprobs.tokens == [f"token_id:{token}" for token in by_text.token_ids]
    assert not any(token.startswith("token_id:") for token in by_text.logprobs.tokens)

    (chat,) = server.client.chat.completions.create(
        messages=MESSAGES, logprobs=True, extra_body={"return_token_ids": True}, **SHORT
    ).choices
    (message,) = server.client.responses.create(
        model="m", input=MESSAGES, max_output_tokens=5, temperature=0, top_logprobs=1
    ).output
    for entries in (chat.logprobs.content, message.content[0].logprobs):
        assert [entry.token for entry in entries] == [f"token_id:{id}" for id in chat.token_ids]


def test_a_silent_stream_gets_comments_which_the_sdks_skip(server):
    def from_openai():
        chunks = server.client.chat.completions.create(messages=MESSAGES, stream=True, **SHORT)
        return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)

    def from_anthropic():
        client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        with client.messages.stream(
            model="m", messages=MESSAGES, max_tokens=5, extra_body=SHORT
        ) as stream:
            return stream.get_final_text()

    expected = from_openai()
    assert server.call("/pause", b"", KEY)[0] == 200
    with ThreadPoolExecutor(2) as threads:
        replies = [threads.submit(from_openai), threads.submit(from_anthropic)]
        try:
            wait_for(lambda: server.metric("num_requests_waiting") == 2)
            body = {"messages": MESSAGES, "stream": True} | SHORT
            raw = server.send("/v1/chat/completions", body, KEY).getresponse()
            assert [raw.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        finally:
            server.call("/resume", b"", KEY)
    assert [reply.result() for reply in replies] == [expected] * 2
    assert parse_events(raw.read().decode().replace(": keep-alive\n\n", ""))[-1] == "[DONE]"


@pytest.mark.parametrize("seconds", ["-1", "0.001", "nan"])
def test_an_interval_that_would_flood_is_refused(seconds):
    with pytest.raises(StartupError, match=r"--sse-keep-alive-interval must be 0\.1 or more"):
        options_of(f"m --sse-keep-alive-interval={seconds}")
