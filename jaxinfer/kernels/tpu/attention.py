"""TPU attention: tokamax's ragged paged attention, which also writes the new keys and values."""

import logging
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import tokamax

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from jaxinfer.kernels.weight import pad_to
from jaxinfer.kernels.xla.attention import XlaAttention
from jaxinfer.kernels.xla.common import full_precision
from jaxinfer.platform import private

LANES = 128
PAGE_SIZES = 16, 32, 64, 128, 256, 512
BLOCK_BYTES = 2 << 20  # of a decode's keys and values in one fetch
MAX_BLOCK_PAGES = 32  # each takes room in the schedule, which is in the small scalar memory
LEAST_TILE = 16  # tokens of a prefill that attend together
POSITION_DIGITS = 6  # in base 16, which even fp8 holds exactly
SLOPE_PARTS = 3  # bfloat16 numbers that sum to a float32

# tokamax has no tuned block sizes for this kernel, and says so at length for each bucket.
logging.getLogger("absl").addFilter(lambda record: "Autotuning cache miss" not in str(record.msg))
private.fit_tpu_attention_schedules()


@dataclass(frozen=True)
class TpuAttention(XlaAttention):
    name = "tpu"
    vmem_bytes: int = 64 << 20  # the chip's own memory, which holds the blocks
    has_alibi: bool = False

    def unsupported(self, shape: AttentionShape) -> str | None:
        if self.has_alibi and shape.params.soft_cap:
            return "it cannot apply ALiBi after a soft cap"
        if self.page_size not in PAGE_SIZES:
            return "its pages hold a power of two of tokens, from 16 to 512"
        return None

    def cache_shape(
        self, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0
    ) -> jax.ShapeDtypeStruct:
        layout = pages, self.page_size, kv_heads, self._width(head_dim), self.kv_dtype
        return jax.ShapeDtypeStruct(private.tpu_attention_cache_shape(*layout), self.kv_dtype)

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
        assert values is not None  # latent attention has a backend of its own
        tokens, heads, head_dim = queries.shape
        # The kernel masks other sequences' scores, but only multiplies their values by zero. So
        # a NaN is moved from the value to the key, where it can harm only its own sequence.
        finite = jnp.isfinite(values)
        keys, values = jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
        if self.has_alibi:
            queries, keys = _with_alibi(queries, keys, metadata.positions, params)
        width = self._width(head_dim)
        queries, keys, values = (pad_to(a, (*a.shape[:2], width)) for a in (queries, keys, values))
        decodes, rows = jnp.sum(metadata.query_lens == 1), jnp.sum(metadata.query_lens > 0)
        tallest = tokens
        if self.batch_invariant:  # the prefills' kernel takes the decodes too, in short tiles
            decodes, tallest = jnp.zeros_like(decodes), LEAST_TILE
        # With a sink, even one of no weight, the kernel clears its sums between prefills. It would
        # otherwise multiply them by zero, and pass a NaN on.
        sinks = jnp.full(heads, -jnp.inf, jnp.float32) if params.sinks is None else params.sinks
        token_bytes = cache[0, 0].size * cache.dtype.itemsize
        with jax.default_matmul_precision(full_precision(self.kv_dtype)):
            out, cache = tokamax.ops.ragged_paged_attention(
                # The softmax takes their type. In bfloat16, it would be 5% off at 128k tokens.
                queries.astype(jnp.float32),
                self.to_kv_dtype(keys),
                self.to_kv_dtype(values),
                cache,
                metadata.seq_lens,
                metadata.page_table[metadata.slots].ravel(),
                jnp.cumulative_sum(metadata.query_lens, include_initial=True),
                jnp.stack([decodes, decodes, rows]),
                attention_sink=jnp.asarray(sinks),
                sm_scale=params.scale,
                sliding_window=params.window or None,
                soft_cap=params.soft_cap or None,
                decode_block_sizes=self._decode_blocks(token_bytes, params.window),
                prefill_block_sizes=self._prefill_blocks(token_bytes, tallest, heads, width),
                implementation="mosaic_tpu",
            )
        return out[..., :head_dim], cache

    def _width(self, head_dim: int) -> int:
        alibi = POSITION_DIGITS * SLOPE_PARTS if self.has_alibi else 0
        return -(-(head_dim + alibi) // LANES) * LANES

    def _decode_blocks(self, token_bytes: int, window: int) -> Any:
        """The fewer KV heads a device has, the more tokens a fetch needs to reach full speed."""
        wanted = min(BLOCK_BYTES // token_bytes, MAX_BLOCK_PAGES * self.page_size, window or 2048)
        keys = max(_power_of_two_up_to(min(wanted, 2048)), 2 * LANES, self.page_size)
        sequences = _power_of_two_up_to(min(self._room // _kv_bytes(keys, token_bytes), 8))
        return private.tpu_attention_blocks(bq_sz=1, bq_c_sz=1, bkv_sz=keys, batch_size=sequences)

    def _prefill_blocks(self, token_bytes: int, tokens: int, heads: int, width: int) -> Any:
        keys = 512 if _kv_bytes(512, token_bytes) <= self._room // 2 else max(256, self.page_size)
        # For each head: three buffers of queries, two of results, and the running sums.
        query_bytes = heads * 4 * (8 * width + 4 * LANES + keys)
        fitting = (self._room - _kv_bytes(keys, token_bytes)) // query_bytes
        queries = max(_power_of_two_up_to(min(fitting, tokens, 4096 // heads, 256)), LEAST_TILE)
        chunk = min(queries, max(_power_of_two_up_to(2048 // heads), LEAST_TILE))
        return private.tpu_attention_blocks(bq_sz=queries, bq_c_sz=chunk, bkv_sz=keys, batch_size=1)

    @property
    def _room(self) -> int:
        return self.vmem_bytes * 3 // 4


def _kv_bytes(keys: int, token_bytes: int) -> int:
    """On the chip: three buffers, and the block that is unpacked for the products."""
    return 5 * keys * token_bytes


def _power_of_two_up_to(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def _with_alibi(
    queries: jax.Array, keys: jax.Array, positions: jax.Array, params: AttentionParams
) -> tuple[jax.Array, jax.Array]:
    """Extra dimensions, whose product adds slope x the key's position to each score.

    That is ALiBi up to a constant for each query, which a softmax ignores. Every factor is exact
    in bfloat16, since the matrix unit rounds to that.
    """
    places = 16 ** jnp.arange(POSITION_DIGITS)
    digits = jnp.tile(positions[:, None, None] // places % 16, (1, keys.shape[1], SLOPE_PARTS))
    rest, parts = params.slopes / params.scale, []
    for _ in range(SLOPE_PARTS):
        part = jax.lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
        parts.append(part[:, None] * places)
        rest -= part
    factors = jnp.tile(jnp.concatenate(parts, -1), (len(queries), 1, 1))
    return jnp.concatenate([queries, factors], -1), jnp.concatenate([keys, digits], -1)
