"""Paged attention on a GPU, through our Pallas kernel, which reads the pages in place."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxinfer.kernels.gpu.kernel import STRIP, Config, Inputs, run_jobs
from jaxinfer.kernels.gpu.schedule import TILE, merge, schedule
from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from jaxinfer.kernels.xla.attention import XlaAttention

HEAD_DIMS = 64, 128, 256
THREAD_BLOCKS = 512  # to aim for: about two waves, at two for each SM of an A100 or H100


@dataclass(frozen=True)
class GpuAttention(XlaAttention):
    name = "gpu"
    compute_capability: float = 9.0

    def unsupported(self, shape: AttentionShape) -> str | None:
        if self.compute_capability < 8:
            return f"it needs compute capability 8.0 or later, not {self.compute_capability}"
        if self.dtype not in (jnp.bfloat16, jnp.float16):
            return f"it needs bfloat16 or float16, not {self.dtype}"
        if self.fp8_cache and self.compute_capability < 9:
            return "it reads an fp8 KV cache only from compute capability 9.0 on"
        if shape.head_dim not in HEAD_DIMS:
            return f"it needs heads of 64, 128 or 256, not {shape.head_dim}"
        if self.page_size % STRIP:
            return f"it needs a page size that is a multiple of {STRIP}, not {self.page_size}"
        return None

    def cache_shape(self, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        # A head's keys and values in a page are one run of memory.
        return jax.ShapeDtypeStruct((pages, kv_heads, 2, self.page_size, head_dim), self.kv_dtype)

    def attend(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        cache: jax.Array,
        metadata: AttentionMetadata,
        params: AttentionParams,
    ) -> tuple[jax.Array, jax.Array]:
        (tokens, heads, head_dim), kv_heads = queries.shape, keys.shape[1]
        if reason := self.unsupported(AttentionShape(heads, kv_heads, head_dim, params)):
            raise ValueError(f"The GPU attention kernel cannot run: {reason}")
        group = heads // kv_heads
        config = Config(
            dtype=self.dtype,
            head_dim=head_dim,
            page_size=self.page_size,
            compute_capability=self.compute_capability,
            scale=params.scale,
            soft_cap=params.soft_cap,
            window=params.window,
            kv_dtype=self.kv_dtype,
        )

        def by_line(per_head: jax.Array) -> jax.Array:
            """From [tokens, heads, ...] to [KV heads, lines and a tile of padding, ...]."""
            rest = per_head.shape[2:]
            grouped = per_head.reshape(tokens, kv_heads, group, *rest).swapaxes(0, 1)
            padding = [(0, 0), (0, TILE)] + [(0, 0)] * len(rest)
            return jnp.pad(grouped.reshape(kv_heads, -1, *rest), padding)

        cache = self._write(cache, keys, values, metadata)
        context = metadata.page_table.shape[1] * self.page_size
        aim = -(-THREAD_BLOCKS // kv_heads)
        plan = schedule(metadata, group, params.window, config.block, context, aim)
        slopes = params.slopes
        inputs = Inputs(
            plan.jobs,
            metadata.page_table,
            cache,
            by_line(queries.astype(self.dtype)),
            jnp.pad(jnp.repeat(metadata.positions, group), (0, TILE)),
            None if slopes is None else by_line(jnp.tile(slopes.astype(jnp.float32), (tokens, 1))),
        )
        out = merge(plan, *run_jobs(config, inputs))
        out = out.reshape(tokens, group, kv_heads, head_dim).swapaxes(1, 2)
        return out.reshape(queries.shape).astype(queries.dtype), cache

    def _write(
        self, cache: jax.Array, keys: jax.Array, values: jax.Array, metadata: AttentionMetadata
    ) -> jax.Array:
        """Scatters whole rows of a flat view, so that XLA does not change the pool's layout."""
        tokens, kv_heads, head_dim = keys.shape
        pages = jnp.where(jnp.arange(tokens) < metadata.num_tokens, metadata.pages, len(cache))
        runs = pages[:, None] * 2 * kv_heads + jnp.arange(2 * kv_heads)
        rows = runs * self.page_size + metadata.positions[:, None] % self.page_size
        fresh = self.to_kv_dtype(jnp.stack([keys, values], 2)).reshape(-1, head_dim)
        flat = cache.reshape(-1, head_dim).at[rows.ravel()].set(fresh, mode="drop")
        return flat.reshape(cache.shape)
