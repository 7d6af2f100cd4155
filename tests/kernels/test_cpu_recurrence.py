"""The C++ recurrences against the plain token-by-token ones."""

import numpy as np
import pytest

from jaxinfer.kernels.cpu import build
from jaxinfer.kernels.cpu.recurrence import CpuRecurrence
from jaxinfer.kernels.recurrence import ConvShape, DeltaShape, MambaShape
from jaxinfer.kernels.recurrence_check import random_inputs, random_weights
from recurrence_oracle import assert_matches, ragged_recurrence

DELTA = DeltaShape(key_heads=2, value_heads=6, key_dim=13, value_dim=40, width=4)
SHAPES = [
    ConvShape(channels=1031, width=3),
    DELTA,
    MambaShape(groups=2, heads=4, state_size=16, head_dim=64, width=2, dt_limit=(0.05, 0.4)),
]


@pytest.fixture(autouse=True)
def registered():
    build.register()


@pytest.mark.parametrize("shape", SHAPES, ids=["conv", "delta", "mamba"])
def test_ragged_steps_match_the_plain_recurrence(shape):
    assert_matches(CpuRecurrence(), shape)


def test_the_bits_do_not_depend_on_the_chunking():
    draw = np.random.default_rng(0)
    weights, inputs = random_weights(DELTA, draw), random_inputs(DELTA, 90, draw)
    first, second = (
        ragged_recurrence(CpuRecurrence(), DELTA, weights, [inputs], seed=seed)[0]
        for seed in (1, 2)
    )
    np.testing.assert_array_equal(first, second)
