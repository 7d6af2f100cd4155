"""Paged attention in the C++ kernels. attention.h describes the layout of a page."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.cpu.matmul import PANEL
from jaxinfer.kernels.interfaces import AttentionBackend, AttentionMetadata, AttentionParams


class PoolSlice(NamedTuple):
    """One layer's pages. A pool is a single array, because each array of a launch costs time."""

    pool: jax.Array
    first_page: Any


@dataclass(frozen=True)
class CpuAttention(AttentionBackend):
    name = "cpu"

    def cache_shape(
        self, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0
    ) -> jax.ShapeDtypeStruct:
        words = -(-head_dim // PANEL) * PANEL * PANEL * self.kv_dtype.itemsize // 4
        tiles, parts = -(-self.page_size // PANEL), 1 if latent_dim else 2
        return jax.ShapeDtypeStruct((pages, kv_heads, tiles, parts, words), jnp.uint32)

    def pool_shapes(
        self, depth: int, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0
    ) -> list[jax.ShapeDtypeStruct]:
        return [self.cache_shape(depth * pages, kv_heads, head_dim, latent_dim)]

    def allocate(self, shape: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.ffi.ffi_call("jaxinfer_new_pool", shape)()

    def layer_cache(self, pool: list[jax.Array], level: int, depth: int) -> PoolSlice:
        return PoolSlice(pool[0], np.int32(len(pool[0]) // depth * level))

    def updated_pool(self, pool: list[jax.Array], level: int, cache: PoolSlice) -> list[jax.Array]:
        return [cache.pool]

    def attend(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array | None,
        cache: PoolSlice,
        metadata: AttentionMetadata,
        params: AttentionParams,
        latent_dim: int = 0,
    ) -> tuple[jax.Array, PoolSlice]:
        (tokens, heads, head_dim), absent = queries.shape, jnp.zeros(0, jnp.float32)
        results = [
            jax.ShapeDtypeStruct((tokens, heads, latent_dim or head_dim), queries.dtype),
            jax.ShapeDtypeStruct(cache.pool.shape, cache.pool.dtype),
        ]
        out, pool = jax.ffi.ffi_call("jaxinfer_attention", results, input_output_aliases={3: 1})(
            queries,
            keys,
            absent if values is None else values,
            cache.pool,
            cache.first_page,
            metadata.page_table,
            metadata.slots,
            metadata.query_lens,
            metadata.seq_lens,
            absent if params.slopes is None else params.slopes,
            absent if params.sinks is None else params.sinks,
            bfloat16=self.dtype == jnp.bfloat16,
            page_size=np.int64(self.page_size),
            scale=np.float32(params.scale),
            soft_cap=np.float32(params.soft_cap),
            window=np.int64(params.window),
            float8=self.fp8_cache,
            sees_ahead=not params.is_causal,
        )
        return out, cache._replace(pool=pool)

    def attend_all(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        """As one sequence, in a temporary cache of one page."""
        tokens, heads, head_dim = keys.shape
        backend = replace(self, page_size=tokens, fp8_cache=False)
        pool = jnp.zeros(backend.cache_shape(1, heads, head_dim).shape, jnp.uint32)
        zero, length = jnp.zeros(1, jnp.int32), jnp.full(1, tokens, jnp.int32)
        metadata = AttentionMetadata(
            num_tokens=length[0],
            positions=zero,
            pages=zero,
            slots=zero,
            query_lens=length,
            seq_lens=length,
            page_table=zero[None],
        )
        cache = PoolSlice(pool, np.int32(0))
        params = AttentionParams(head_dim**-0.5, is_causal=False)
        return backend.attend(queries, keys, values, cache, metadata, params)[0]
