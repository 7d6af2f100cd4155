"""2,000 mixed requests from 64 clients, some of which leave, on a pool that is far too small."""

import asyncio
import json
import random

import aiohttp
import psutil
import pytest

import tiny
from serving import Server, parse_events

pytestmark = pytest.mark.slow


def mixed_request(draw):
    prompt = tiny.prompt(draw.randint(0, 90), draw.randint(0, 2))
    prompt += tiny.prompt(draw.randint(1, 30), draw.randint(3, 999))
    body = {"max_tokens": draw.randint(1, 130), "seed": draw.randint(0, 99)} | draw.choice(
        [
            {"temperature": 0},
            {"top_p": 0.8, "top_k": 20, "n": 3},
            {"frequency_penalty": 1, "min_tokens": 1},
            {"stop": ["e", " a"], "bad_words": ["b"]},
            {"prompt_logprobs": 1},
        ]
    )
    if draw.random() < 0.3:
        messages = [{"role": "user", "content": "tell me " * draw.randint(1, 9)}]
        return "/v1/chat/completions", body | {"messages": messages}
    return "/v1/completions", body | {"prompt": prompt}


async def ask(session, path, body, stream):
    """Each choice's text and finish reason, and the usage."""
    options = {"stream": stream, "stream_options": {"include_usage": True}}
    async with session.post(path, json=body | options) as response:
        text = await response.text()
    assert response.status == 200, text
    *chunks, end = parse_events(text) if stream else [json.loads(text), "[DONE]"]
    assert end == "[DONE]"
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        message = choice.get("delta") or choice.get("message") or {"content": choice["text"]}
        before = choices.get(choice["index"], ("",))[0]
        choices[choice["index"]] = before + message["content"], choice["finish_reason"]
    assert all(reason in ("stop", "length") for _, reason in choices.values())
    assert chunks[-1]["usage"]["completion_tokens"] >= len(choices) == body.get("n", 1)
    return choices, chunks[-1]["usage"]["total_tokens"]


async def soak(server):
    draw, process = random.Random(0), psutil.Process(server.process.pid)
    requests = [mixed_request(draw) for _ in range(150)]
    async with aiohttp.ClientSession(server.url) as session:
        alone = [await ask(session, *request, stream=False) for request in requests]

        async def client(count):
            for _ in range(count):
                index, patience = draw.randrange(len(requests)), 300
                if leaves := draw.random() < 0.2:
                    patience = draw.uniform(0, 1)
                reply = ask(session, *requests[index], stream=draw.random() < 0.5)
                try:
                    assert await asyncio.wait_for(reply, patience) == alone[index]
                except TimeoutError:
                    assert leaves

        resident = []
        for count in (8, 24):
            await asyncio.gather(*(client(count) for _ in range(64)))
            resident.append(process.memory_info().rss)
    return resident


def test_soak(tiny_folder):
    flags = "--num-blocks", "40", "--max-num-seqs", "16", "--max-num-batched-tokens", "64"
    with Server(tiny_folder, *flags) as server:
        early, late = asyncio.run(soak(server))
        server.wait_until_idle()
        aborts = server.metric("request_success_total", finished_reason="abort")
        preemptions = server.metric("num_preemptions_total")
        print(f"{aborts=} {preemptions=} resident MiB: {early >> 20}, then {late >> 20}")
        assert aborts > 100
        assert preemptions > 100
        assert late - early < 16 << 20
        assert "generated tokens/s" in server.log
        assert " ERROR " not in server.log
