"""Paged attention in plain XLA: a running softmax over blocks of the context."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxinfer.kernels.interfaces import AttentionBackend, AttentionMetadata, AttentionParams
from jaxinfer.kernels.xla.common import for_each_tile, product, storage_dtype

KV_BLOCK = 256  # about this many tokens of context in one iteration
PREFILL_TILE = 128  # tokens of one sequence that attend together
DECODE_GROUP = 8  # sequences of one token that attend together
INVARIANT_TILE = 16  # tokens that attend together, where decodes take the prefills' path
NO_SCORE = -1e30  # finite, so that a block with nothing to see yields no NaN


@dataclass(frozen=True)
class XlaAttention(AttentionBackend):
    name = "xla"
    on_cpu: bool = False

    def cache_shape(
        self, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0
    ) -> jax.ShapeDtypeStruct:
        shape = pages, self.page_size, 1 if latent_dim else 2, kv_heads, head_dim
        return jax.ShapeDtypeStruct(shape, storage_dtype(self.kv_dtype, self.on_cpu))

    def _for_products(self, array: jax.Array) -> jax.Array:
        return array.astype(jnp.float32 if self.on_cpu else self.dtype)

    def attend_all(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        keys, values = self._for_products(keys), self._for_products(values)
        scores = product("thd,khd->htk", queries, keys) * keys.shape[-1] ** -0.5
        return product("htk,khd->thd", jax.nn.softmax(scores), values)

    def attend(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array | None,
        cache: jax.Array,
        metadata: AttentionMetadata,
        params: AttentionParams,
        latent_dim: int = 0,
    ) -> tuple[jax.Array, jax.Array]:
        tokens, rows = len(queries), len(metadata.slots)
        pages = jnp.where(jnp.arange(tokens) < metadata.num_tokens, metadata.pages, len(cache))
        fresh = self.to_kv_dtype(jnp.stack([keys] if values is None else [keys, values], 1))
        fresh = jax.lax.bitcast_convert_type(fresh, cache.dtype)
        cache = cache.at[pages, metadata.positions % self.page_size].set(fresh, mode="drop")
        starts = jnp.cumsum(metadata.query_lens) - metadata.query_lens

        def attend_rows(out: jax.Array, chosen: jax.Array, offsets: jax.Array) -> jax.Array:
            """Fill in the tokens at `offsets` of each chosen row. Rows past the end are unused."""
            counts = metadata.query_lens.at[chosen].get(mode="fill", fill_value=0)
            lengths = jnp.minimum(counts, offsets[-1] + 1) - counts + metadata.seq_lens[chosen]
            places = jnp.where(offsets < counts[:, None], starts[chosen, None] + offsets, tokens)
            positions = (metadata.seq_lens[chosen] - counts)[:, None] + offsets
            if not params.is_causal:  # every token sees what the last does
                lengths = metadata.seq_lens[chosen]
                positions = jnp.broadcast_to(lengths[:, None] - 1, positions.shape)
            result = self._attend_blocks(
                queries[places],
                positions,
                jnp.where(counts > 0, lengths, 0),
                metadata.slots[chosen],
                metadata.page_table,
                cache,
                params,
                value_dim=out.shape[2],
            )
            return out.at[places].set(result.astype(out.dtype), mode="drop")

        decodes, group = jnp.sum(metadata.query_lens == 1), min(DECODE_GROUP, rows)

        def decode(index: jax.Array, out: jax.Array) -> jax.Array:
            chosen = index * group + jnp.arange(group)
            return attend_rows(out, jnp.where(chosen < decodes, chosen, rows), jnp.arange(1))

        def prefill(out: jax.Array, row: jax.Array, offsets: jax.Array) -> jax.Array:
            return attend_rows(out, row[None], offsets)

        out = jnp.zeros_like(queries[..., : latent_dim or None])
        if self.batch_invariant:
            return for_each_tile(metadata.query_lens, INVARIANT_TILE, prefill, out), cache
        out = jax.lax.fori_loop(0, -(-decodes // group), decode, out)
        if tokens > 1:
            chunks = jnp.where(metadata.query_lens > 1, metadata.query_lens, 0)
            out = for_each_tile(chunks, min(PREFILL_TILE, tokens), prefill, out)
        return out, cache

    def _attend_blocks(
        self,
        queries: jax.Array,  # [sequences, tokens, heads, head_dim]
        positions: jax.Array,  # [sequences, tokens]
        lengths: jax.Array,  # [sequences]
        slots: jax.Array,  # [sequences]
        page_table: jax.Array,
        cache: jax.Array,
        params: AttentionParams,
        value_dim: int,
    ) -> jax.Array:
        """A running softmax over the context, for as many blocks as the longest sequence has."""
        sequences, tokens, heads, head_dim = queries.shape
        kv_heads = cache.shape[3]
        grouped = queries.reshape(sequences, tokens, kv_heads, -1, head_dim).swapaxes(1, 2)
        block_pages = max(1, KV_BLOCK // self.page_size)
        block = block_pages * self.page_size
        window_start = positions[:, 0] + 1 - params.window
        oldest = jnp.maximum(window_start, 0) if params.window else jnp.zeros_like(lengths)

        def add_block(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            largest, total, weighted = carry
            pages = page_table[slots[:, None], index * block_pages + jnp.arange(block_pages)]
            kv = self._for_products(jax.lax.bitcast_convert_type(cache[pages], self.kv_dtype))
            kv = kv.reshape(sequences, block, -1, kv_heads, head_dim)
            places = index * block + jnp.arange(block)
            # A weight of zero would not cancel a NaN in a page that another sequence now owns.
            is_own = (places >= oldest[:, None]) & (places < lengths[:, None])
            kv = jnp.where(is_own[..., None, None, None], kv, 0)
            scores = product("shtgd,skhd->shtgk", grouped, kv[:, :, 0])
            scores = _scores(scores, positions[:, None, :, None, None] - places, params)
            new_largest = jnp.maximum(largest, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_largest), jnp.exp(largest - new_largest)
            part = product("shtgk,skhd->shtgd", weights, kv[:, :, -1, :, :value_dim])
            return (
                new_largest,
                total * decay + weights.sum(-1, keepdims=True),
                weighted * decay + part,
            )

        zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
        start = zeros + NO_SCORE, zeros, zeros.repeat(value_dim, -1)
        first = jnp.where(lengths > 0, oldest, lengths.max()).min() // block
        end = -(-lengths.max() // block)
        largest, total, weighted = jax.lax.fori_loop(first, end, add_block, start)
        if params.sinks is not None:
            total += jnp.exp(params.sinks.reshape(kv_heads, 1, -1, 1) - largest)
        return (weighted / total).swapaxes(1, 2).reshape(sequences, tokens, heads, value_dim)


def _scores(products: jax.Array, distances: jax.Array, params: AttentionParams) -> jax.Array:
    """`products` is [sequences, KV heads, tokens, heads in a group, keys]."""
    scores = products * params.scale
    if params.soft_cap:
        scores = params.soft_cap * jnp.tanh(scores / params.soft_cap)
    if params.slopes is not None:
        scores -= params.slopes.reshape(scores.shape[1], 1, -1, 1) * distances
    unseen = (distances < 0) | (distances >= (params.window or jnp.iinfo(jnp.int32).max))
    return jnp.where(unseen, -jnp.inf, scores)
