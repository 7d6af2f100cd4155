"""The sampler alone, on a vocabulary of real size, against its definition in NumPy."""

import functools

import jax
import numpy as np
import pytest

from jaxinfer import SamplingParams
from jaxinfer.executor import logprobs, sampler
from jaxinfer.executor.sampling_inputs import SHORTLIST, PenaltyState, Variant, settings_row
from jaxinfer.executor.truncation import shortlist_floor, top_k_floor, top_p_floor, truncated
from jaxinfer.kernels.cpu import build
from jaxinfer.kernels.cpu import sampler as cpu_sampler
from jaxinfer.kernels.rows import RowBackend
from jaxinfer.model.sharding import AXIS, VOCAB_BLOCK

# Even on each of two devices, there are more blocks than top-k's shortlist looks at.
VOCAB, ROWS = 400 * VOCAB_BLOCK, 250


def on_devices(function, devices, *specs):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], AXIS)
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)
    )


@functools.cache
def program(devices, variant, unroll, has_penalties, wants_logprobs):
    def sample(logits, words, penalties):
        rows = sampler.unpack_rows(words)
        logits = jax.numpy.broadcast_to(logits, (ROWS, len(logits)))
        adjusted = sampler.penalized(logits, rows, penalties) if has_penalties else logits
        tokens = sampler.drawing(Variant(variant), unroll)[1](adjusted, rows)
        vocabulary = sampler.Vocabulary(VOCAB, VOCAB)
        scores = wants_logprobs and logprobs.records(logits, tokens, vocabulary, RowBackend(), 20)
        return tokens, scores if wants_logprobs else None

    penalties = PenaltyState(jax.P(None, AXIS), jax.P(), jax.P())
    return on_devices(sample, devices, jax.P(AXIS), jax.P(), penalties)


def results(logits, params, devices=1, prompt=(), reply=(), seed=0, unroll=False):
    """The tokens, and their logprobs if they were asked for."""
    rows = np.stack([settings_row(params, seed, choice, VOCAB) for choice in range(ROWS)])
    state = PenaltyState.of(params, list(prompt), list(reply), VOCAB)
    arguments = rows.view(np.int32).reshape(ROWS, -1), jax.tree.map(lambda a: a[None], state)
    variant, *flags = rows[["variant", "has_penalties", "wants_logprobs"]][0].item()
    sample = program(devices, variant, unroll, *flags)
    return jax.tree.map(np.asarray, sample(np.float32(logits), *arguments))


def scattered():
    """The likeliest 150 tokens are about equally likely, and each has a block to itself."""
    draw = np.random.RandomState(0)
    logits = draw.randn(VOCAB)
    blocks = draw.permutation(VOCAB // VOCAB_BLOCK)[:150]
    logits[blocks * VOCAB_BLOCK + draw.randint(VOCAB_BLOCK, size=150)] = np.linspace(7, 6.5, 150)
    return logits


def clustered():
    """They are all in two blocks."""
    logits = np.random.RandomState(1).randn(VOCAB)
    logits[-150:] = np.linspace(6.5, 7, 150)
    return logits


@pytest.mark.parametrize(
    ("logits", "options", "devices", "unroll"),
    [
        (scattered, {}, 1, False),
        (scattered, {"top_k": SHORTLIST}, 1, False),
        (scattered, {"top_k": SHORTLIST + 1}, 1, False),
        (clustered, {"top_k": 40}, 1, False),
        (scattered, {"top_p": 0.3}, 1, False),
        (scattered, {"top_k": 60, "top_p": 0.7, "min_p": 0.1, "temperature": 0.7}, 2, False),
        (clustered, {"top_k": 100, "top_p": 0.8}, 2, False),
        (scattered, {"top_k": 60, "top_p": 0.7}, 1, True),
        (scattered, {"top_p": 0.3}, 1, True),
        pytest.param(scattered, {"top_k": 100, "top_p": 0.8}, 2, True, marks=pytest.mark.slow),
    ],
)
def test_samples_follow_the_distribution(logits, options, devices, unroll):
    logits, params = logits(), SamplingParams(**options)
    order = np.argsort(-logits)
    weights = np.exp(logits[order] / params.temperature)
    weights[weights < params.min_p * weights[0]] = 0
    weights[params.top_k or VOCAB :] = 0
    weights[np.cumsum(weights) - weights >= params.top_p * weights.sum()] = 0
    draws = [results(logits, params, devices, seed=seed, unroll=unroll)[0] for seed in range(5)]
    drawn = np.concatenate(draws)
    counts, shares = np.bincount(drawn, minlength=VOCAB)[order], weights / weights.sum()
    assert not counts[weights == 0].any()
    assert counts[shares > 0.007].all()  # so the last token of the top k is not cut off
    distance = np.abs(np.cumsum(counts / len(drawn) - shares)).max()
    assert distance < 1.95 / len(drawn) ** 0.5  # Kolmogorov-Smirnov, at one in a thousand


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("method", ["shortlist", "search"])
def test_the_loop_free_floors_keep_what_a_sort_keeps(method, devices):
    """Flat and peaked rows, many ties, and fewer tokens than top_k."""
    draw, rows = np.random.RandomState(0), 48
    logits = draw.randn(rows, 160 * VOCAB_BLOCK) * draw.choice([0, 0.1, 3, 40], (rows, 1))
    logits[::3] = logits[::3].round()
    weights = np.float32(np.exp(logits - logits.max(1, keepdims=True)))
    weights[weights < draw.choice([1e-30, 0.5], (rows, 1))] = 0
    sizes = [2, 20, SHORTLIST] if method == "shortlist" else [65, 900, 20000]
    top_k = draw.choice(sizes, (rows, 1)).astype(np.int32)
    top_p = draw.choice([1e-40, 0.013, 0.53, 0.97, 1], (rows, 1)).astype(np.float32)

    def search(weights, top_k, top_p):
        floor = top_k_floor(weights, top_k, unroll=True)
        return jax.numpy.maximum(floor, top_p_floor(truncated(weights, floor), top_p))

    find = shortlist_floor if method == "shortlist" else search
    floors = on_devices(find, devices, jax.P(None, AXIS), jax.P(), jax.P())(weights, top_k, top_p)
    for row, (k,), (p,), floor in zip(weights, top_k, top_p, np.asarray(floors), strict=True):
        ranked = np.sort(row[row > 0])[::-1].astype(float)
        ranked = ranked[ranked >= ranked[:k][-1]]
        least = ranked[(np.cumsum(ranked) - ranked < p * ranked.sum()) | (p == 1)][-1]
        assert np.sum((row >= floor) & (row > 0)) == np.sum(row >= least)


@pytest.mark.parametrize("devices", [1, 2])
def test_logprobs_are_those_of_a_softmax(devices):
    logits = scattered()
    exact, order = logits - np.log(np.exp(logits).sum()), np.argsort(-logits)
    tokens, words = results(logits, SamplingParams(logprobs=20), devices)
    found = words.view(logprobs.LogprobsStage(20, False).record).ravel()
    np.testing.assert_allclose(found["value"], exact[tokens], atol=1e-4)
    np.testing.assert_array_equal(order[found["rank"] - 1], tokens)
    np.testing.assert_array_equal(found["top_ids"][0], order[:20])


@pytest.mark.parametrize(("seen", "penalized"), [(3.0, 2.0), (-3.0, -4.5)])
@pytest.mark.parametrize("where", ["prompt", "reply"])
def test_the_repetition_penalty_divides_positive_logits_and_multiplies_others(
    seen, penalized, where
):
    logits, params = np.full(VOCAB, -50.0), SamplingParams(temperature=0, repetition_penalty=1.5)
    for margin, winner in [(0.001, 9), (-0.001, 30_000)]:
        logits[[30_000, 9]] = seen, penalized + margin
        assert results(logits, params, **{where: [30_000] * 3})[0][0] == winner


@pytest.mark.parametrize("logits", [scattered, clustered])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {},
        {"top_p": 0.3},
        {"top_k": 40, "top_p": 0.7, "min_p": 0.7, "temperature": 0.7},
        {"top_k": 500},
    ],
)
def test_the_cpu_kernel_draws_the_same_tokens(logits, options):
    build.register()
    params, values, usable = SamplingParams(**options), np.float32(logits()), VOCAB - 70
    rows = np.stack([settings_row(params, 2**40 + 5, choice, VOCAB) for choice in range(ROWS)])
    rows["position"], rows["source"] = np.arange(1, ROWS + 1), 1
    fields = sampler.unpack_rows(rows.view(np.int32).reshape(ROWS, -1))
    ours = cpu_sampler.draw(np.stack([-values, values]), fields, usable, not params.temperature)
    values[usable:] = -np.inf
    words = rows.view(np.int32).reshape(ROWS, -1)
    sample = program(1, rows["variant"][0], False, 0, 0)
    expected, _ = sample(values, words, PenaltyState(*[None] * 3))
    assert (ours == expected).mean() > 0.99  # the others are ties, which rounding decides


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_the_cpu_kernel_ends_on_logits_that_are_not_finite(value):
    build.register()
    settings = [{}, {"top_p": 0.5}, {"top_k": 5}]
    rows = np.stack([settings_row(SamplingParams(**each), 0, 0, VOCAB) for each in settings])
    rows["position"] = 1
    fields = sampler.unpack_rows(rows.view(np.int32).reshape(len(rows), -1))
    for is_greedy in (False, True):
        tokens = cpu_sampler.draw(np.full((1, 384), value, np.float32), fields, 300, is_greedy)
        assert set(tokens.tolist()) <= set(range(300))
