"""Latent attention on a TPU, through our Pallas kernel, which reads the pages in place.

tokamax has one for the 7x, which we cannot serve with. It keeps the whole page table in scalar
memory, which DeepSeek's context overflows, and one decode's NaN reaches the next decode.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from jaxinfer.kernels.tpu.attention_latent_kernel import Config, Tiles, attend_tiles
from jaxinfer.kernels.weight import pad_to
from jaxinfer.kernels.xla.attention import XlaAttention

LANES = 128
SUBLANE_BYTES = 32  # of a column in a vector register
DECODE_BLOCK, PREFILL_BLOCK = 1024, 512  # tokens in one fetch
PREFILL_LINES = 512  # in a tile: enough arithmetic for each row that is fetched
INVARIANT_LINES = 128  # in a tile, where decodes take the prefills' path


class Plan(NamedTuple):
    decodes: Tiles
    prefills: Tiles
    page_table: jax.Array  # of this step's sequences
    pool_rows: jax.Array  # where each new row goes; past the pool for padding


@dataclass(frozen=True)
class TpuLatentAttention(XlaAttention):
    name = "tpu"

    def unsupported(self, shape: AttentionShape) -> str | None:
        if shape.has_sinks or shape.params != AttentionParams(shape.params.scale):
            return "its latent attention has no window, soft cap, ALiBi or sinks"
        if self.page_size % (multiple := SUBLANE_BYTES // self.kv_dtype.itemsize):
            return f"its latent attention needs a page size that is a multiple of {multiple}"
        return None

    def cache_shape(
        self, pages: int, kv_heads: int, head_dim: int, latent_dim: int = 0
    ) -> jax.ShapeDtypeStruct:
        shape = pages, self.page_size, _round_up(head_dim, LANES)
        return jax.ShapeDtypeStruct(shape, self.kv_dtype)

    def with_plan(self, metadata: AttentionMetadata, shape: AttentionShape) -> AttentionMetadata:
        table = metadata.page_table[metadata.slots]
        rows = metadata.pages * self.page_size + metadata.positions % self.page_size
        is_real = jnp.arange(len(rows)) < metadata.num_tokens
        is_prefill = metadata.query_lens > (0 if self.batch_invariant else 1)
        plan = Plan(
            decodes=_tiles(metadata, metadata.query_lens == 1, 1),
            prefills=_tiles(metadata, is_prefill, self._prefill_tile(shape.heads)),
            page_table=pad_to(table, (len(table), _round_up(table.shape[1], LANES)))[:, None],
            pool_rows=jnp.where(is_real, rows, jnp.iinfo(jnp.int32).max),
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
        (tokens, heads, head_dim), width = queries.shape, cache.shape[2]
        shape = AttentionShape(heads, 1, head_dim, params, latent_dim=latent_dim)
        plan: Plan = metadata.plan or self.with_plan(metadata, shape).plan
        # Whole rows of a flat view are scattered, so that XLA does not change the pool's layout.
        fresh = self.to_kv_dtype(pad_to(keys[:, 0], (tokens, width)))
        flat = cache.reshape(-1, width).at[plan.pool_rows].set(fresh, mode="drop")
        cache = flat.reshape(cache.shape)

        tile = self._prefill_tile(heads)
        lines = tokens + tile, self._padded_heads(heads)
        padded = pad_to(queries.astype(self.dtype), (*lines, width))
        out = jnp.zeros((*lines, _round_up(latent_dim, LANES)), self.dtype)
        passes = [] if self.batch_invariant else [(plan.decodes, 1, DECODE_BLOCK)]
        if self.batch_invariant or tokens > 1:
            passes.append((plan.prefills, tile, PREFILL_BLOCK))
        for tiles, size, block in passes:
            config = Config(size, -(-block // self.page_size), params.scale)
            out = attend_tiles(config, tiles, plan.page_table, cache, padded, out)
        return out[:tokens, :heads, :latent_dim].astype(queries.dtype), cache

    def _padded_heads(self, heads: int) -> int:
        """To whole registers, so that tokens and heads become lines without being moved."""
        return _round_up(heads, SUBLANE_BYTES // self.dtype.itemsize)

    def _prefill_tile(self, heads: int) -> int:
        lines = INVARIANT_LINES if self.batch_invariant else PREFILL_LINES
        return max(lines // self._padded_heads(heads), 1)


def _tiles(metadata: AttentionMetadata, is_chosen: jax.Array, size: int) -> Tiles:
    """Cuts the chosen sequences into tiles of `size` tokens."""
    counts, tokens = metadata.query_lens, len(metadata.positions)
    tiles = jnp.where(is_chosen, -(-counts // size), 0)
    ends, numbers = jnp.cumsum(tiles), jnp.arange(min(tokens // size + len(counts), tokens))
    row = jnp.minimum(jnp.sum(ends <= numbers[:, None], 1), len(counts) - 1)
    offsets = (numbers - (ends - tiles)[row]) * size
    positions = (metadata.seq_lens - counts)[row] + offsets
    return Tiles(
        used=ends[-1:],
        slot=row,
        first_token=(jnp.cumsum(counts) - counts)[row] + offsets,
        first_position=positions,
        length=jnp.minimum(positions + size, metadata.seq_lens[row]),
    )


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
