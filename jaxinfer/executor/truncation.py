"""Top-k and top-p as a floor on each row's weights, found without sorting the vocabulary.

Weights are [rows, this device's slice of the vocabulary], from 0 to 1, and a row's largest is 1.
A floor is [rows, 1]: the least weight that is kept, so tokens that tie are kept together.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.executor.sampling_inputs import SHORTLIST
from jaxinfer.model.sharding import AXIS, VOCAB_BLOCK, all_gather, row_sums, sum_over_devices

WEIGHT_BITS = 30  # of a float32 from 0 to 1
UNROLLED_DIGIT_BITS = 3  # a pass costs a GPU its read, not its seven comparisons


def largest(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Each row's `count` largest values, best first, and their token ids.

    They lie in the `count` blocks with the largest maxima, so only those are sorted.
    """
    blocks = values.reshape(len(values), -1, VOCAB_BLOCK)
    _, best = jax.lax.top_k(blocks.max(-1), min(count, blocks.shape[1]))
    candidates = blocks[jnp.arange(len(blocks))[:, None], best]
    top, places = jax.lax.top_k(candidates.reshape(len(blocks), -1), min(count, values.shape[1]))
    ids = jnp.take_along_axis(best, places // VOCAB_BLOCK, -1) * VOCAB_BLOCK + places % VOCAB_BLOCK
    if jax.lax.axis_size(AXIS) == 1:
        return top, ids
    ids += jax.lax.axis_index(AXIS) * values.shape[1]
    top, places = jax.lax.top_k(all_gather(top), count)
    return top, jnp.take_along_axis(all_gather(ids), places, -1)


def truncated(weights: jax.Array, floor: jax.Array) -> jax.Array:
    return jnp.where(weights >= floor, weights, 0)


def shortlist_floor(weights: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """For a top_k of up to SHORTLIST, and then top_p. With a top_k of 0, everything is kept."""
    top, _ = largest(weights, SHORTLIST)
    in_top_k = jnp.arange(SHORTLIST) < top_k
    total = row_sums(truncated(weights, jnp.where(in_top_k, top, 1).min(-1, keepdims=True)))
    likelier = jnp.cumsum(top, -1) - top
    is_kept = in_top_k & ((likelier < top_p * total) | (top_p >= 1))
    return jnp.where(top_k > 0, jnp.where(is_kept, top, 1).min(-1, keepdims=True), 0)


def top_k_floor(weights: jax.Array, top_k: jax.Array, unroll: bool) -> jax.Array:
    return _search(weights, jnp.ones_like, top_k, unroll)


def top_p_floor(weights: jax.Array, top_p: jax.Array) -> jax.Array:
    """Always unrolled: where loops are free, the sampler's rejection takes fewer passes."""
    floor = _search(weights, jnp.asarray, top_p * row_sums(weights), unroll=True)
    return jnp.where(top_p < 1, floor, 0)


def _search(
    weights: jax.Array, measure: Callable[[jax.Array], jax.Array], target: jax.Array, unroll: bool
) -> jax.Array:
    """The highest floor at which the `measure` of the kept weights sums to `target` or more.

    Non-negative floats sort as their bit patterns do, so each pass finds one digit of the floor's.
    """
    digit_bits = UNROLLED_DIGIT_BITS if unroll else 1
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def add_digit(index: jax.Array, floor: jax.Array) -> jax.Array:
        unit = 1 << WEIGHT_BITS - (index + 1) * digit_bits
        kept = [
            jnp.where(bits >= floor + digit * unit, measure(weights), 0)
            for digit in range(1, 1 << digit_bits)
        ]
        # One reduction for all the digits, so that the weights are read once.
        sums = jax.lax.reduce(
            kept, [np.float32(0)] * len(kept), lambda a, b: list(map(jnp.add, a, b)), [1]
        )
        is_reached = sum_over_devices(jnp.stack(sums, -1)) >= target
        return floor + is_reached.sum(-1, keepdims=True) * unit

    start = jnp.zeros(target.shape, jnp.int32)
    floor = jax.lax.fori_loop(0, WEIGHT_BITS // digit_bits, add_digit, start, unroll=unroll)
    return jnp.minimum(jax.lax.bitcast_convert_type(floor, jnp.float32), 1)
