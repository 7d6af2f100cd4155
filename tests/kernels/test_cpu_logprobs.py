"""The CPU's kernel for logprobs, against SciPy."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxinfer.executor.logprobs import LogprobsStage
from jaxinfer.kernels.cpu import build, sampler


@pytest.mark.parametrize(
    ("usable", "modelled", "count"), [(300, 321, 20), (7, 7, 20), (384, 384, 384)]
)
def test_values_ranks_and_alternatives(usable, modelled, count):
    build.register()
    draw = np.random.default_rng(usable)
    logits = np.round(4 * draw.standard_normal((2, 384), np.float32), 1)  # with ties
    logits[1] = np.where(draw.random(384) < 0.5, logits[0], -np.inf)
    rows = np.int32([[0, 0, 3], [0, 1, 5], [0, 0, -1]])
    words = jax.jit(sampler.logprobs, static_argnums=(2, 3, 4))(
        logits, rows, (usable, modelled), count, True
    )
    records = np.asarray(words).view(LogprobsStage(count, False).record)[:2, 0]
    expected = log_softmax(logits[0, :modelled].astype(float))
    for (_, listed, token), record in zip(rows, records, strict=False):
        assert record["value"] == pytest.approx(expected[token], abs=1e-5)
        assert record["rank"] == 1 + (logits[0, :usable] > logits[0, token]).sum()
        best = np.argsort(-logits[listed, :usable], kind="stable")[:count]
        best = best[logits[listed, best] > -np.inf]
        assert record["top_ids"][: len(best)].tolist() == best.tolist()
        np.testing.assert_allclose(record["top"][: len(best)], expected[best], atol=1e-5)
        assert (record["top"][len(best) :] == -np.inf).all()
