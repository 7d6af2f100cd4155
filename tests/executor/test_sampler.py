"""The sampler alone, on a vocabulary of real size, against its definition in NumPy."""

import functools

import jax
import numpy as np
import pytest

from jaxinfer import SamplingParams
from jaxinfer.executor import sampler
from jaxinfer.executor.sampling_inputs import PenaltyState, settings_row
from jaxinfer.model.sharding import AXIS, VOCAB_BLOCK
from jaxinfer.scheduling.plan import SAMPLE

# Even on each of two devices, there are more blocks than top-k's shortcut looks at.
VOCAB, ROWS = 4 * (sampler.BEST_BLOCKS + 35) * VOCAB_BLOCK, 250


@functools.cache
def program(devices):
    def sample(logits, words, penalties):
        logits = jax.numpy.broadcast_to(logits, (ROWS, len(logits)))
        masks, vocabulary = np.zeros((ROWS, VOCAB // 8), np.uint8), sampler.Vocabulary(VOCAB, VOCAB)
        return sampler.sample(logits, sampler.unpack_rows(words), masks, penalties, vocabulary)

    mesh = jax.sharding.Mesh(jax.devices()[:devices], AXIS)
    specs = jax.P(AXIS), jax.P(), PenaltyState(jax.P(None, AXIS), jax.P(), jax.P())
    return jax.jit(
        jax.shard_map(sample, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)
    )


def results(logits, params, devices=1, prompt=(), reply=(), seed=0):
    rows = np.stack([settings_row(params, seed, choice, VOCAB) for choice in range(ROWS)])
    rows["position"], rows["target"] = 1, SAMPLE
    state = PenaltyState.of(params, list(prompt), list(reply), VOCAB)
    arguments = rows.view(np.int32).reshape(ROWS, -1), jax.tree.map(lambda a: a[None], state)
    return np.asarray(program(devices)(np.float32(logits), *arguments)).view(sampler.RESULT).ravel()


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
    ("logits", "options", "devices"),
    [
        (scattered, {}, 1),
        (scattered, {"top_k": 40}, 1),
        (scattered, {"top_k": sampler.BEST_BLOCKS - 1}, 1),
        (scattered, {"top_k": sampler.BEST_BLOCKS + 1}, 1),
        (clustered, {"top_k": 40}, 1),
        (scattered, {"top_p": 0.3}, 1),
        (scattered, {"top_k": 60, "top_p": 0.7, "min_p": 0.1, "temperature": 0.7}, 2),
        (clustered, {"top_k": 100}, 2),
    ],
)
def test_samples_follow_the_distribution(logits, options, devices):
    logits, params = logits(), SamplingParams(**options)
    order = np.argsort(-logits)
    weights = np.exp(logits[order] / params.temperature)
    weights[weights < params.min_p * weights[0]] = 0
    weights[params.top_k or VOCAB :] = 0
    weights[np.cumsum(weights) - weights >= params.top_p * weights.sum()] = 0
    drawn = np.concatenate([results(logits, params, devices, seed=s)["token"] for s in range(5)])
    counts, shares = np.bincount(drawn, minlength=VOCAB)[order], weights / weights.sum()
    assert not counts[weights == 0].any()
    assert counts[shares > 0.007].all()  # so the last token of the top k is not cut off
    distance = np.abs(np.cumsum(counts / len(drawn) - shares)).max()
    assert distance < 1.95 / len(drawn) ** 0.5  # Kolmogorov-Smirnov, at one in a thousand


@pytest.mark.parametrize("devices", [1, 2])
def test_logprobs_are_those_of_a_softmax(devices):
    logits = scattered()
    exact, order = logits - np.log(np.exp(logits).sum()), np.argsort(-logits)
    found = results(logits, SamplingParams(logprobs=20), devices)
    np.testing.assert_allclose(found["logprob"], exact[found["token"]], atol=1e-4)
    np.testing.assert_array_equal(order[found["rank"] - 1], found["token"])
    np.testing.assert_array_equal(found["top_ids"][0], order[:20])


@pytest.mark.parametrize(("seen", "penalized"), [(3.0, 2.0), (-3.0, -4.5)])
@pytest.mark.parametrize("where", ["prompt", "reply"])
def test_the_repetition_penalty_divides_positive_logits_and_multiplies_others(
    seen, penalized, where
):
    logits, params = np.full(VOCAB, -50.0), SamplingParams(temperature=0, repetition_penalty=1.5)
    for margin, winner in [(0.001, 9), (-0.001, 30_000)]:
        logits[[30_000, 9]] = seen, penalized + margin
        assert results(logits, params, **{where: [30_000] * 3})["token"][0] == winner
