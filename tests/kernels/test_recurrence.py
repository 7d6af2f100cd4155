"""The portable recurrences, and the check of a tuned one against them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.errors import StartupError
from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.recurrence import ConvShape, DeltaShape, MambaShape
from jaxinfer.kernels.recurrence_check import (
    operation,
    random_inputs,
    random_weights,
)
from jaxinfer.kernels.self_check import check_recurrence
from jaxinfer.kernels.xla.recurrence import XlaRecurrence
from recurrence_oracle import assert_matches, plain_recurrence, ragged_recurrence

CONV = ConvShape(channels=20, width=3)
DELTA = DeltaShape(key_heads=2, value_heads=6, key_dim=16, value_dim=8, width=4)
MAMBA = MambaShape(groups=2, heads=4, state_size=16, head_dim=8, width=4, dt_limit=(0.05, 0.4))
each_shape = pytest.mark.parametrize("shape", [CONV, DELTA, MAMBA], ids=["conv", "delta", "mamba"])


@each_shape
def test_ragged_steps_match_the_plain_recurrence(shape):
    assert_matches(XlaRecurrence(), shape)


@pytest.mark.slow
@each_shape
@pytest.mark.parametrize(("bucket", "on_cpu"), [(1, False), (2, True), (24, False), (300, True)])
def test_every_size_of_bucket_matches(shape, bucket, on_cpu):
    backend = XlaRecurrence(on_cpu=on_cpu)
    assert_matches(backend, shape, seed=bucket, bucket=bucket, max_sequences=min(bucket, 8))


@pytest.mark.slow
def test_a_repeated_token_keeps_the_delta_rule_accurate():
    """Equal keys that overwrite each other and never decay are the hardest system to solve."""
    draw = np.random.default_rng(0)
    weights = random_weights(DELTA, draw)
    qkv, b, a = (array.repeat(200, 0) for array in random_inputs(DELTA, 1, draw))
    inputs = [qkv, b + 8, a - 20]
    [result] = ragged_recurrence(XlaRecurrence(), DELTA, weights, [inputs], seed=1)
    np.testing.assert_allclose(result, plain_recurrence(DELTA, weights, inputs), atol=1e-5)


@each_shape
@pytest.mark.parametrize("tokens", [1, pytest.param(128, marks=pytest.mark.slow)])
def test_layers_that_share_a_pool_do_not_copy_it(shape, tokens):
    backend, draw = XlaRecurrence(on_cpu=True), np.random.default_rng(0)
    pool = [jax.ShapeDtypeStruct((10**5, *s), jnp.float32) for s in backend.state_shapes(shape)]
    metadata = StateMetadata(np.int32(0), *np.zeros((3, min(tokens, 8)), np.int32))

    def two_layers(state, inputs, weights, metadata):
        first, state = operation(backend, shape)(*inputs, weights, state, metadata)
        later = metadata._replace(rows=metadata.rows + 1)
        inputs = [array + first.mean() for array in inputs]
        return operation(backend, shape)(*inputs, weights, state, later)

    arguments = pool, random_inputs(shape, tokens, draw), random_weights(shape, draw), metadata
    program = jax.jit(two_layers, donate_argnums=0).lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < pool[0].size


class Forgetful(XlaRecurrence):
    def scan(self, operands, matrices, metadata, transposed):
        y, _ = super().scan(operands, matrices, metadata, transposed)
        return y, jnp.zeros_like(matrices)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [MAMBA, DELTA])
def test_the_self_check_refuses_a_kernel_that_loses_its_state(shape):
    arguments = XlaRecurrence(), shape, "bfloat16", jax.devices()[0]
    check_recurrence(XlaRecurrence(on_cpu=True), *arguments)
    with pytest.raises(StartupError, match="recurrence differs from the reference"):
        check_recurrence(Forgetful(), *arguments)
