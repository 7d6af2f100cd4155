"""Choosing and scoring tokens on the device, in float32, without sorting the vocabulary.

Each device works on its own slice of the vocabulary. Only sums and a few candidates are exchanged.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.config.sampling_params import MAX_TOP_LOGPROBS
from jaxinfer.executor.sampling_inputs import MAX_COUNT, ROW, PenaltyState
from jaxinfer.model.sharding import (
    AXIS,
    VOCAB_BLOCK,
    all_gather,
    max_over_devices,
    own_index,
    own_slice,
    sum_over_devices,
)

Rows = dict[str, jax.Array]  # the fields of ROW, each [rows, its words]

BEST_BLOCKS = 65  # above the top_k of any model's generation config
RESULT = np.dtype(
    [
        ("token", "i4"),
        ("finite", "i4"),  # whether the logits were; if not, the token is meaningless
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


def sample(
    logits: jax.Array, rows: Rows, masks: jax.Array, penalties: PenaltyState, vocabulary: Vocabulary
) -> jax.Array:
    """One RESULT for each row, as int32 words."""
    ids = _first_id(logits) + jnp.arange(logits.shape[1])
    logits = jnp.where(ids < vocabulary.modelled, logits, -jnp.inf)
    finite = jnp.isfinite(_row_sums(jnp.where(ids < vocabulary.modelled, logits, 0)))
    usable = jnp.where(ids < vocabulary.usable, logits, -jnp.inf)
    weights = jax.lax.switch(
        jnp.maximum(rows["has_mask"], 2 * rows["has_penalties"]).max(),
        [
            lambda: _weights(usable, rows),
            lambda: _weights(_masked(usable, masks), rows),
            lambda: _weights(_masked(_penalized(usable, rows, penalties), masks), rows),
        ],
    )
    drawn = _draw_within_top_p(weights, _top_k_floor(weights, rows["top_k"]), rows)
    token = jnp.where(rows["target"] < 0, drawn, rows["target"])
    scores = jax.lax.cond(
        jnp.any(rows["wants_logprobs"]),
        lambda: _logprobs(logits, usable, token),
        lambda: jnp.zeros((len(token), RESULT.itemsize // 4 - 2), jnp.int32),
    )
    return jnp.concatenate([token, finite.astype(jnp.int32), scores], -1)


def count_tokens(penalties: PenaltyState, slots: jax.Array, tokens: jax.Array) -> PenaltyState:
    """Add sampled tokens to their slots' counts. A slot that is out of range is skipped."""
    tokens = own_index(tokens, penalties.counts.shape[1])
    before = penalties.counts[slots, tokens]
    after = jnp.where(before < 2 * MAX_COUNT, before + 2, before)
    return PenaltyState(penalties.counts.at[slots, tokens].set(after, mode="drop"), *penalties[1:])


def _penalized(logits: jax.Array, rows: Rows, penalties: PenaltyState) -> jax.Array:
    counts, bias_ids, biases = (table[rows["slot"][:, 0]] for table in penalties)
    every_row, width = jnp.arange(len(logits))[:, None], logits.shape[1]
    counts = counts.astype(jnp.int32)
    counts = counts.at[every_row, own_index(rows["drafts"], width)].add(2, mode="drop")
    counts, biases = (jnp.where(rows["has_penalties"], table, 0) for table in (counts, biases))
    logits = logits.at[every_row, own_index(bias_ids, width)].add(biases, mode="drop")
    penalty = jnp.where(counts > 0, rows["repetition_penalty"], 1)
    logits = jnp.where(logits > 0, logits / penalty, logits * penalty)
    in_reply = (counts >> 1).astype(jnp.float32)
    return logits - rows["frequency_penalty"] * in_reply - rows["presence_penalty"] * (in_reply > 0)


def _masked(logits: jax.Array, masks: jax.Array) -> jax.Array:
    return jnp.where(jnp.unpackbits(own_slice(masks), axis=-1, bitorder="little"), -jnp.inf, logits)


def _weights(logits: jax.Array, rows: Rows) -> jax.Array:
    """Each token's probability divided by the best token's, or 0 if that is below min_p."""
    gaps = logits - _row_maxima(logits)
    greedy = rows["temperature"] == 0
    weights = jnp.where(
        greedy, gaps == 0, jnp.exp(gaps / jnp.where(greedy, 1, rows["temperature"]))
    )
    return jnp.where(weights >= rows["min_p"], weights, 0)  # which also clears a NaN


def _top_k_floor(weights: jax.Array, top_k: jax.Array) -> jax.Array:
    """A threshold that only the k largest weights, and any that tie with them, exceed.

    They lie in the k blocks with the largest maxima, so for a usual k only those are searched.
    """
    blocks = weights.reshape(len(weights), -1, VOCAB_BLOCK)

    def among_the_best() -> jax.Array:
        _, best = jax.lax.top_k(blocks.max(-1), min(BEST_BLOCKS, blocks.shape[1]))
        chosen = blocks[jnp.arange(len(blocks))[:, None], best]
        return _bisected_floor(chosen.reshape(len(blocks), -1), top_k)

    largest = top_k.max()
    return jax.lax.switch(
        jnp.int32(largest > 0) + (largest >= BEST_BLOCKS),
        [lambda: jnp.zeros(top_k.shape), among_the_best, lambda: _bisected_floor(weights, top_k)],
    )


def _bisected_floor(weights: jax.Array, top_k: jax.Array) -> jax.Array:
    """Bisects over the weights' bit patterns, which sort as non-negative floats do."""

    def as_weight(bits: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(bits, jnp.float32)

    def narrow(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low + high) // 2
        count = _row_sums((weights > as_weight(middle)).astype(jnp.float32))
        return jnp.where(count >= top_k, middle, low), jnp.where(count <= top_k, middle, high)

    high = jnp.where(top_k > 0, np.float32(1).view(np.int32), 0)
    low, _ = jax.lax.while_loop(
        lambda bounds: jnp.any(bounds[1] - bounds[0] > 1), narrow, (jnp.zeros_like(high), high)
    )
    return as_weight(low)


def _draw_within_top_p(weights: jax.Array, floor: jax.Array, rows: Rows) -> jax.Array:
    """Rejection sampling: if the tokens likelier than the draw reach top_p, redraw among those.

    Every round draws from a superset of the nucleus, so the accepted token follows the nucleus'
    distribution. A draw picks a block of the vocabulary, and then a token in it.
    """
    blocks = weights.reshape(len(weights), -1, VOCAB_BLOCK)
    every_row = jnp.arange(len(weights))
    greedy = rows["temperature"] == 0

    def block_masses(floor: jax.Array) -> jax.Array:
        return all_gather(jnp.where(blocks > floor[..., None], blocks, 0).sum(-1))

    def pick(masses: jax.Array, noise: jax.Array) -> jax.Array:
        return jnp.argmax(jnp.where(greedy, masses > 0, jnp.log(masses) + noise), -1)

    def draw(state: Any) -> Any:
        attempt, floor, masses, token, done = state
        noise = _gumbel_noise(rows, attempt, VOCAB_BLOCK + masses.shape[1])
        block = pick(masses, noise[:, VOCAB_BLOCK:])
        within = _from_any_device(blocks, block)
        place = pick(jnp.where(within > floor, within, 0), noise[:, :VOCAB_BLOCK])
        floor = within[every_row, place, None]
        masses = block_masses(floor)
        likelier = masses.sum(-1, keepdims=True)
        is_accepted = (likelier < nucleus) | (likelier == 0) | (rows["top_p"] >= 1)
        token = jnp.where(done, token, (block * VOCAB_BLOCK + place)[:, None])
        return attempt + 1, floor, masses, token, done | is_accepted

    masses = block_masses(floor)
    nucleus = rows["top_p"] * masses.sum(-1, keepdims=True)
    start = jnp.uint32(0), floor, masses, jnp.zeros_like(rows["target"]), jnp.zeros_like(greedy)
    return jax.lax.while_loop(lambda state: ~jnp.all(state[-1]), draw, start)[3]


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


def _logprobs(logits: jax.Array, usable: jax.Array, token: jax.Array) -> jax.Array:
    largest = _row_maxima(logits)
    normalizer = largest + jnp.log(_row_sums(jnp.exp(logits - largest)))
    own = _from_any_device(logits, token[:, 0])[:, None]
    rank = 1 + _row_sums(usable > own)
    near, near_ids = jax.lax.top_k(usable, MAX_TOP_LOGPROBS)
    top, places = jax.lax.top_k(all_gather(near), MAX_TOP_LOGPROBS)
    top_ids = jnp.take_along_axis(all_gather(near_ids + _first_id(logits)), places, -1)
    fields = own - normalizer, rank, top_ids, top - normalizer
    return jnp.concatenate([jax.lax.bitcast_convert_type(f, jnp.int32) for f in fields], -1)


def _first_id(logits: jax.Array) -> jax.Array:
    return jax.lax.axis_index(AXIS) * logits.shape[1]


def _row_sums(values: jax.Array) -> jax.Array:
    return sum_over_devices(values.sum(-1, keepdims=True))


def _row_maxima(values: jax.Array) -> jax.Array:
    return max_over_devices(values.max(-1, keepdims=True))


def _from_any_device(values: jax.Array, index: jax.Array) -> jax.Array:
    """values[row, index[row]], where the second axis is sharded."""
    places = jnp.arange(len(values)), own_index(index, values.shape[1])
    return sum_over_devices(values.at[places].get(mode="fill", fill_value=0))
