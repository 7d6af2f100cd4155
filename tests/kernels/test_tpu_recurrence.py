"""The TPU's recurrences without a TPU: in Pallas's interpreter, and lowered to Mosaic."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_interpreter
from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.recurrence import ConvShape, DeltaShape, MambaShape
from jaxinfer.kernels.recurrence_check import operation, random_inputs, random_weights
from recurrence_oracle import assert_matches

pytestmark = pytest.mark.accelerators

DELTA = DeltaShape(key_heads=2, value_heads=4, key_dim=128, value_dim=128, width=4)
MAMBA = MambaShape(groups=2, heads=6, state_size=128, head_dim=24, width=4)
QWEN = DeltaShape(key_heads=4, value_heads=12, key_dim=128, value_dim=128, width=4)
NEMOTRON = MambaShape(groups=2, heads=24, state_size=128, head_dim=80, width=4)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def tpu_kernels(generation, precision="highest"):
    from jaxinfer.kernels.tpu.recurrence import TpuRecurrence

    return TpuRecurrence(precision, generation=generation)


@pytest.mark.parametrize(
    ("generation", "shape", "bucket"),
    [
        (6, MambaShape(groups=1, heads=2, state_size=128, head_dim=8, width=2), 3),
        slow(6, MAMBA, 12),
        slow(6, DELTA, 12),
        slow(5, DELTA, 12),
        slow(5, ConvShape(channels=200, width=3), 20),
        slow(6, MAMBA, 1),
    ],
)
def test_ragged_steps_match_the_plain_recurrence(generation, shape, bucket, monkeypatch):
    # So that a state has several blocks.
    monkeypatch.setattr("jaxinfer.kernels.tpu.recurrence_kernel.BLOCK_BYTES", 40_000)
    sizes = {"bucket": bucket, "max_sequences": min(bucket, 4)}
    with tpu_interpreter.interpreted(generation, monkeypatch):
        assert_matches(tpu_kernels(generation), shape, lengths=(2, bucket + 4), **sizes)


def test_the_fused_delta_rule_means_what_ours_does(monkeypatch):
    """With tokamax's reference in place of its kernel."""
    import tokamax
    from tokamax._src.ops.causal_conv1d_gated_delta_rule import base

    def reference(conv_state, recurrent_state, state_indices, seq_lens, **arguments):
        """Unlike the kernel, it writes the rows of unused sequences, so they get a spare one."""
        (tails, matrices), y = base.CausalConv1dGatedDeltaRule()(
            conv_state=jnp.concat([conv_state, conv_state[:1]])[:, :, 0],
            recurrent_state=jnp.concat([recurrent_state, recurrent_state[:1]]),
            state_indices=jnp.where(seq_lens > 0, state_indices, len(conv_state)),
            seq_lens=seq_lens,
            **arguments,
        )
        return (tails[:-1, :, None], matrices[:-1]), y

    monkeypatch.setattr(tokamax.ops.tpu, "CausalConv1dGatedDeltaRule", lambda: reference)
    assert_matches(tpu_kernels(6), DELTA, lengths=(2, 5, 30), bucket=12, max_sequences=4)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (ConvShape(128, width=1), "convolution .* not 1"),
        (DeltaShape(2, 2, key_dim=128, value_dim=64, width=4), "not 128 x 64"),
        (MambaShape(2, 2, state_size=128, head_dim=20, width=4), "not 20 x 128"),
    ],
)
def test_refusals(shape, reason):
    assert re.search(reason, tpu_kernels(6).unsupported(shape))


@pytest.mark.parametrize(
    ("generation", "shape", "tokens", "precision"),
    [
        (5, QWEN, 16, "high"),
        slow(6, QWEN, 256, "high"),
        slow(7, QWEN, 16, "highest"),
        slow(6, NEMOTRON, 256, "high"),
        slow(5, NEMOTRON, 1, "highest"),
    ],
)
def test_the_kernels_lower_and_take_the_state_as_it_is(generation, shape, tokens, precision):
    """Mosaic's own compiler is in libtpu, so this stops before it."""
    kernels, draw = tpu_kernels(generation, precision), np.random.default_rng(0)
    state = [jax.ShapeDtypeStruct((9999, *s), np.float32) for s in kernels.state_shapes(shape)]
    metadata = StateMetadata(np.int32(0), *np.zeros((3, min(tokens, 64)), np.int32))
    arguments = *random_inputs(shape, tokens, draw), random_weights(shape, draw), state, metadata
    with tpu_interpreter.described_chip(generation):
        traced = jax.jit(operation(kernels, shape)).trace(*arguments)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    calls = [line for line in text.splitlines() if "@tpu_custom_call" in line]
    assert len(calls) == 2
    assert all("output_operand_alias" in call for call in calls)
    # No reshape or transposition makes another shape of either array.
    shapes = {"x".join(map(str, array.shape)) for array in state}
    assert set(re.findall(r"<(9999x[\dx]+)xf32>", text)) == shapes
