"""Each option's effect, through the real step, against the definition worked out in NumPy."""

from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file

import cases
import tiny
from jaxinfer import RequestError, SamplingParams
from jaxinfer.executor.logprobs import LogprobsStage
from jaxinfer.executor.sampler_launcher import SamplerLauncher
from jaxinfer.executor.sampling_inputs import Variant

PROMPT = tiny.prompt(9)


def reply(llm, prompt=PROMPT, **options):
    defaults = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
    return llm.generate(prompt, SamplingParams(**defaults | options))[0].outputs[0]


def all_logprobs(llm, prefix):
    """Of every possible next token, by scoring each as the end of a prompt."""
    prompts = [[*prefix, token] for token in range(tiny.VOCABULARY)]
    results = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return np.array([r.prompt_logprobs[-1][token].logprob for token, r in enumerate(results)])


@pytest.fixture(scope="module")
def first_logprobs(tiny_llm):
    return all_logprobs(tiny_llm, PROMPT)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.4},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.6, "min_p": 0.02},
    ],
)
def test_samples_follow_the_distribution(tiny_llm, first_logprobs, options):
    order = np.argsort(-first_logprobs)
    weights = np.exp(first_logprobs[order] / options.get("temperature", 1))
    weights[weights < options.get("min_p", 0) * weights[0]] = 0
    weights[options.get("top_k", len(weights)) :] = 0
    weights[np.cumsum(weights) - weights >= options.get("top_p", 1) * weights.sum()] = 0
    params = [SamplingParams(n=1000, max_tokens=1, seed=seed, **options) for seed in range(3)]
    results = tiny_llm.generate([PROMPT] * 3, params)
    drawn = [output.token_ids[0] for result in results for output in result.outputs]
    counts = np.bincount(drawn, minlength=tiny.VOCABULARY)[order]
    assert not counts[weights == 0].any()
    assert counts[weights > 0.01 * weights.sum()].all()
    distance = np.abs(np.cumsum(counts / len(drawn) - weights / weights.sum())).max()
    assert distance < 1.95 / len(drawn) ** 0.5  # Kolmogorov-Smirnov, at one in a thousand


@pytest.mark.parametrize(
    "options", [{"top_p": 0}, {"top_p": 1e-4}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-4}]
)
def test_extreme_settings_are_greedy(tiny_llm, options):
    assert reply(tiny_llm, **{"temperature": 1} | options).token_ids == reply(tiny_llm).token_ids


def test_a_seed_fixes_the_reply_in_any_company(tiny_llm):
    seeded = SamplingParams(seed=7, top_p=0.9, max_tokens=24, ignore_eos=True)
    others = SamplingParams(top_k=5, presence_penalty=1, logprobs=2, n=3)
    alone = tiny_llm.generate(PROMPT, seeded)[0].outputs[0].token_ids
    crowded = tiny_llm.generate([tiny.prompt(30, 1), PROMPT], [others, seeded])[1]
    assert crowded.outputs[0].token_ids == alone
    assert reply(tiny_llm, temperature=1).token_ids != reply(tiny_llm, temperature=1).token_ids


@pytest.mark.parametrize("penalty", [1.3, 0.8])
def test_the_repetition_penalty_is_that_of_transformers(tiny_llm, penalty):
    expected = cases.expected("penalties")[str(penalty)]
    tokens = reply(tiny_llm, cases.TINY_PROMPT, max_tokens=60, repetition_penalty=penalty).token_ids
    assert tokens == expected


@pytest.mark.parametrize("options", [{"presence_penalty": 2}, {"frequency_penalty": -0.7}])
def test_penalties_change_the_logits_as_documented(tiny_llm, options):
    prompt = tiny.prompt(60)
    tokens = reply(tiny_llm, prompt, max_tokens=40, **options).token_ids
    assert tokens != reply(tiny_llm, prompt, max_tokens=40).token_ids
    scored = tiny_llm.generate(prompt + tokens, SamplingParams(max_tokens=0, prompt_logprobs=20))
    for step, table in enumerate(scored[0].prompt_logprobs[len(prompt) :]):
        counts = Counter(tokens[:step])
        adjusted = {
            token: entry.logprob
            - options.get("frequency_penalty", 0) * counts[token]
            - options.get("presence_penalty", 0) * (counts[token] > 0)
            for token, entry in table.items()
        }
        assert max(adjusted, key=adjusted.get) == tokens[step]


def test_penalties_and_seeds_survive_preemption(tiny_llm):
    params = SamplingParams(seed=1, frequency_penalty=1, max_tokens=200, ignore_eos=True)
    prompts = [tiny.prompt(20, seed) for seed in range(8)]
    before = tiny.stats(tiny_llm).preemptions
    together = tiny_llm.generate(prompts, params)
    assert tiny.stats(tiny_llm).preemptions > before
    assert together[-1].outputs == tiny_llm.generate(prompts[-1], params)[0].outputs


def test_logit_bias_adds_to_the_logit(tiny_llm, first_logprobs):
    best, other = np.argsort(-first_logprobs)[[0, 50]].tolist()
    gap = first_logprobs[best] - first_logprobs[other]
    assert reply(tiny_llm, logit_bias={other: gap + 0.01}).token_ids[0] == other
    assert reply(tiny_llm, logit_bias={other: gap - 0.01}).token_ids[0] == best
    assert reply(tiny_llm, logit_bias={best: -100}).token_ids[0] != best


def test_eos_min_tokens_and_ignore_eos(tiny_llm):
    eager = {"logit_bias": {tiny.EOS: 100}, "ignore_eos": False}
    ended = reply(tiny_llm, **eager)
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([tiny.EOS], "", "stop")
    assert reply(tiny_llm, **eager, min_tokens=5).token_ids.index(tiny.EOS) == 5
    assert reply(tiny_llm, **eager | {"ignore_eos": True}).token_ids == [tiny.EOS] * 24


def test_stop_token_ids(tiny_llm):
    tokens = reply(tiny_llm).token_ids
    stopped = reply(tiny_llm, stop_token_ids=[tokens[3]])
    assert stopped.token_ids == tokens[: tokens.index(tokens[3]) + 1]
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", tokens[3])


def test_bad_words_and_allowed_ids(tiny_llm):
    letters = tiny_llm.generate("xyz")[0].prompt_token_ids[1:]
    options = {"allowed_token_ids": letters, "temperature": 5, "seed": 0, "max_tokens": 200}
    free = reply(tiny_llm, **options).text
    assert set(free) == set("xyz")
    assert "xyz" in free
    limited = reply(tiny_llm, **options, bad_words=["xyz"]).text
    assert "xy" in limited
    assert "xyz" not in limited
    assert "y" not in reply(tiny_llm, **options, bad_words=["y"]).text
    with pytest.raises(RequestError, match="no token"):
        reply(tiny_llm, **options, bad_words=list("xyz"))


def test_best_of_returns_the_likeliest(tiny_llm):
    options = {"seed": 3, "logprobs": 0, "max_tokens": 6, "ignore_eos": True}
    every = tiny_llm.generate(PROMPT, SamplingParams(n=20, **options))[0].outputs
    best = tiny_llm.generate(PROMPT, SamplingParams(n=2, best_of=20, **options))[0].outputs
    assert len({tuple(output.token_ids) for output in every}) == 20
    every.sort(key=lambda output: -output.cumulative_logprob)
    assert [output.token_ids for output in best] == [output.token_ids for output in every[:2]]


def test_logprobs_are_the_model_s_own(tiny_llm, first_logprobs):
    output = reply(tiny_llm, logprobs=5, temperature=3, logit_bias={7: 100})
    order = np.argsort(-first_logprobs).tolist()
    assert list(output.logprobs[0]) == [7, *order[:5]]
    for token, entry in output.logprobs[0].items():
        assert entry.logprob == pytest.approx(first_logprobs[token], abs=1e-5)
        assert entry.rank == order.index(token) + 1


def test_padding_ids_are_never_sampled_or_listed(tiny_llm, tiny_folder):
    assert len(load_file(tiny_folder / "model.safetensors")["lm_head.weight"]) > tiny.VOCABULARY
    output = reply(tiny_llm, temperature=1.2, max_tokens=200, logprobs=20, seed=0)
    assert max(token for table in output.logprobs for token in table) < tiny.VOCABULARY
    assert reply(tiny_llm, output.token_ids).finish_reason == "length"


def test_truncation_keeps_the_end(tiny_llm):
    long = tiny.prompt(400)
    result = tiny_llm.generate(long, SamplingParams(truncate_prompt_tokens=10))[0]
    assert result.prompt_token_ids == long[-10:]
    fitted = tiny_llm.generate("ab " * 10**6, SamplingParams(truncate_prompt_tokens=-1))[0]
    assert len(fitted.prompt_token_ids) == 256 - 16


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"n": 0},
        {"n": 1.5},
        {"best_of": 1, "n": 2},
        {"min_tokens": 99},
        {"logprobs": 21},
        {"stop": [1]},
        {"logit_bias": {300: 1}},
        {"stop_token_ids": [-1]},
    ],
)
def test_a_bad_value_names_its_option(tiny_llm, options):
    with pytest.raises(RequestError, match=next(iter(options))):
        reply(tiny_llm, **options)


def test_a_mixed_batch_gives_each_its_own_reply_and_launches_only_its_rows(tiny_llm, monkeypatch):
    kinds = [
        {"temperature": 0},
        {"top_k": 5},
        {"top_p": 0.7, "logprobs": 2},
        {"top_k": 100, "repetition_penalty": 1.5},
        {"temperature": 0, "allowed_token_ids": [4, 5, 6]},
        {"frequency_penalty": 2, "allowed_token_ids": [4, 5, 6], "logprobs": 1},
    ]
    params = [SamplingParams(seed=1, max_tokens=8, ignore_eos=True, **kind) for kind in kinds]
    alone = [tiny_llm.generate([7], each)[0].outputs[0] for each in params]
    most_rows, launch = Counter(), SamplerLauncher._launch

    def counting_rows(launcher, stage, words, chosen, **inputs):
        most_rows[stage] = max(most_rows[stage], len(chosen))
        return launch(launcher, stage, words, chosen, **inputs)

    monkeypatch.setattr(SamplerLauncher, "_launch", counting_rows)
    for result, expected in zip(tiny_llm.generate([[7]] * 6, params), alone, strict=True):
        assert result.outputs[0].token_ids == expected.token_ids
        assert result.outputs[0].cumulative_logprob == pytest.approx(
            expected.cumulative_logprob, abs=1e-4
        )
    draws = dict(zip(Variant, [2, 2, 1, 1], strict=True))
    assert most_rows == {
        "head": 6,
        "penalize": 2,
        "mask": 2,
        LogprobsStage(20, truncates=False): 2,
        **draws,
    }
