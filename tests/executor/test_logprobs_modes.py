"""--logprobs-mode and --max-logprobs, against the arithmetic of docs/sampling.md in NumPy."""

import numpy as np
import pytest
from scipy.special import log_softmax

import tiny
from jaxinfer import RequestError, SamplingParams

PROMPT, SLOW = tiny.prompt(9), pytest.mark.slow
SETTINGS = [
    {},
    {"temperature": 0, "top_k": 3, "logit_bias": {5: 9}},
    {"temperature": 0.6, "min_p": 0.1},
    {"temperature": 1.5, "top_k": 100, "top_p": 0.6, "logit_bias": {5: 2}},
    {"top_p": 0.3, "allowed_token_ids": list(range(40))},
    {"top_k": 1},
]


def table(llm, **settings):
    """Of the first token, by id. What is left out has -inf."""
    params = SamplingParams(max_tokens=1, logprobs=-1, seed=0, **settings)
    values = np.full(tiny.VOCABULARY, -np.inf)
    for token, entry in llm.generate(PROMPT, params)[0].outputs[0].logprobs[0].items():
        values[token] = entry.logprob
    return values


def processed(logits, temperature=1, top_k=0, top_p=1, min_p=0, **others):
    logits = logits.copy()
    for token, bias in others.get("logit_bias", {}).items():
        logits[token] += bias
    logits[len(others.get("allowed_token_ids", logits)) :] = -np.inf
    if not temperature:
        return logits
    logits, order = logits / temperature, np.argsort(-logits)
    logits[order[top_k or len(order) :]] = -np.inf
    logits[np.exp(logits - logits.max()) < min_p] = -np.inf
    shares = np.exp(log_softmax(logits))[order]
    if top_p < 1:
        logits[order[shares.cumsum() - shares >= top_p]] = -np.inf
    return logits


@pytest.fixture(scope="module")
def raw(tiny_folder):
    return tiny.start(tiny_folder, logprobs_mode="raw_logits", max_logprobs=-1)


def test_raw_logits_are_logprobs_but_for_a_constant(raw, tiny_llm):
    logits = table(raw, temperature=0.5, top_k=2)
    (top,) = (
        tiny_llm.generate(PROMPT, SamplingParams(max_tokens=1, logprobs=20))[0].outputs[0].logprobs
    )
    offsets = [logits[token] - entry.logprob for token, entry in top.items()]
    np.testing.assert_allclose(offsets, offsets[0], atol=1e-5)
    assert offsets[0] > 1
    with pytest.raises(RequestError, match="best_of ranks"):
        raw.generate(PROMPT, SamplingParams(best_of=2))


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("processed_logprobs", {"first_bucket": True}),
        pytest.param("processed_logits", {}, marks=SLOW),
        pytest.param("processed_logprobs", {"tensor_parallel_size": 2}, marks=SLOW),
        pytest.param("processed_logprobs", {"attention_backend": "xla"}, marks=SLOW),
    ],
)
def test_processed_values_are_those_that_were_drawn_from(tiny_folder, raw, mode, options):
    llm = tiny.start(tiny_folder, logprobs_mode=mode, max_logprobs=-1, **options)
    for settings in SETTINGS:
        expected = processed(table(raw), **settings)
        expected = log_softmax(expected) if mode.endswith("logprobs") else expected
        np.testing.assert_allclose(table(llm, **settings), expected, atol=1e-4)
    params = [SamplingParams(logprobs=2, prompt_logprobs=0, seed=1, **own) for own in SETTINGS]
    together = llm.generate([PROMPT] * len(params), params)
    assert all(result.prompt_logprobs == together[0].prompt_logprobs for result in together)
    if "attention_backend" not in options:  # the CPU's kernels give the same bits in any batch
        alone = [llm.generate(PROMPT, own)[0].outputs for own in params]
        assert [result.outputs for result in together] == alone


@pytest.mark.parametrize("asked", [{"logprobs": 21}, {"prompt_logprobs": -1}])
def test_more_than_max_logprobs_is_refused(tiny_llm, asked):
    with pytest.raises(RequestError, match=r"the limit is 20. .* --max-logprobs"):
        tiny_llm.generate(PROMPT, SamplingParams(**asked))
