"""A token's logprob, its rank and its likeliest alternatives, on the device.

Sums and exponentials go through the RowBackend, so that no row's bits depend on the others.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.executor import truncation
from jaxinfer.executor.sampler import Rows, Vocabulary, first_ids, from_any_device, row_maxima
from jaxinfer.executor.sampling_inputs import GREEDY_BELOW
from jaxinfer.kernels.rows import RowBackend
from jaxinfer.model.sharding import row_sums, sum_over_devices


class LogprobsStage(NamedTuple):
    """One of the programs. The host gives each row the cheapest that serves it."""

    alternatives: int
    truncates: bool  # whether it follows top_k and top_p

    @property
    def record(self) -> np.dtype:
        """A row of its result."""
        count = (self.alternatives,)
        return np.dtype(
            [("value", "f4"), ("rank", "i4"), ("top_ids", "i4", count), ("top", "f4", count)]
        )


def records(
    logits: jax.Array,
    tokens: jax.Array,
    vocabulary: Vocabulary,
    backend: RowBackend,
    alternatives: int,
    is_normalized: bool = True,
    listed: jax.Array | None = None,
) -> jax.Array:
    """A `LogprobsStage.record` for each row, as int32 words.

    The alternatives come from `listed`, if given: the logits, with some of them masked.
    """
    logits, usable = first_ids(logits, vocabulary.modelled), first_ids(logits, vocabulary.usable)
    own = from_any_device(logits, tokens)[:, None]
    top, top_ids = truncation.largest(
        usable if listed is None else first_ids(listed, vocabulary.usable), alternatives
    )
    rank = 1 + row_sums(usable > own)
    if is_normalized:
        largest = row_maxima(logits)
        total = _sums(backend.apply("exp", logits - largest), backend)
        normalizer = largest + backend.apply("log", total)
        own, top = own - normalizer, top - normalizer
    fields = own, rank, top_ids, top
    return jnp.concatenate([jax.lax.bitcast_convert_type(f, jnp.int32) for f in fields], -1)


def processed(
    logits: jax.Array,
    tokens: jax.Array,
    rows: Rows,
    vocabulary: Vocabulary,
    backend: RowBackend,
    truncates: bool,
    unroll: bool,
) -> jax.Array:
    """The logits from which each token was drawn, given them with their penalties and masks.

    As in vLLM, a prompt's stay as they are, and a greedy row has no temperature or truncation.
    """
    is_prompt = rows["target"] >= 0
    is_random = ~is_prompt & (rows["temperature"] >= GREEDY_BELOW)
    logits = jnp.where(is_prompt, logits, first_ids(logits, vocabulary.usable))
    # The barrier keeps XLA from fusing the division into a later sum, by bucket.
    logits = jax.lax.optimization_barrier(logits / jnp.where(is_random, rows["temperature"], 1))
    weights = jax.lax.optimization_barrier(backend.apply("exp", logits - row_maxima(logits)))
    floor = rows["min_p"]
    if truncates:
        top_k = truncation.top_k_floor(weights, rows["top_k"], unroll)
        floor = jnp.maximum(floor, jnp.where(rows["top_k"] > 0, top_k, 0))
        top_p = _top_p_floor(truncation.truncated(weights, floor), rows["top_p"], backend, unroll)
        floor = jnp.maximum(floor, top_p)
    # The draw rounds its sums in another way, and the token that it chose was not cut.
    floor = jnp.minimum(floor, from_any_device(weights, tokens)[:, None])
    return jnp.where(is_random & (weights < floor), -jnp.inf, logits)


def _top_p_floor(
    weights: jax.Array, top_p: jax.Array, backend: RowBackend, unroll: bool
) -> jax.Array:
    """As `truncation.top_p_floor`: each pass finds one bit of the floor."""
    nucleus = top_p * _sums(weights, backend)

    def add_bit(index: jax.Array, floor: jax.Array) -> jax.Array:
        higher = floor | 1 << truncation.WEIGHT_BITS - 1 - index
        kept = truncation.truncated(weights, jax.lax.bitcast_convert_type(higher, jnp.float32))
        return jnp.where(_sums(kept, backend) >= nucleus, higher, floor)

    start = jnp.zeros(top_p.shape, jnp.int32)
    bits = jax.lax.fori_loop(0, truncation.WEIGHT_BITS, add_bit, start, unroll=unroll)
    return jnp.where(top_p < 1, jax.lax.bitcast_convert_type(bits, jnp.float32), 0)


def _sums(values: jax.Array, backend: RowBackend) -> jax.Array:
    return sum_over_devices(backend.sums(values))
