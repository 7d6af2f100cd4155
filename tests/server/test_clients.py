"""Heavy clients, unchanged, from the environment that `make test-slow` builds for them."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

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


@pytest.fixture(scope="module")
def exact_server():
    with Server(SMOLLM, "--dtype", "float32", "--max-model-len", "1024") as running:
        yield running


def run(folder, program, *arguments):
    command = [Path(os.environ["JAXINFER_TEST_CLIENTS"]) / program, *arguments]
    quiet = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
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
