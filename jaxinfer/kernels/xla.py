"""The portable path: plain XLA, for any platform."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, Kernels

KV_BLOCK = 256  # tokens of context in one turn of the loop, about
PREFILL_TILE = 128  # tokens of one sequence that attend together
DECODE_GROUP = 8  # sequences of one token that attend together
EXPERT_TILE = 128  # rows that meet one expert together
NO_SCORE = -1e30  # finite, so that a block with nothing to see yields no NaN


@dataclass(frozen=True)
class XlaKernels(Kernels):
    name = "xla"
    on_cpu: bool = False

    @property
    def activation_dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.on_cpu else self.dtype

    def pack(self, kernel: jax.Array) -> jax.Array:
        return kernel.T if kernel.dtype.itemsize == 1 else self._stored(kernel.T.astype(self.dtype))

    def columns(self, packed: jax.Array, indices: jax.Array, inputs: int) -> jax.Array:
        return self._widened(packed[indices], self.dtype).astype(jnp.float32)

    def linear(self, x: jax.Array, packed: jax.Array, outputs: int, live: jax.Array) -> jax.Array:
        # Unless tied to its input, the widening of every layer's weights is hoisted to the start.
        x, packed = jax.lax.optimization_barrier((x, packed)) if self.on_cpu else (x, packed)
        return _product("ti,oi->to", x, self._widened(packed, self.dtype))

    def grouped_linear(
        self, x: jax.Array, packed: jax.Array, outputs: int, sizes: jax.Array
    ) -> jax.Array:
        """A loop over tiles of rows: off the TPU, `ragged_dot` multiplies by every matrix."""
        tile, ends = min(EXPERT_TILE, len(x)), jnp.cumsum(sizes)

        def multiply(out: jax.Array, matrix: jax.Array, offsets: jax.Array) -> jax.Array:
            rows = jnp.where(offsets < sizes[matrix], (ends - sizes)[matrix] + offsets, len(x))
            product = self.linear(x[rows], packed[matrix], outputs, sizes[matrix])
            return out.at[rows].set(product, mode="drop")

        return _for_tiles(sizes, tile, multiply, jnp.zeros((len(x), outputs), jnp.float32))

    def cache_shape(self, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        shape = pages, self.page_size, 2, kv_heads, head_dim
        return jax.ShapeDtypeStruct(shape, self._storage(self.kv_dtype))

    def _storage(self, dtype: np.dtype) -> np.dtype:
        """XLA's CPU backend widens a whole bfloat16 array in order to touch any part of it."""
        return np.dtype(f"uint{8 * dtype.itemsize}") if self.on_cpu else dtype

    def _stored(self, array: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(array, self._storage(array.dtype))

    def _widened(self, array: jax.Array, dtype: np.dtype) -> jax.Array:
        """To the type of activations. Raw bits are read as `dtype`."""
        if array.dtype.kind == "u":
            array = jax.lax.bitcast_convert_type(array, dtype)
        return array.astype(self.activation_dtype)

    def attend_all(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        keys, values = keys.astype(self.activation_dtype), values.astype(self.activation_dtype)
        scores = _product("thd,khd->htk", queries, keys) * keys.shape[-1] ** -0.5
        return _product("htk,khd->thd", jax.nn.softmax(scores), values)

    def attend(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        cache: jax.Array,
        batch: AttentionMetadata,
        scoring: AttentionParams,
    ) -> tuple[jax.Array, jax.Array]:
        tokens, rows = len(queries), len(batch.slots)
        pages = jnp.where(jnp.arange(tokens) < batch.live, batch.pages, len(cache))
        fresh = self._stored(self.for_cache(jnp.stack([keys, values], 1)))
        cache = cache.at[pages, batch.positions % self.page_size].set(fresh, mode="drop")
        starts = jnp.cumsum(batch.counts) - batch.counts

        def attend_rows(out: jax.Array, chosen: jax.Array, offsets: jax.Array) -> jax.Array:
            """Fill in the tokens at `offsets` of each chosen row. Rows past the end are unused."""
            counts = batch.counts.at[chosen].get(mode="fill", fill_value=0)
            lengths = jnp.minimum(counts, offsets[-1] + 1) - counts + batch.lengths[chosen]
            places = jnp.where(offsets < counts[:, None], starts[chosen, None] + offsets, tokens)
            positions = (batch.lengths[chosen] - counts)[:, None] + offsets
            result = self._attend_blocks(
                queries[places],
                positions,
                jnp.where(counts > 0, lengths, 0),
                batch.slots[chosen],
                batch.page_table,
                cache,
                scoring,
            )
            return out.at[places].set(result.astype(out.dtype), mode="drop")

        decodes, group = jnp.sum(batch.counts == 1), min(DECODE_GROUP, rows)

        def decode(turn: jax.Array, out: jax.Array) -> jax.Array:
            chosen = turn * group + jnp.arange(group)
            return attend_rows(out, jnp.where(chosen < decodes, chosen, rows), jnp.arange(1))

        def prefill(out: jax.Array, row: jax.Array, offsets: jax.Array) -> jax.Array:
            return attend_rows(out, row[None], offsets)

        out = jax.lax.fori_loop(0, -(-decodes // group), decode, jnp.zeros_like(queries))
        if tokens > 1:
            chunks = jnp.where(batch.counts > 1, batch.counts, 0)
            out = _for_tiles(chunks, min(PREFILL_TILE, tokens), prefill, out)
        return out, cache

    def _attend_blocks(
        self,
        queries: jax.Array,  # [sequences, tokens, heads, head_dim]
        positions: jax.Array,  # [sequences, tokens]
        lengths: jax.Array,  # [sequences]
        slots: jax.Array,  # [sequences]
        page_table: jax.Array,
        cache: jax.Array,
        scoring: AttentionParams,
    ) -> jax.Array:
        """A running softmax over the context, for as many blocks as the longest sequence has."""
        sequences, tokens, _, head_dim = queries.shape
        kv_heads = cache.shape[3]
        grouped = queries.reshape(sequences, tokens, kv_heads, -1, head_dim).swapaxes(1, 2)
        block_pages = max(1, KV_BLOCK // self.page_size)
        block = block_pages * self.page_size

        def add_block(turn: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            largest, total, weighted = carry
            pages = page_table[slots[:, None], turn * block_pages + jnp.arange(block_pages)]
            kv = self._widened(cache[pages], self.kv_dtype)
            kv = kv.reshape(sequences, block, 2, kv_heads, head_dim)
            places = turn * block + jnp.arange(block)
            kv = jnp.where((places < lengths[:, None])[..., None, None, None], kv, 0)
            scores = _product("shtgd,skhd->shtgk", grouped, kv[:, :, 0])
            scores = _scored(scores, positions[:, None, :, None, None] - places, scoring)
            new_largest = jnp.maximum(largest, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_largest), jnp.exp(largest - new_largest)
            part = _product("shtgk,skhd->shtgd", weights, kv[:, :, 1])
            return (
                new_largest,
                total * decay + weights.sum(-1, keepdims=True),
                weighted * decay + part,
            )

        zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
        start = zeros + NO_SCORE, zeros, jnp.zeros(grouped.shape, jnp.float32)
        oldest = jnp.where(lengths > 0, positions[:, 0] + 1 - scoring.window, lengths.max()).min()
        first = jnp.maximum(oldest, 0) // block if scoring.window else 0
        _, total, weighted = jax.lax.fori_loop(first, -(-lengths.max() // block), add_block, start)
        return (weighted / total).swapaxes(1, 2).reshape(queries.shape)


def _for_tiles(
    counts: jax.Array,
    tile: int,
    fill: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    out: jax.Array,
) -> jax.Array:
    """Cuts each count into tiles, and lets `fill(out, index of the count, offsets)` do each."""
    tiles = -(-counts // tile)
    ends = jnp.cumsum(tiles)

    def turn(number: jax.Array, out: jax.Array) -> jax.Array:
        index = jnp.sum(ends <= number)
        return fill(out, index, (number - ends[index] + tiles[index]) * tile + jnp.arange(tile))

    return jax.lax.fori_loop(0, ends[-1], turn, out)


def _scored(products: jax.Array, distances: jax.Array, scoring: AttentionParams) -> jax.Array:
    """`products` is [sequences, KV heads, tokens, heads in a group, keys]."""
    scores = products * scoring.scale
    if scoring.soft_cap:
        scores = scoring.soft_cap * jnp.tanh(scores / scoring.soft_cap)
    if scoring.slopes is not None:
        scores -= scoring.slopes.reshape(scores.shape[1], 1, -1, 1) * distances
    unseen = (distances < 0) | (distances >= (scoring.window or jnp.iinfo(jnp.int32).max))
    return jnp.where(unseen, -jnp.inf, scores)


def _product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    # By default, accelerators multiply float32 with fewer bits.
    precision = "highest" if right.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=precision,
        preferred_element_type=jnp.float32,
    )
