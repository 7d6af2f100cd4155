"""The KV cache on the device. Its shapes all come from a CacheLayout, through this module."""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from jaxinfer.kernels.interfaces import AttentionBackend, AttentionMetadata, AttentionShape
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.cache_specs import blocks_for
from jaxinfer.scheduling.plan import StepInputs

Pools = list[list[Any]]  # the arrays of each pool, on one device


class PageFormat(NamedTuple):
    backend: AttentionBackend
    kv_heads: int
    head_dim: int


def pool_shapes(layout: CacheLayout, num_blocks: int) -> Pools:
    return [
        backend.pool_shapes(pool.depth, num_blocks * pool.width, kv_heads, head_dim)
        for pool, (backend, kv_heads, head_dim) in zip(layout.pools, _formats(layout), strict=True)
    ]


def allocate_pools(layout: CacheLayout, num_blocks: int) -> Pools:
    pools = zip(_formats(layout), pool_shapes(layout, num_blocks), strict=True)
    return [list(map(page.backend.allocate, shapes)) for page, shapes in pools]


def block_bytes(layout: CacheLayout) -> int:
    """On one device, for each of `num_blocks`."""
    return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(pool_shapes(layout, 1)))


def page_table_shape(layout: CacheLayout, num_slots: int, max_length: int) -> tuple[int, int]:
    """The tables are stacked, so a layer picks its own by row numbers, and nothing is copied."""
    return layout.num_tables * num_slots, blocks_for(max_length, layout.block_size)


def table_rows(layout: CacheLayout, page_table: jax.Array, slots: jax.Array) -> jax.Array:
    """[tables, *slots.shape]: the rows of these slots in each of the stacked tables."""
    first_rows = jnp.arange(0, len(page_table), len(page_table) // layout.num_tables)
    return jnp.add.outer(first_rows, slots)


class KVCache:
    """The cache during one forward pass. Each layer reads its part, and writes it back."""

    def __init__(
        self, layout: CacheLayout, pools: Pools, page_table: jax.Array, inputs: StepInputs
    ) -> None:
        self.pools = list(pools)
        self._layout = layout
        self._backends = [page.backend for page in _formats(layout)]
        # The table is updated from the step's own tokens: a whole one is too large to send.
        num_tokens = inputs.query_lens.sum()
        is_real = jnp.arange(len(inputs.positions)) < num_tokens
        rows = jnp.where(is_real, table_rows(layout, page_table, inputs.token_slots), 2**30)
        columns = inputs.positions // layout.block_size
        self.page_table = page_table.at[rows, columns].set(inputs.pages, mode="drop")
        self._metadata = [
            AttentionMetadata(
                num_tokens=num_tokens,
                positions=inputs.positions,
                pages=inputs.pages[table],
                slots=slots,
                query_lens=inputs.query_lens,
                seq_lens=inputs.seq_lens,
                page_table=self.page_table,
            )
            for table, slots in enumerate(table_rows(layout, page_table, inputs.slots))
        ]
        self._planned: dict[tuple[int, AttentionShape], AttentionMetadata] = {}

    def read(self, layer: int, shape: AttentionShape) -> tuple[Any, AttentionMetadata]:
        pool, level, table = self._layout.layers[layer]
        backend, depth = self._backends[pool], self._layout.pools[pool].depth
        if (table, shape) not in self._planned:
            self._planned[table, shape] = backend.with_plan(self._metadata[table], shape)
        return backend.layer_cache(self.pools[pool], level, depth), self._planned[table, shape]

    def write(self, layer: int, cache: Any) -> None:
        pool, level, _ = self._layout.layers[layer]
        self.pools[pool] = self._backends[pool].updated_pool(self.pools[pool], level, cache)


def _formats(layout: CacheLayout) -> list[PageFormat]:
    return [cast(PageFormat, pool.page_format) for pool in layout.pools]
