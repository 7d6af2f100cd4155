"""Models that call tools, with real weights: 11 GB to download, and 13 GB of memory."""

import gc
import json

import numpy as np
import pytest

import cases
from serving import Server

pytestmark = [pytest.mark.oracle, pytest.mark.slow]

MODELS = ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": CITY}


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def expected(name):
    import transformers

    import reference

    ids = transformers.AutoTokenizer.from_pretrained(name).encode(cases.real_text()[:300])
    model, reply, logprobs = reference.load(name), [], []
    for _ in range(4):  # whole passes, with no cache
        best = reference.logprobs(model, ids + reply)[-1].max(-1)
        reply.append(int(best.indices))
        logprobs.append(float(best.values))
    del model
    gc.collect()
    return ids, logprobs


@pytest.fixture(scope="module")
def client(name, expected):
    with Server(name, "--max-model-len", "1024", "--num-blocks", "128") as server:
        yield server.client


def test_its_logprobs_are_those_of_transformers(name, client, expected):
    ids, logprobs = expected
    reply = client.completions.create(
        model=name, prompt=ids, temperature=0, max_tokens=len(logprobs), logprobs=0
    )
    # Our KV cache has 16 bits, and the reference is all float32.
    np.testing.assert_allclose(reply.choices[0].logprobs.token_logprobs, logprobs, atol=0.05)


def test_it_calls_a_tool_and_reads_the_result(name, client):
    def answer():
        return client.chat.completions.create(
            model=name,
            messages=messages,
            tools=[{"type": "function", "function": WEATHER}],
            temperature=0,
            max_tokens=60,
            extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        ).choices[0]

    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    first = answer()
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "-17 C"}]
    assert "17" in answer().message.content
