"""Heavy clients, unchanged, from the environment that `make test-slow` builds for them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tiny
from serving import SMOLLM, Server

pytestmark = pytest.mark.slow

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a cheese"]),
    ("Two plus two makes", ["four", "twenty-two", "五"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "100 degrees"]),
    ("The opposite of hot is", ["cold", "warm", "loud"]),
    ("A spider has", ["eight legs", "wings", "six legs"]),
]
LANGCHAIN = """
import sys
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

chat = ChatOpenAI(base_url=sys.argv[1], model=sys.argv[2], api_key="none", temperature=0)
question = "What is the capital of France?"
print(chat.invoke(question).content)
print("".join(chunk.content for chunk in chat.stream(question)))
try:
    chat.invoke("word " * 2000)
except ContextOverflowError:
    print("overflow")
"""
# The scripted model calls the tool, and the tool gives it its next reply.
WEATHER = """
import asyncio, json, sys

url, name = sys.argv[1:]
CALL = json.dumps({"name": "weather", "arguments": {"city": "Paris"}})
script, cities = {}, []

def weather(city: str) -> str:
    "The weather now."
    cities.append(city)
    script["cache_salt"] = "It hails."
    return "Hail. " * 50

async def report(ask, *options):
    script["cache_salt"] = f"<think>Hm.</think><tool_call>{CALL}</tool_call>"
    cities.clear()
    print(json.dumps([cities, *await ask(*options)]))
"""
OPENAI_AGENTS = """
import agents, openai

agents.set_tracing_disabled(True)
client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", _strict_response_validation=True)

async def ask(model, streamed, options):
    settings = agents.ModelSettings(extra_body=script, include_usage=True)
    tools = [agents.function_tool(weather)]
    agent = agents.Agent("Sky", model=model(name, client), tools=tools, model_settings=settings)
    if streamed:
        result = agents.Runner.run_streamed(agent, "Paris?", **options)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, "Paris?", **options)
    return result.final_output, [reply.usage.input_tokens for reply in result.raw_responses]

async def main():
    chained = {"auto_previous_response_id": True}
    for streamed in (False, True):
        await report(ask, agents.OpenAIChatCompletionsModel, streamed, {})
        await report(ask, agents.OpenAIResponsesModel, streamed, {})
        await report(ask, agents.OpenAIResponsesModel, streamed, chained)

asyncio.run(main())
"""
PYDANTIC_AI = """
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

async def drain(_, events):
    async for _ in events:
        pass

async def ask(model, handler):
    agent = Agent(model, tools=[weather], model_settings={"extra_body": script, "max_tokens": 200})
    result = await agent.run("Paris?", event_stream_handler=handler)
    replies = [message for message in result.all_messages() if message.kind == "response"]
    return result.output, [reply.usage.input_tokens for reply in replies]

async def main():
    openai = OpenAIProvider(base_url=f"{url}/v1", api_key="none")
    anthropic = AnthropicProvider(base_url=url, api_key="none")
    for handler in (None, drain):
        await report(ask, OpenAIChatModel(name, provider=openai), handler)
        await report(ask, OpenAIResponsesModel(name, provider=openai), handler)
        await report(ask, AnthropicModel(name, provider=anthropic), handler)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("scripted"), max_position_embeddings=2048)
    template = tiny.TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
    command = sys.executable, Path(__file__).parents[1] / "support/scripted_server.py"
    flags = "--chat-template", template, "--num-blocks", "256", "--max-num-batched-tokens", "16"
    with Server(folder, *flags, command=command) as running:
        yield running


@pytest.fixture(scope="module")
def exact_server():
    with Server(SMOLLM, "--dtype", "float32", "--max-model-len", "1024") as running:
        yield running


def run(folder, program, *arguments):
    command = [Path(os.environ["JAXINFER_TEST_CLIENTS"]) / program, *arguments]
    quiet = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    quiet |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true"}
    result = subprocess.run(
        command, cwd=folder, env=os.environ | quiet, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_lm_eval_scores_as_transformers_does(exact_server, smollm_folder, tmp_path):
    lines = [json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "data.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))

    def responses(model, settings):
        options = "--tasks", "local", "--include_path", ".", "--batch_size", "4", "--device", "cpu"
        chosen = "--model", model, "--model_args", settings, "--output_path", model
        run(tmp_path, "lm_eval", *chosen, *options, "--log_samples")
        (samples,) = (tmp_path / model).rglob("samples_*.jsonl")
        listed = [json.loads(line) for line in samples.read_text().splitlines()]
        return zip(*(pair for sample in listed for pair in sample["filtered_resps"]), strict=True)

    url = f"{exact_server.url}/v1/completions"
    ours = responses("local-completions", f"model={SMOLLM},base_url={url}")
    theirs = responses("hf", f"pretrained={smollm_folder},dtype=float32")
    np.testing.assert_allclose(np.float64(next(ours)), np.float64(next(theirs)), atol=1e-3)
    assert next(ours) == next(theirs)  # whether each choice is the greedy one


def test_langchain(exact_server, tmp_path):
    printed = run(tmp_path, "python", "-c", LANGCHAIN, f"{exact_server.url}/v1", SMOLLM)
    assert printed.splitlines() == ["The capital of France is Paris."] * 2 + ["overflow"]


@pytest.mark.parametrize("program", [OPENAI_AGENTS, PYDANTIC_AI], ids=["agents", "pydantic-ai"])
def test_a_tool_loop_of_two_turns(scripted, tmp_path, program):
    printed = run(tmp_path, "python", "-c", WEATHER + program, scripted.url, scripted.model)
    loops = list(map(json.loads, printed.splitlines()))
    assert len(loops) == 6
    for cities, answer, (first, second) in loops:
        assert (cities, answer) == (["Paris"], "It hails.")
        assert second > first + 300  # the tool's result is in the second prompt


def test_guidellm(exact_server, smollm_folder, tmp_path):
    run(
        tmp_path,
        *("guidellm", "run", "--backend", f"kind=openai_http,target={exact_server.url}"),
        *("--tokenizer", f"kind=huggingface_auto,model={smollm_folder}"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
        *("--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=12"),
        *("--output", "kind=json,path=report.json"),
    )
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert requests["errored"] == []
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 12
