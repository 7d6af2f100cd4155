"""Adapters and beams against plain streams, and embeddings against sentence-transformers."""

import pydoc_data.topics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import adapters
from jaxinfer_convert import hub
from serving import Server
from test_race import rate
from workloads import WORKLOADS, Workload

GREEDY = {"temperature": 0, "top_k": 0, "top_p": 1}


def test_adapters(alternate, report, pytestconfig, serve, ours, corpus, tmp_path):
    """Rank 16 in every projection. The base's server has no --enable-lora."""
    if not (base := Path(model := pytestconfig.getoption("model"))).exists():
        base = hub.download(model, hub.fetch_config(model, None, None).name, None)
    names = tuple(f"adapter-{index}" for index in range(8))
    for seed, name in enumerate(names):
        adapters.write_random(tmp_path / name, base, seed, size=0.01, r=16)
    with serve(
        "--enable-lora", "--lora-modules", *(f"{n}={tmp_path / n}" for n in names)
    ) as server:
        plain = WORKLOADS[1]
        mixed, alone = alternate(
            partial(rate, replace(plain, models=names), corpus, server.url),
            partial(rate, plain, corpus, ours.url),
        )
    report(f"16 streams over 8 adapters: {mixed:.0f} against {alone:.0f}: {mixed / alone:.0%}")


def test_beams(alternate, report, ours, corpus):
    streams = Workload("4 streams", 4, 16, 128, GREEDY)
    beams = replace(streams, streams=1, fields=GREEDY | {"use_beam_search": True, "best_of": 4})

    def seconds(workload, number):
        prompts, start = workload.rounds(corpus)[number], time.perf_counter()
        workload.tokens_a_second(ours.url, prompts)
        return time.perf_counter() - start

    searched, plain = alternate(partial(seconds, beams), partial(seconds, streams))
    report(f"4 beams: {searched:.2f} s against {plain:.2f} for 4 streams: {searched / plain:.2f}")


def mixed_texts(count, seed):
    """Runs of Python's manual, from a query's 3 words to a passage's 200, evenly in log length."""
    words, draw = " ".join(pydoc_data.topics.topics.values()).split(), np.random.default_rng(seed)
    lengths = np.exp(draw.uniform(np.log(3), np.log(200), count)).astype(int)
    starts = draw.integers(len(words) - 200, size=count)
    return [" ".join(words[start : start + n]) for start, n in zip(starts, lengths, strict=True)]


@pytest.mark.parametrize("batch", [32, 512])
@pytest.mark.parametrize(
    "model", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
)
def test_embeddings(alternate, report, pytestconfig, model, batch):
    """We answer over HTTP, and it runs in this process. Both have their defaults."""
    peer = pytest.importorskip("sentence_transformers").SentenceTransformer(model, device="cpu")

    def texts_a_second(embed, number):
        texts, start = mixed_texts(512, number), time.perf_counter()
        for first in range(0, len(texts), batch):
            embed(texts[first : first + batch])
        return len(texts) / (time.perf_counter() - start)

    def served(texts):
        options = {"truncate_prompt_tokens": -1}
        server.client.embeddings.create(model=model, input=texts, extra_body=options)

    with Server(model, *pytestconfig.getoption("serve_flags").split()) as server:
        own, theirs = alternate(*(partial(texts_a_second, f) for f in (served, peer.encode)))
    report(f"{model}, {batch} a call: {own:.0f} texts/s against {theirs:.0f}: {own / theirs:.2f}")
