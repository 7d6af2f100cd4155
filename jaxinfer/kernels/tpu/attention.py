"""TPU attention: tokamax's ragged paged attention, which also writes the new keys and values."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import tokamax

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from jaxinfer.kernels.xla.attention import XlaAttention
from jaxinfer.platform.private import tpu_attention_blocks

LANES = 128
KV_BLOCK = 512  # tokens that the kernel fetches at once
USUAL_TOKEN_BYTES = 4096  # of keys and values on one device: eight heads of 128

# tokamax has no tuned block sizes for this kernel, and says so at length for each bucket.
logging.getLogger("absl").addFilter(lambda record: "Autotuning cache miss" not in str(record.msg))


@dataclass(frozen=True)
class TpuAttention(XlaAttention):
    name = "tpu"
    implementation: Literal["mosaic_tpu", "reference"] = "mosaic_tpu"

    def unsupported(self, shape: AttentionShape) -> str | None:
        if shape.params.slopes is not None:
            return "it has no ALiBi"
        if KV_BLOCK % self.page_size or self.page_size < 16:
            return f"its pages hold a power of two of tokens, from 16 to {KV_BLOCK}"
        return None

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
        metadata: AttentionMetadata,
        params: AttentionParams,
    ) -> tuple[jax.Array, jax.Array]:
        # The kernel masks other sequences' scores, but only multiplies their values by zero. So
        # a NaN is moved from the value to the key, where it can harm only its own sequence.
        finite = jnp.isfinite(values)
        keys, values = jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
        decodes, rows = jnp.sum(metadata.query_lens == 1), jnp.sum(metadata.query_lens > 0)
        return tokamax.ops.ragged_paged_attention(
            queries.astype(self.dtype),
            self.to_kv_dtype(keys),
            self.to_kv_dtype(values),
            cache,
            metadata.seq_lens,
            metadata.page_table[metadata.slots].ravel(),
            jnp.cumulative_sum(metadata.query_lens, include_initial=True),
            jnp.stack([decodes, decodes, rows]),
            sm_scale=params.scale,
            sliding_window=params.window or None,
            soft_cap=params.soft_cap or None,
            implementation=self.implementation,
            **_block_sizes(cache.size // len(cache) // self.page_size * cache.dtype.itemsize),
        )


def _block_sizes(token_bytes: int) -> dict[str, Any]:
    """tokamax's default blocks ignore the number of heads, and can overflow on-chip memory."""
    times = -(-token_bytes // USUAL_TOKEN_BYTES)
    if times == 1:
        return {}
    queries = 128 if times <= 4 else 64
    return {
        "decode_block_sizes": tpu_attention_blocks(
            bq_sz=1, bq_c_sz=1, bkv_sz=KV_BLOCK, batch_size=max(8 // times, 1)
        ),
        "prefill_block_sizes": tpu_attention_blocks(
            bq_sz=queries, bq_c_sz=64, bkv_sz=KV_BLOCK, batch_size=1
        ),
    }
