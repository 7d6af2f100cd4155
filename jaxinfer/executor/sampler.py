"""The stages that choose and score tokens on the device, in float32.

Each device works on its own slice of the vocabulary. Only sums and a few candidates are exchanged.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.config.sampling_params import MAX_TOP_LOGPROBS
from jaxinfer.executor import truncation
from jaxinfer.executor.sampling_inputs import MAX_COUNT, ROW, SHORTLIST, PenaltyState, Variant
from jaxinfer.executor.truncation import truncated
from jaxinfer.kernels.rows import RowBackend
from jaxinfer.model.sharding import (
    AXIS,
    VOCAB_BLOCK,
    all_gather,
    max_over_devices,
    own_index,
    own_slice,
    row_sums,
    sum_over_devices,
)

Rows = dict[str, jax.Array]  # the fields of ROW, each [rows, its words]

LOGPROBS = np.dtype(
    [
        ("logprob", "f4"),
        ("rank", "i4"),
        ("top_ids", "i4", MAX_TOP_LOGPROBS),
        ("top_logprobs", "f4", MAX_TOP_LOGPROBS),
    ]
)


class Vocabulary(NamedTuple):
    usable: int  # ids that the tokenizer knows; no other is chosen or listed
    modelled: int  # ids that the model spreads its probability over


def unpack_rows(words: jax.Array) -> Rows:
    rows, column = {}, 0
    for name in ROW.names or ():
        own = words[:, column : (column := column + ROW[name].itemsize // 4)]
        rows[name] = jax.lax.bitcast_convert_type(own, ROW[name].base)
    return rows


def first_ids(logits: jax.Array, count: int, fill: float = -np.inf) -> jax.Array:
    """The logits of the token ids below `count`, and `fill` for the others."""
    ids = jax.lax.axis_index(AXIS) * logits.shape[1] + jnp.arange(logits.shape[1])
    return jnp.where(ids < count, logits, fill)


def are_finite(logits: jax.Array, vocabulary: Vocabulary) -> jax.Array:
    return jnp.isfinite(row_sums(first_ids(logits, vocabulary.modelled, fill=0)))[:, 0]


def penalized(logits: jax.Array, rows: Rows, penalties: PenaltyState) -> jax.Array:
    counts, bias_ids, biases = (table[rows["slot"][:, 0]] for table in penalties)
    every_row, width = jnp.arange(len(logits))[:, None], logits.shape[1]
    counts = counts.astype(jnp.int32)
    counts = counts.at[every_row, own_index(rows["drafts"], width)].add(2, mode="drop")
    logits = logits.at[every_row, own_index(bias_ids, width)].add(biases, mode="drop")
    penalty = jnp.where(counts > 0, rows["repetition_penalty"], 1)
    logits = jnp.where(logits > 0, logits / penalty, logits * penalty)
    in_reply = (counts >> 1).astype(jnp.float32)
    return logits - rows["frequency_penalty"] * in_reply - rows["presence_penalty"] * (in_reply > 0)


def count_tokens(
    penalties: PenaltyState, slots: jax.Array, tokens: jax.Array, times: Any = 1
) -> PenaltyState:
    """Add tokens to their slots' counts. A slot that is out of range is skipped."""
    tokens = own_index(tokens, penalties.counts.shape[1])
    before = penalties.counts[slots, tokens]
    count = jnp.minimum((before >> 1).astype(jnp.int32) + times, MAX_COUNT)
    after = count.astype(before.dtype) << 1 | before & 1
    return PenaltyState(penalties.counts.at[slots, tokens].set(after, mode="drop"), *penalties[1:])


def masked(logits: jax.Array, masks: jax.Array) -> jax.Array:
    return jnp.where(jnp.unpackbits(own_slice(masks), axis=-1, bitorder="little"), -jnp.inf, logits)


def draw_greedy(logits: jax.Array, rows: Rows) -> jax.Array:
    blocks = _blocks(logits)
    block = jnp.argmax(all_gather(blocks.max(-1)), -1)
    return block * VOCAB_BLOCK + jnp.argmax(_from_any_device(blocks, block), -1)


def draw_unrolled(variant: Variant, logits: jax.Array, rows: Rows) -> jax.Array:
    """For one random variant, with no loop or branch."""
    weights = _weights(logits, rows)
    if variant == Variant.LONG_TOP_K:
        weights = truncated(weights, truncation.top_k_floor(weights, rows["top_k"], unroll=True))
    if variant == Variant.SHORTLIST:
        floor = truncation.shortlist_floor(weights, rows["top_k"], rows["top_p"])
    else:
        floor = truncation.top_p_floor(weights, rows["top_p"])
    blocks, zero = _blocks(truncated(weights, floor)), jnp.zeros_like(floor)
    return _draw_above(blocks, zero, _block_masses(blocks, zero), rows, attempt=jnp.uint32(0))[0]


def draw_looping(logits: jax.Array, rows: Rows) -> jax.Array:
    """For any one random variant. Where loops are free, it runs and compiles faster."""
    weights, top_k = _weights(logits, rows), rows["top_k"]
    floor = jax.lax.switch(
        jnp.int32(top_k.max() > 0) + (top_k.max() > SHORTLIST),
        [
            lambda: jnp.zeros(top_k.shape),
            lambda: truncation.shortlist_floor(weights, top_k, top_p=jnp.ones(top_k.shape)),
            lambda: truncation.top_k_floor(weights, top_k, unroll=False),
        ],
    )
    return _draw_within_top_p(_blocks(truncated(weights, floor)), rows)


def drawing(variant: Variant, unroll: bool) -> tuple[str, Callable[[jax.Array, Rows], jax.Array]]:
    """The function that gives a token for each row of a variant, and a name for it."""
    if variant == Variant.GREEDY:
        return "greedy", draw_greedy
    if unroll:
        return variant.name.lower(), partial(draw_unrolled, variant)
    return "looping", draw_looping


def logprobs(
    logits: jax.Array, tokens: jax.Array, vocabulary: Vocabulary, backend: RowBackend
) -> jax.Array:
    """A LOGPROBS for each row, as int32 words."""
    logits, usable = first_ids(logits, vocabulary.modelled), first_ids(logits, vocabulary.usable)
    largest = _row_maxima(logits)
    total = sum_over_devices(backend.sums(backend.apply("exp", logits - largest)))
    normalizer = largest + backend.apply("log", total)
    own = _from_any_device(logits, tokens)[:, None]
    top, top_ids = truncation.largest(usable, MAX_TOP_LOGPROBS)
    fields = own - normalizer, 1 + row_sums(usable > own), top_ids, top - normalizer
    return jnp.concatenate([jax.lax.bitcast_convert_type(f, jnp.int32) for f in fields], -1)


def _weights(logits: jax.Array, rows: Rows) -> jax.Array:
    """Each token's probability divided by the best token's, or 0 if that is below min_p."""
    weights = jnp.exp((logits - _row_maxima(logits)) / rows["temperature"])
    # Truncating also clears a NaN. The barrier gives every later comparison the same bits.
    return jax.lax.optimization_barrier(truncated(weights, rows["min_p"]))


def _draw_within_top_p(blocks: jax.Array, rows: Rows) -> jax.Array:
    """Rejection sampling: if the tokens likelier than the draw reach top_p, redraw among those.

    Every round draws from a superset of the nucleus, so the accepted token follows the nucleus'
    distribution.
    """

    def redraw(state: Any) -> Any:
        attempt, floor, masses, token, done = state
        drawn, floor = _draw_above(blocks, floor, masses, rows, attempt)
        masses = _block_masses(blocks, floor)
        likelier = masses.sum(-1)
        is_accepted = (likelier < nucleus) | (likelier == 0) | (top_p >= 1)
        return attempt + 1, floor, masses, jnp.where(done, token, drawn), done | is_accepted

    top_p, floor = rows["top_p"][:, 0], jnp.zeros_like(rows["top_p"])
    masses = _block_masses(blocks, floor)
    nucleus = top_p * masses.sum(-1)
    start = jnp.uint32(0), floor, masses, jnp.zeros(len(blocks), int), jnp.zeros(len(blocks), bool)
    return jax.lax.while_loop(lambda state: ~jnp.all(state[-1]), redraw, start)[3]


def _draw_above(
    blocks: jax.Array, floor: jax.Array, masses: jax.Array, rows: Rows, attempt: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A token whose weight exceeds `floor`, and that weight. It picks a block, then a token."""
    noise = _gumbel_noise(rows, attempt, VOCAB_BLOCK + masses.shape[1])
    block = jnp.argmax(jnp.log(masses) + noise[:, VOCAB_BLOCK:], -1)
    within = _from_any_device(blocks, block)
    place = jnp.argmax(jnp.log(jnp.where(within > floor, within, 0)) + noise[:, :VOCAB_BLOCK], -1)
    return block * VOCAB_BLOCK + place, jnp.take_along_axis(within, place[:, None], -1)


def _block_masses(blocks: jax.Array, floor: jax.Array) -> jax.Array:
    return all_gather(jnp.where(blocks > floor[..., None], blocks, 0).sum(-1))


def _gumbel_noise(rows: Rows, attempt: jax.Array, count: int) -> jax.Array:
    """Depends on the seed, the choice and the position; never on the slot, the step or the mesh."""

    def for_row(seed: jax.Array, stream: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.gumbel(
            jax.random.fold_in(jax.random.fold_in(key, stream), position), (count,)
        )

    seeds = jnp.concatenate([rows["seed_high"], rows["seed_low"]], -1)
    with jax.threefry_partitionable(True):
        return jax.vmap(for_row)(
            seeds, rows["choice"][:, 0] << 16 | attempt, rows["position"][:, 0]
        )


def _blocks(values: jax.Array) -> jax.Array:
    return values.reshape(len(values), -1, VOCAB_BLOCK)


def _row_maxima(values: jax.Array) -> jax.Array:
    return max_over_devices(values.max(-1, keepdims=True))


def _from_any_device(values: jax.Array, index: jax.Array) -> jax.Array:
    """values[row, index[row]], where the second axis is sharded."""
    places = jnp.arange(len(values)), own_index(index, values.shape[1])
    return sum_over_devices(values.at[places].get(mode="fill", fill_value=0))
