"""TPU attention: tokamax's ragged paged attention, which also writes the new keys and values."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import tokamax
from tokamax._src.ops.batched_rpa.api import BlockSizes

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams
from jaxinfer.kernels.xla import XlaKernels

LANES = 128
KV_BLOCK = 512  # tokens that the kernel fetches at once
USUAL_TOKEN_BYTES = 4096  # of keys and values on one device: eight heads of 128

# tokamax has no tuned block sizes for this kernel, and says so at length for each bucket.
logging.getLogger("absl").addFilter(lambda record: "Autotuning cache miss" not in str(record.msg))


@dataclass(frozen=True)
class TpuKernels(XlaKernels):
    name = "tpu"
    implementation: Literal["mosaic_tpu", "reference"] = "mosaic_tpu"

    def unsupported(
        self, heads: int, kv_heads: int, head_dim: int, scoring: AttentionParams
    ) -> str | None:
        if scoring.slopes is not None:
            return "it has no ALiBi"
        if KV_BLOCK % self.page_size or self.page_size < 16:
            return f"its pages hold a power of two of tokens, from 16 to {KV_BLOCK}"
        return None

    def grouped_linear(
        self, x: jax.Array, packed: jax.Array, outputs: int, sizes: jax.Array
    ) -> jax.Array:
        if packed.dtype.itemsize == 1:  # `ragged_dot` would need a wide copy of every expert
            return super().grouped_linear(x, packed, outputs, sizes)
        return jax.lax.ragged_dot(
            x.astype(self.dtype),
            packed,
            sizes,
            precision="highest" if self.dtype == jnp.float32 else None,
            preferred_element_type=jnp.float32,
        )

    def pack_expert(self, kernel: jax.Array) -> jax.Array:
        return self.pack(kernel) if kernel.dtype.itemsize == 1 else kernel.astype(self.dtype)

    def cache_shape(self, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        """Each head's key and value lie side by side, packed into 32-bit words."""
        packing = 4 // self.kv_dtype.itemsize
        token = -(-2 * kv_heads // packing), packing, -(-head_dim // LANES) * LANES
        return jax.ShapeDtypeStruct((pages, self.page_size, *token), self.kv_dtype)

    def attend(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        cache: jax.Array,
        batch: AttentionMetadata,
        scoring: AttentionParams,
    ) -> tuple[jax.Array, jax.Array]:
        # The kernel gives other sequences' values a weight of zero, which does not cancel a NaN.
        # Scores are masked outright, so the NaN moves to the key and spoils only its own sequence.
        finite = jnp.isfinite(values)
        keys, values = jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
        decodes, rows = jnp.sum(batch.counts == 1), jnp.sum(batch.counts > 0)
        return tokamax.ops.ragged_paged_attention(
            queries.astype(self.dtype),
            self.for_cache(keys),
            self.for_cache(values),
            cache,
            batch.lengths,
            batch.page_table[batch.slots].ravel(),
            jnp.cumulative_sum(batch.counts, include_initial=True),
            jnp.stack([decodes, decodes, rows]),
            sm_scale=scoring.scale,
            sliding_window=scoring.window or None,
            soft_cap=scoring.soft_cap or None,
            implementation=self.implementation,
            **_block_sizes(cache.size // len(cache) // self.page_size * cache.dtype.itemsize),
        )


def _block_sizes(token_bytes: int) -> dict[str, Any]:
    """tokamax's own take no account of the heads, and with many they overflow on-chip memory."""
    times = -(-token_bytes // USUAL_TOKEN_BYTES)
    if times == 1:
        return {}
    queries = 128 if times <= 4 else 64
    return {
        "decode_block_sizes": BlockSizes(
            bq_sz=1, bq_c_sz=1, bkv_sz=KV_BLOCK, batch_size=max(8 // times, 1)
        ),
        "prefill_block_sizes": BlockSizes(bq_sz=queries, bq_c_sz=64, bkv_sz=KV_BLOCK, batch_size=1),
    }
