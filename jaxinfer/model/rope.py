"""Rotary positions."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer_convert.spec import RopeSpec

Rotation = jax.Array  # [tokens, 1, dims]: the cosines of the pairs' angles, and then their sines


def rotation_at(positions: jax.Array, rope: RopeSpec, max_length: int) -> Rotation:
    """`positions` has one for each token, or one for each of its pairs."""
    by_pair = positions.reshape(len(positions), 1, -1).astype(jnp.float32)
    return rotation_by(by_pair * frequencies(rope, max_length), rope.amplitude)


def rotation_by(angles: jax.Array, amplitude: float = 1.0) -> Rotation:
    # Without the barrier, XLA may recompute the sines in each layer.
    both = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1) * amplitude
    return jax.lax.optimization_barrier(both)


def frequencies(rope: RopeSpec, max_length: int) -> np.ndarray:
    """Radians per position, for each pair of dimensions.

    They depend on the longest sequence allowed, never on the current one, so cached keys stay
    valid. They are rounded to float32 where transformers rounds them, because thousands of
    positions magnify the last bit.
    """
    theta, stretched = rope.theta, max_length > rope.original_context
    if rope.kind == "dynamic" and stretched:
        growth = rope.factor * max_length / rope.original_context - (rope.factor - 1)
        theta *= growth ** (rope.dims / (rope.dims - 2))
    exponents = np.arange(0, rope.dims, 2, dtype=np.float32) / np.float32(rope.dims)
    periods = (np.float32(theta) ** exponents.astype(np.float64)).astype(np.float32)
    plain = 1 / periods
    match rope.kind:
        case "linear":
            return plain / rope.factor
        case "proportional":
            return plain / rope.factor * (np.arange(len(plain)) < rope.turning_pairs)
        case "longrope":
            factors = rope.long_factors if stretched else rope.short_factors
            return 1 / (np.array(factors, np.float32) * periods)
        case "llama3":
            turns = rope.original_context / (2 * math.pi / plain)
            width = rope.fast_turns - rope.slow_turns or 1e-9
            kept = np.clip((turns - rope.slow_turns) / width, 0, 1)
        case "yarn":
            kept = 1 - _yarn_ramp(rope)
        case _:
            return plain
    return (1 - kept) * plain / rope.factor + kept * plain


def _yarn_ramp(rope: RopeSpec) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        return rope.dims / 2 * math.log(rope.original_context / (2 * math.pi * times), rope.theta)

    low, high = pair_that_turns(rope.fast_turns), pair_that_turns(rope.slow_turns)
    if rope.whole_dims:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dims - 1)
    return np.clip((np.arange(rope.dims // 2, dtype=np.float32) - low) / (high - low or 1e-3), 0, 1)
