"""Draft tokens change how many steps a reply takes, and nothing else."""

from collections import Counter
from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest
from scipy import stats

import cases
import tiny
from jaxinfer import SamplingParams, StartupError, StructuredOutputsParams
from jaxinfer.config.speculative import SpeculativeConfig

LOOKUP = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 7}
FEW = [5, 6, 7]  # so few tokens that drafts are often accepted
ENDING = attrgetter("text", "token_ids", "finish_reason", "stop_reason")
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "allowed_token_ids": FEW, "logprobs": 2, "prompt_logprobs": 1},
    {"temperature": 0.6, "top_k": 3, "n": 3},
    {"allowed_token_ids": FEW, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    {
        "temperature": 0.3,
        "bad_words": ["ab", "ba"],
        "allowed_token_ids": [64, 65, 66],
        "stop": "cccc",
    },
    {"temperature": 0.3, "structured_outputs": StructuredOutputsParams(regex="(ab|ba|c){5,40}")},
]


@pytest.fixture(scope="module")
def near(tmp_path_factory):
    def disturb(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] *= 0.7

    return tiny.write_model(tmp_path_factory.mktemp("near"), disturb)


@pytest.fixture(scope="module", params=["ngram", "draft"])
def speculating(request, tiny_folder, near):
    config = LOOKUP if request.param == "ngram" else {"model": str(near)}
    return tiny.start(tiny_folder, speculative_config=config, num_blocks=16)


def test_replies_are_the_same_through_preemption(tiny_llm, speculating):
    prompts = [tiny.prompt(length, length) for length in (1, 9, 16, 33, 70, 31)] * 2
    params = [
        SamplingParams(max_tokens=90, seed=seed, **own) for seed, own in enumerate(OPTIONS * 2)
    ]
    before = tiny.stats(speculating)
    for ours, plain in zip(
        speculating.generate(prompts, params), tiny_llm.generate(prompts, params), strict=True
    ):
        assert list(map(ENDING, ours.outputs)) == list(map(ENDING, plain.outputs))
        if plain.prompt_logprobs:
            np.testing.assert_allclose(*map(cases.logprobs_of, (ours, plain)), atol=1e-4)
    load = tiny.stats(speculating)
    assert load.used_blocks == 0
    assert load.preemptions > before.preemptions
    assert (
        50 < load.accepted_tokens - before.accepted_tokens < load.draft_tokens - before.draft_tokens
    )


def test_the_distribution_is_unchanged(request, tiny_llm, speculating):
    """The two get other seeds, so they share no noise. Each position has two likely tokens."""
    two = {"top_k": 2} if "draft" in request.node.name else {"allowed_token_ids": FEW[:2]}
    params = SamplingParams(n=1000, max_tokens=6, temperature=3, ignore_eos=True, **two)
    before = tiny.stats(speculating).accepted_tokens
    counts = []
    for seed, llm in enumerate((tiny_llm, speculating)):
        seeded = replace(params, seed=seed)
        counts.append(Counter(tuple(o.token_ids) for o in llm.generate(FEW[:2], seeded)[0].outputs))
    assert tiny.stats(speculating).accepted_tokens - before > 100
    table = np.array([[count[reply] for count in counts] for reply in counts[0] | counts[1]])
    assert stats.chi2_contingency(table).pvalue > 0.01


def test_it_backs_off_from_a_draft_that_misses(tiny_folder, tmp_path):
    def negate(tensors):
        tensors["lm_head.weight"] *= -1

    llm = tiny.start(
        tiny_folder, speculative_config={"model": str(tiny.write_model(tmp_path, negate))}
    )
    llm.generate("a", SamplingParams(temperature=0, max_tokens=250, ignore_eos=True))
    assert 0 < tiny.stats(llm).draft_tokens < 15


@pytest.mark.parametrize(
    "config",
    [
        "{",
        "[]",
        {},
        {"method": "eagle", "model": "x"},
        {"method": "ngram", "depth": 3},
        {"method": "ngram", "num_speculative_tokens": 0},
        {"method": "ngram", "num_speculative_tokens": 16},
        {"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2},
    ],
)
def test_a_bad_config_is_refused(config):
    with pytest.raises(StartupError, match="--speculative-config"):
        SpeculativeConfig.parse(config)
