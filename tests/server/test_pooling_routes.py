"""/v1/embeddings, /v1/score and /v1/rerank."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import encoders
from encoders import TEXTS, with_pooling, write_encoder
from serving import Server, run_cli

FLAGS = "--served-model-name", "m", "--max-num-batched-tokens", "64", "--max-num-seqs", "4"
LITELLM = """
import json, sys, litellm

url, route, texts = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
options = {"model": "hosted_vllm/m", "api_key": "none"}
if route == "embed":
    data = litellm.embedding(input=texts, api_base=f"{url}/v1", **options).data
    print(json.dumps([each["embedding"] for each in data]))
else:
    ranked = litellm.rerank(query=texts[0], documents=texts, api_base=url, **options).results
    print(json.dumps([r["relevance_score"] for r in sorted(ranked, key=lambda r: r["index"])]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_pooling(write_encoder(tmp_path_factory.mktemp("bert")))


@pytest.fixture(scope="module")
def embedder(folder):
    with Server(folder, *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def vectors(folder):
    return np.array(encoders.embeddings(encoders.start(folder)))


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "floats"])
def test_the_sdk_gets_the_embeddings(embedder, vectors, options):
    reply = embedder.client.embeddings.create(model="m", input=TEXTS, **options)
    assert [each.index for each in reply.data] == list(range(len(TEXTS)))
    np.testing.assert_allclose([each.embedding for each in reply.data], vectors, atol=1e-6)
    tokens = [embedder.call("/tokenize", {"prompt": text})[1]["tokens"] for text in TEXTS]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, tokens))
    assert embedder.client.embeddings.create(model="m", input=tokens, **options).data == reply.data
    short = embedder.client.embeddings.create(model="m", input="a", dimensions=5, **options)
    assert len(short.data[0].embedding) == 5


@pytest.mark.parametrize(("side", "kept"), [("right", "a b"), ("left", "c d")])
def test_truncation_is_from_the_side_asked_for(embedder, side, kept):
    body = {"input": "a b c d", "truncate_prompt_tokens": 4, "truncation_side": side}
    cut, whole = (embedder.call("/v1/embeddings", b)[1]["data"] for b in (body, {"input": kept}))
    assert cut == whole


def test_scores_and_rankings_agree(embedder, vectors):
    cosines = vectors @ vectors[2]
    _, scored = embedder.call("/v1/score", {"text_1": TEXTS[2], "text_2": TEXTS})
    np.testing.assert_allclose([each["score"] for each in scored["data"]], cosines, atol=1e-6)
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    _, ranked = embedder.call("/v2/rerank", {"query": TEXTS[2], "documents": documents, "top_n": 3})
    assert [(each["index"], each["document"]["text"]) for each in ranked["results"]] == [
        (index, TEXTS[index]) for index in np.argsort(-cosines)[:3]
    ]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": ["a", "a " * 63]}, "input[1] is too long"),
        ("/v1/embeddings", {"input": []}, "input must be"),
        ("/v1/embeddings", {"input": [[]]}, "input[0] is empty"),
        ("/v1/embeddings", {"input": [9999]}, "token id 9999"),
        ("/v1/embeddings", {"input": [[1.5]]}, "whole numbers"),
        ("/v1/embeddings", {"input": ["a"] * 16385}, "at most 16,384"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, "has 48"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 65}, "from 1 to 64"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]}, "as input"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["a"] * 3}, "2 queries and 3"),
        ("/v2/rerank", {"query": "a", "documents": []}, "0 documents"),
        ("/v1/completions", {"prompt": "a"}, "Use /v1/embeddings"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "not generate"),
        ("/v1/responses", {"input": "a"}, "not generate"),
    ],
)
def test_a_refusal_says_why(embedder, path, body, words):
    status, reply = embedder.call(path, body)
    assert status == 400
    assert words in reply["error"]["message"]


@pytest.mark.slow
def test_a_batch_job_embeds_and_ranks(folder, vectors, tmp_path):
    bodies = {"embeddings": {"input": TEXTS}, "rerank": {"query": "q", "documents": TEXTS}}
    lines = [{"custom_id": name, "url": f"/v1/{name}", "body": b} for name, b in bodies.items()]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    files = "-i", tmp_path / "in", "-o", tmp_path / "out"
    assert run_cli("run-batch", "--model", folder, *files, *FLAGS).returncode == 0
    rows = map(json.loads, (tmp_path / "out").read_text().splitlines())
    answers = {row["custom_id"]: row["response"]["body"] for row in rows}
    ours = [each["embedding"] for each in answers["embeddings"]["data"]]
    np.testing.assert_allclose(ours, vectors, atol=1e-6)
    assert answers["rerank"]["results"][0]["index"] == TEXTS.index("q")


@pytest.mark.oracle
@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.slow),
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow),
    ],
)
def test_real_models_match_sentence_transformers(model):
    with Server(model, "--served-model-name", "m") as server:
        if "cross-encoder" in model:
            _, reply = server.call("/v1/score", {"queries": TEXTS[0], "documents": TEXTS})
            ours = [each["score"] for each in reply["data"]]
            assert server.call("/v1/embeddings", {"input": "a"})[0] == 400
        else:
            ours = [
                e.embedding for e in server.client.embeddings.create(model="m", input=TEXTS).data
            ]
    np.testing.assert_allclose(ours, reference(model), atol=1e-4)


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize(
    ("model", "route"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "embed"),
        ("intfloat/e5-small-v2", "embed"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"),
    ],
)
def test_litellm(model, route):
    python = Path(os.environ["JAXINFER_TEST_CLIENTS"], "python")
    offline = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    with Server(model, "--served-model-name", "m") as server:
        command = python, "-c", LITELLM, server.url, route, json.dumps(TEXTS)
        printed = subprocess.check_output(command, env=offline)
    np.testing.assert_allclose(json.loads(printed.splitlines()[-1]), reference(model), atol=1e-4)


def reference(model):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if "cross-encoder" in model:
        return CrossEncoder(model).predict([(TEXTS[0], text) for text in TEXTS])
    return SentenceTransformer(model).encode(TEXTS)
