"""An encoder's attention on a TPU: JAX's flash attention, with a segment for each sequence.

tokamax's paged kernel is only causal. An encoder's sequences are whole in one step, so this needs
no cache.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import flash_attention as flash

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from jaxinfer.kernels.weight import pad_to
from jaxinfer.kernels.xla.attention import XlaAttention
from jaxinfer.kernels.xla.common import full_precision

LANES = 128
BLOCK = 512  # the most tokens in a block of queries or keys


@dataclass(frozen=True)
class TpuEncoderAttention(XlaAttention):
    name = "tpu"

    def unsupported(self, shape: AttentionShape) -> str | None:
        if self.batch_invariant:
            return "it sums an encoder's keys in blocks that depend on the batch"
        return f"it needs an encoder's heads of {LANES} or less" if shape.head_dim > LANES else None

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
        assert values is not None
        tokens, heads, head_dim = queries.shape
        padded = -(-tokens // LANES) * LANES
        # The padding is one more segment.
        segments = (jnp.arange(padded)[:, None] >= jnp.cumsum(metadata.query_lens)).sum(1)
        inputs = pad_to(jnp.stack([queries, keys, values]), (3, padded, heads, head_dim))
        # A mask would not stop a NaN, so one is taken out, and given back to its own sequence.
        is_finite = jnp.isfinite(inputs)
        is_broken = jax.ops.segment_max(
            ~is_finite.all((0, 2, 3)), segments, len(metadata.query_lens) + 1
        )
        by_head = jnp.where(is_finite, inputs, 0).astype(self.dtype).swapaxes(1, 2)
        block = math.gcd(padded, BLOCK)
        with jax.default_matmul_precision(full_precision(self.dtype)):
            mixed = flash.flash_attention(
                *by_head[:, None],
                segment_ids=flash.SegmentIds(segments[None], segments[None]),
                sm_scale=params.scale,
                block_sizes=flash.BlockSizes(block, block, block, block_b=1),
            )
        mixed = jnp.where(is_broken[segments, None, None], jnp.nan, mixed[0].swapaxes(0, 1))
        return mixed[:tokens].astype(queries.dtype), cache
