"""The recurrence kernel: one warpgroup takes a tile of one sequence's state through its tokens.

A head's state has a line for each element of a value, as long as a key. Lines never affect each
other, so a tile of them stays in registers from the one read of it to the one write. There are no
matrix products or asynchronous copies, so every card runs the same code, in float32.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.kernels.gpu.common import COMPILER_PARAMS, Ref, store

BLOCK = 8  # tokens that are fetched, unrolled and stored together
LINE_ALIGNMENT = 16  # four lines for each of four warps
KEY_ALIGNMENT = 32  # eight threads share a line, in vectors of four
MAX_KEY_DIM = 256  # that fits in registers
PREFILL_WARPGROUPS = 1024  # to aim for: a few waves. Each takes prefills in turn

# [lines, key]. Sums along a line stay within a warp.
STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((LINE_ALIGNMENT, KEY_ALIGNMENT), (4, KEY_ALIGNMENT), (4,))),
    warp_dims=(-5,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)
# [BLOCK, lines]. Each of the eight threads that have a line's sums keeps one token's.
RESULTS = plgpu.Layout.TILED(
    plgpu.Tiling(((BLOCK, LINE_ALIGNMENT), (BLOCK, 4), (1,))),
    warp_dims=(-4,),
    lane_dims=(-2, -3),
    vector_dim=-1,
)


class Spans(NamedTuple):
    """[sequences] each."""

    rows: Ref
    starts: Ref
    counts: Ref
    resumes: Ref  # 0 if the sequence starts from zeros


class Tokens(NamedTuple):
    """Float32 arrays for `run_sequences`, and views of them in the kernel."""

    queries: Ref  # [tokens, key heads, key]
    keys: Ref
    values: Ref  # [tokens, heads, value]
    decays: Ref  # [tokens, heads]
    strengths: Ref | None  # [tokens, heads] of the delta rule; without them, values are just added


@jax.jit  # so that equal layers are lowered once
def run_sequences(state: jax.Array, spans: Spans, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """The results, in the shape of the values and arbitrary for padding, and the new state.

    The state is [rows, heads, value, key]. Sequences of one token come first, and unused ones last.
    """
    (height, tiles), key_dim, sequences = _tiling(state), state.shape[3], len(spans.rows)
    lanes = min(sequences, -(-PREFILL_WARPGROUPS // tiles))
    prefill_bounds = jnp.stack([jnp.sum(spans.counts == 1), jnp.sum(spans.counts > 0)])
    leaves, structure = jax.tree.flatten((spans, tokens, prefill_bounds))
    pool = jax.new_ref(state)

    def recurrent_decodes(*refs: Ref) -> None:
        spans, tokens = jax.tree.unflatten(structure, refs[:-1])[:2]
        span = Spans(*(field[jax.lax.axis_index("lane")] for field in spans))

        @pl.when(span.counts == 1)
        def _() -> None:
            tile = _Tile.of(pool.at[span.rows], tokens, refs[-1], height)
            store(tile.stored, tile.token(span.starts, tile.load(span.resumes)))

    def recurrent_prefills(*refs: Ref) -> None:
        spans, tokens, bounds = jax.tree.unflatten(structure, refs[: len(leaves)])

        @pl.loop(bounds[0] + jax.lax.axis_index("lane"), bounds[1], step=lanes)
        def _(sequence: jax.Array) -> None:
            row, start, count, resumes = (field[sequence] for field in spans)
            tile = _Tile.of(pool.at[row], tokens, results, height)
            held, blocks = tile.load(resumes), jax.lax.div(count, BLOCK)
            if len(tokens.keys) >= BLOCK:
                in_blocks = functools.partial(tile.blocks, start, blocks, refs[len(leaves) :])
                held = jax.lax.cond(blocks > 0, in_blocks, lambda same: same, held)
            held = jax.lax.fori_loop(start + blocks * BLOCK, start + count, tile.token, held)
            store(tile.stored, held)

    # Two launches, since the prefill's registers would leave too few decodes in flight.
    launch = functools.partial(
        plgpu.kernel, grid_names=("lane", "tile"), compiler_params=COMPILER_PARAMS
    )
    out_type = jax.ShapeDtypeStruct(tokens.values.shape, jnp.float32)
    decoded = launch(recurrent_decodes, grid=(sequences, tiles), out_type=out_type)(*leaves)
    results = jax.new_ref(decoded)
    if len(tokens.keys) > 1:
        staged = [plgpu.SMEM((BLOCK, size), jnp.float32) for size in (key_dim, key_dim, height)]
        launch(recurrent_prefills, grid=(lanes, tiles), scratch_types=staged)(*leaves)
    return jax.freeze(results), jax.freeze(pool)


@jax.jit
def run_token_by_token(
    state: jax.Array, spans: Spans, tokens: Tokens
) -> tuple[jax.Array, jax.Array]:
    """As `run_sequences`, with one copy of a token's arithmetic.

    That has three, and the compiler may fuse other products into the sums of each.
    """
    height, tiles = _tiling(state)
    leaves, structure = jax.tree.flatten((spans, tokens))
    pool = jax.new_ref(state)

    def recurrent_tokens(*refs: Ref) -> None:
        spans, tokens = jax.tree.unflatten(structure, refs[:-1])
        row, start, count, resumes = (field[jax.lax.axis_index("lane")] for field in spans)

        @pl.when(count > 0)
        def _() -> None:
            tile = _Tile.of(pool.at[row], tokens, refs[-1], height)
            held = jax.lax.fori_loop(start, start + count, tile.token, tile.load(resumes))
            store(tile.stored, held)

    results = plgpu.kernel(
        recurrent_tokens,
        out_type=jax.ShapeDtypeStruct(tokens.values.shape, jnp.float32),
        grid=(len(spans.rows), tiles),
        grid_names=("lane", "tile"),
        compiler_params=COMPILER_PARAMS,
    )(*leaves)
    return results, jax.freeze(pool)


def _tiling(state: jax.Array) -> tuple[int, int]:
    """The lines in a tile, and the tiles of one sequence."""
    _, heads, value_dim, key_dim = state.shape
    # Two lines for each thread halve the reads of keys. More would leave SMs idle in a prefill.
    height = math.gcd(value_dim, 2 * LINE_ALIGNMENT if key_dim <= 128 else LINE_ALIGNMENT)
    return height, heads * value_dim // height


@dataclass(frozen=True)
class _Tile:
    """A warpgroup's part of each array. It reads no token of another sequence."""

    stored: Ref  # [lines, key]
    tokens: Tokens  # without the axis of heads
    results: Ref  # [tokens, lines]

    @classmethod
    def of(cls, state: Ref, tokens: Tokens, results: Ref, height: int) -> "_Tile":
        (heads, value_dim, _), first = state.shape, jax.lax.axis_index("tile") * height
        head, lines = jax.lax.div(first, value_dim), pl.ds(jax.lax.rem(first, value_dim), height)
        key_head = jax.lax.div(head, heads // tokens.keys.shape[1])
        own = Tokens(
            tokens.queries.at[:, key_head],
            tokens.keys.at[:, key_head],
            tokens.values.at[:, head, lines],
            tokens.decays.at[:, head],
            None if tokens.strengths is None else tokens.strengths.at[:, head],
        )
        return cls(state.at[head, lines], own, results.at[:, head, lines])

    def load(self, resumes: jax.Array) -> jax.Array:
        return jax.lax.cond(
            resumes > 0,
            lambda: plgpu.load(self.stored, layout=STATE, optimized=False),
            lambda: plgpu.layout_cast(jnp.zeros(self.stored.shape, jnp.float32), STATE),
        )

    def token(self, token: jax.Array, state: jax.Array) -> jax.Array:
        """Straight from global memory: a decode, or what is left after the whole blocks."""
        query, key, value = (ref.at[token] for ref in self.tokens[:3])
        state, result = _advance(state, query, key, value, *self._gates(token))
        store(self.results.at[token], result)
        return state

    def blocks(
        self, start: jax.Array, count: jax.Array, staged: tuple[Ref, ...], state: jax.Array
    ) -> jax.Array:
        """A block waits in registers while the one before it is used from shared memory."""
        shape = BLOCK, len(state)

        def add_block(turn: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, vectors, gates = carry
            for shared, block in zip(staged, vectors, strict=True):
                shared[...] = block
            following = self._fetch(start + jnp.minimum(turn + 1, count - 1) * BLOCK)
            places = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=RESULTS)
            results = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), RESULTS)
            for place in range(BLOCK):
                state, result = _advance(state, *(a.at[place] for a in staged), *gates[place])
                result = plgpu.layout_cast(jax.lax.broadcast_in_dim(result, shape, [1]), RESULTS)
                results = jnp.where(places == place, result, results)
            # Every store has a barrier on each side, so the block's results share one.
            store(self.results.at[pl.ds(start + turn * BLOCK, BLOCK)], results)
            return state, *following

        return jax.lax.fori_loop(0, count, add_block, (state, *self._fetch(start)))[0]

    def _fetch(self, first: jax.Array) -> tuple[list[jax.Array], list[Any]]:
        vectors = []
        for ref in self.tokens[:3]:
            block = ref.at[pl.ds(first, BLOCK)]
            width = math.gcd(block.shape[1] * BLOCK // 128, 4)
            layout = plgpu.Layout.WG_STRIDED(block.shape, vec_size=width)
            vectors.append(plgpu.load(block, layout=layout, optimized=False))
        return vectors, [self._gates(first + place) for place in range(BLOCK)]

    def _gates(self, token: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        strengths = self.tokens.strengths
        return self.tokens.decays[token], None if strengths is None else strengths[token]


def _advance(
    state: jax.Array, query: Ref, key: Ref, value: Ref, decay: jax.Array, strength: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """One token: the new state, and its product with the query."""

    def spread(vector: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, state.shape, [axis]), STATE)

    read = functools.partial(plgpu.load, optimized=False)
    queries, keys = (spread(read(ref, layout=STATE.reduce(0)), 1) for ref in (query, key))
    written = read(value, layout=STATE.reduce(1))
    if strength is not None:
        written = (written - (state * keys).sum(1) * decay) * strength
    state = state * decay + spread(written, 0) * keys
    return state, (state * queries).sum(1)
