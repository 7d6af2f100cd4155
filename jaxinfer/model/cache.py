"""KV pages and recurrent states on the device. Their shapes all come from a CacheLayout."""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.interfaces import (
    AttentionBackend,
    AttentionMetadata,
    AttentionShape,
    StateMetadata,
)
from jaxinfer.scheduling.cache_layout import CacheLayout, LayerPlace, StatePlace
from jaxinfer.scheduling.cache_specs import blocks_for
from jaxinfer.scheduling.plan import StepInputs

Pools = list[list[Any]]  # the arrays of each pool, on one device


class PageFormat(NamedTuple):
    backend: AttentionBackend
    kv_heads: int
    head_dim: int
    latent_dim: int = 0


class StateFormat(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]  # of one sequence's float32 arrays in one layer


def pool_shapes(layout: CacheLayout, num_blocks: int) -> Pools:
    return [
        backend.pool_shapes(pool.depth, num_blocks * pool.width, *sizes)
        for pool, (backend, *sizes) in zip(layout.pools, _formats(layout), strict=True)
    ]


def state_shapes(layout: CacheLayout, num_states: int) -> Pools:
    """A state's layers are consecutive rows, so that it is copied as one slice."""
    return [
        [
            jax.ShapeDtypeStruct((num_states * pool.depth, *shape), jnp.float32)
            for shape in cast(StateFormat, pool.state_format).shapes
        ]
        for pool in layout.state_pools
    ]


def copy_state(layout: CacheLayout, states: Pools, source: jax.Array, target: jax.Array) -> Pools:
    return [
        [
            _copy_rows(array, source * pool.depth, target * pool.depth, pool.depth)
            for array in arrays
        ]
        for pool, arrays in zip(layout.state_pools, states, strict=True)
    ]


def copy_block(layout: CacheLayout, num_blocks: int, pools: Pools, pages: jax.Array) -> Pools:
    """`pages` is [page tables, 2]: from and to."""

    def copy_page(arrays: list[jax.Array], rows: jax.Array) -> tuple[list[jax.Array], None]:
        return [_copy_rows(array, rows[0], rows[1], 1) for array in arrays], None

    copied = []
    for index, (pool, arrays) in enumerate(zip(layout.pools, pools, strict=True)):
        tables = [table for group in layout.groups if group.pool == index for table in group.tables]
        # An array may hold several layers, each with all of the pool's pages.
        layers = np.arange(0, len(arrays[0]), num_blocks * pool.width)
        rows = (layers[:, None, None] + pages[np.array(tables)]).reshape(-1, 2)
        copied.append(jax.lax.scan(copy_page, arrays, rows)[0])
    return copied


def _copy_rows(array: jax.Array, source: jax.Array, target: jax.Array, count: int) -> jax.Array:
    # Fused into the write, the read could cost a copy of the whole pool.
    rows = jax.lax.dynamic_slice_in_dim(array, source, count)
    array, rows = jax.lax.optimization_barrier((array, rows))
    return jax.lax.dynamic_update_slice_in_dim(array, rows, target, 0)


def allocate_pools(layout: CacheLayout, num_blocks: int) -> Pools:
    pools = zip(_formats(layout), pool_shapes(layout, num_blocks), strict=True)
    return [list(map(page.backend.allocate, shapes)) for page, shapes in pools]


def block_bytes(layout: CacheLayout) -> int:
    """On one device, for each of `num_blocks`."""
    return _bytes(pool_shapes(layout, 1))


def state_bytes(layout: CacheLayout) -> int:
    """On one device, for each of `num_states`."""
    return _bytes(state_shapes(layout, 1))


def page_table_shape(layout: CacheLayout, num_slots: int, max_length: int) -> tuple[int, int]:
    """The tables are stacked, so a layer picks its own by row numbers, and nothing is copied."""
    return layout.num_tables * num_slots, blocks_for(max_length, layout.block_size)


def table_rows(layout: CacheLayout, page_table: jax.Array, slots: jax.Array) -> jax.Array:
    """[tables, *slots.shape]: the rows of these slots in each of the stacked tables."""
    first_rows = jnp.arange(0, len(page_table), len(page_table) // layout.num_tables)
    return jnp.add.outer(first_rows, slots)


class StepCache:
    """The cache during one forward pass. Each layer reads its part, and writes it back."""

    def __init__(
        self,
        layout: CacheLayout,
        pools: Pools,
        states: Pools,
        page_table: jax.Array,
        inputs: StepInputs,
    ) -> None:
        self.pools = list(pools)
        self.states = list(states)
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
        self._by_state = StateMetadata(
            num_tokens, inputs.states, inputs.query_lens, inputs.seq_lens
        )

    def read(self, layer: int, shape: Any) -> tuple[Any, Any]:
        """The `cache` and `metadata` that the layer's mixer takes. `shape` is the mixer's."""
        match self._layout.layers[layer]:
            case LayerPlace(pool, level, table):
                backend, depth = self._backends[pool], self._layout.pools[pool].depth
                if (table, shape) not in self._planned:
                    self._planned[table, shape] = backend.with_plan(self._metadata[table], shape)
                pages = backend.layer_cache(self.pools[pool], level, depth)
                return pages, self._planned[table, shape]
            case StatePlace(pool, level):
                rows = self._by_state.rows * self._layout.state_pools[pool].depth + level
                return self.states[pool], self._by_state._replace(rows=rows)
        return None, self._by_state  # a layer with no mixer needs only `num_tokens`

    def write(self, layer: int, cache: Any) -> None:
        match self._layout.layers[layer]:
            case LayerPlace(pool, level, _):
                self.pools[pool] = self._backends[pool].updated_pool(self.pools[pool], level, cache)
            case StatePlace(pool, _):
                self.states[pool] = list(cache)


def _bytes(shapes: Pools) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(shapes))


def _formats(layout: CacheLayout) -> list[PageFormat]:
    return [cast(PageFormat, pool.page_format) for pool in layout.pools]
