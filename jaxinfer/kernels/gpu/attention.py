"""Paged attention on a GPU, through our Pallas kernel, which reads the pages in place."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.config.resolved import bucket_for
from jaxinfer.kernels.gpu.attention_config import STRIP, Config
from jaxinfer.kernels.gpu.attention_kernel import Inputs, run_jobs
from jaxinfer.kernels.gpu.common import Card
from jaxinfer.kernels.gpu.merge import merge
from jaxinfer.kernels.gpu.schedule import TILE, Schedule, schedule
from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from jaxinfer.kernels.weight import pad_to
from jaxinfer.kernels.xla.attention import XlaAttention

HEAD_DIMS = 64, 128, 256, 512  # other sizes are padded with zeros to the next of these
ROW_MULTIPLE, WIDEST_ROW = 64, 640  # of a latent row
THREAD_BLOCKS = 512  # to aim for: about two waves, at two for each SM of an A100 or H100


class Plan(NamedTuple):
    schedule: Schedule
    line_positions: jax.Array
    pool_rows: jax.Array  # where each new key and value goes; past the pool for padding


@dataclass(frozen=True)
class GpuAttention(XlaAttention):
    name = "gpu"
    compute_capability: float = 9.0

    def unsupported(self, shape: AttentionShape) -> str | None:
        if self.dtype not in (jnp.bfloat16, jnp.float16):
            return f"it needs bfloat16 or float16, not {self.dtype}"
        if self.fp8_cache and self.compute_capability < 9:
            return "it reads an fp8 KV cache only from compute capability 9.0 on"
        if (value_dim := shape.latent_dim or shape.head_dim) > HEAD_DIMS[-1]:
            return f"it needs heads of {HEAD_DIMS[-1]} or less, not {value_dim}"
        if shape.head_dim > WIDEST_ROW:
            return f"it needs latent rows of {WIDEST_ROW} or less, not {shape.head_dim}"
        if self.page_size % STRIP:
            return f"it needs a page size that is a multiple of {STRIP}, not {self.page_size}"
        if self._config(shape).stages < 1:
            return (
                f"this card's shared memory is too small for heads of {shape.head_dim} "
                f"with a {self.kv_dtype} cache"
            )
        return None

    def cache_shape(
        self, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0
    ) -> jax.ShapeDtypeStruct:
        # A head's keys and values in a page are one run of memory.
        runs, width = 1 if latent_dim else 2, _key_width(head_dim, latent_dim)
        shape = pages, kv_heads, runs, self.page_size, width
        return jax.ShapeDtypeStruct(shape, self.kv_dtype)

    def with_plan(self, metadata: AttentionMetadata, shape: AttentionShape) -> AttentionMetadata:
        if reason := self.unsupported(shape):
            raise ValueError(f"The GPU attention kernel cannot run: {reason}")
        config, group = self._config(shape), shape.heads // shape.kv_heads
        context = metadata.page_table.shape[1] * self.page_size
        thread_blocks = THREAD_BLOCKS // 2 if config.is_wide else THREAD_BLOCKS
        aim = -(-thread_blocks // (shape.kv_heads * config.slabs))
        if self.batch_invariant:  # no context is split, since the cuts would depend on the batch
            aim = 1
        page_runs = len(config.widths) * shape.kv_heads
        runs = metadata.pages[:, None] * page_runs + jnp.arange(page_runs)
        rows = runs * self.page_size + metadata.positions[:, None] % self.page_size
        is_real = jnp.arange(len(rows))[:, None] < metadata.num_tokens
        newest, is_causal = metadata.positions, shape.params.is_causal
        if not is_causal:  # every token sees what its sequence's last does
            newest = jnp.repeat(
                metadata.seq_lens - 1, metadata.query_lens, total_repeat_length=len(rows)
            )
        plan = Plan(
            schedule=schedule(
                metadata, group, config.window, config.block, context, aim, is_causal
            ),
            line_positions=jnp.pad(jnp.repeat(newest, group), (0, TILE)),
            pool_rows=jnp.where(is_real, rows, jnp.iinfo(jnp.int32).max).ravel(),
        )
        return metadata._replace(plan=plan)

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
        (tokens, heads, head_dim), kv_heads = queries.shape, keys.shape[1]
        shape = AttentionShape(heads, kv_heads, head_dim, params, latent_dim=latent_dim)
        plan: Plan = metadata.plan or self.with_plan(metadata, shape).plan
        group, width = heads // kv_heads, cache.shape[-1]

        def by_line(per_head: jax.Array) -> jax.Array:
            """From [tokens, heads, ...] to [KV heads, lines and a tile of padding, ...]."""
            rest = per_head.shape[2:]
            grouped = per_head.reshape(tokens, kv_heads, group, *rest).swapaxes(0, 1)
            padding = [(0, 0), (0, TILE)] + [(0, 0)] * len(rest)
            return jnp.pad(grouped.reshape(kv_heads, -1, *rest), padding)

        def on_each_line(per_head: jax.Array | None) -> jax.Array | None:
            if per_head is None:
                return None
            return by_line(jnp.tile(per_head.astype(jnp.float32), (tokens, 1)))

        # Whole rows of a flat view are scattered, so that XLA does not change the pool's layout.
        fresh = jnp.stack([keys] if values is None else [keys, values], 2).reshape(-1, head_dim)
        fresh = self.to_kv_dtype(pad_to(fresh, (len(fresh), width)))
        flat = cache.reshape(-1, width).at[plan.pool_rows].set(fresh, mode="drop")
        cache = flat.reshape(cache.shape)
        inputs = Inputs(
            plan.schedule.jobs,
            metadata.page_table,
            cache,
            by_line(pad_to(queries.astype(self.dtype), (tokens, heads, width))),
            plan.line_positions,
            on_each_line(params.slopes),
            on_each_line(params.sinks),
        )
        results, log_totals = run_jobs(self._config(shape), inputs)
        out = merge(plan.schedule, results, log_totals, group)[..., : latent_dim or head_dim]
        return out.reshape(tokens, heads, -1).astype(queries.dtype), cache

    def _config(self, shape: AttentionShape) -> Config:
        return Config(
            dtype=self.dtype,
            head_dim=_key_width(shape.head_dim, shape.latent_dim),
            value_dim=bucket_for(shape.latent_dim or shape.head_dim, HEAD_DIMS),
            is_latent=shape.latent_dim > 0,
            page_size=self.page_size,
            card=Card(self.compute_capability),
            scale=shape.params.scale,
            soft_cap=shape.params.soft_cap,
            window=shape.params.window,
            kv_dtype=self.kv_dtype,
        )


def _key_width(head_dim: int, latent_dim: int) -> int:
    """That of the values, or more for a latent row."""
    return max(
        bucket_for(latent_dim or head_dim, HEAD_DIMS), -(-head_dim // ROW_MULTIPLE) * ROW_MULTIPLE
    )
