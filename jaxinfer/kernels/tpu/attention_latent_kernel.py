"""Latent attention over paged rows, as a Pallas TPU kernel.

A tile is a few tokens of one sequence, with a line for each token and head. One loop takes every
tile through a running softmax, while the next block of rows, the next tile's queries and the page
table of the tile after that are on their way from HBM.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxinfer.kernels.xla.attention import NO_SCORE
from jaxinfer.kernels.xla.common import full_precision

Ref = Any  # Pallas has no public type that covers references and their views

TABLES = 3  # in scalar memory: of this tile, of the next, and one that is arriving
VMEM_BYTES = 32 << 20


class Config(NamedTuple):
    tile: int  # in tokens
    block_pages: int
    scale: float


class Tiles(NamedTuple):
    """In the order of their tokens. All but `used` are [tiles]."""

    used: jax.Array  # [1] how many
    slot: jax.Array
    first_token: jax.Array
    first_position: jax.Array
    length: jax.Array  # of the context that its last token sees


class _Buffers(NamedTuple):
    tables: Ref  # [TABLES, 1, pages in a context]
    queries: Ref  # [2, tile, heads, width]
    rows: Ref  # [2, pages in a block, page size, width]
    result: Ref  # [tile, heads, value width]
    largest: Ref  # [lines, 1]
    total: Ref  # [lines, 1]
    weighted: Ref  # [lines, value width]
    table_arrivals: Ref  # semaphores, one for each buffer
    query_arrivals: Ref
    row_arrivals: Ref
    departure: Ref


@functools.partial(jax.jit, static_argnums=0)  # so that equal layers are lowered once
def attend_tiles(
    config: Config,
    tiles: Tiles,
    page_table: jax.Array,  # [slots, 1, pages in a context]: only an untiled axis is cut anywhere
    pool: jax.Array,  # [pages, page size, width]
    queries: jax.Array,  # [tokens, heads, width]
    out: jax.Array,  # [tokens, heads, value width]
) -> jax.Array:
    """`out` with the tiles' results.

    A tile is read and written whole. So `queries` and `out` end with a tile of padding, and what
    follows a short tile's own tokens is overwritten.
    """
    (_, heads, width), value_width = queries.shape, out.shape[2]
    lines = config.tile * heads
    buffers = _Buffers(
        tables=pltpu.SMEM((TABLES, *page_table.shape[1:]), jnp.int32),
        queries=pltpu.VMEM((2, config.tile, heads, width), queries.dtype),
        rows=pltpu.VMEM((2, config.block_pages, *pool.shape[1:]), pool.dtype),
        result=pltpu.VMEM((config.tile, heads, value_width), out.dtype),
        largest=pltpu.VMEM((lines, 1), jnp.float32),
        total=pltpu.VMEM((lines, 1), jnp.float32),
        weighted=pltpu.VMEM((lines, value_width), jnp.float32),
        table_arrivals=pltpu.SemaphoreType.DMA((TABLES,)),
        query_arrivals=pltpu.SemaphoreType.DMA((2,)),
        row_arrivals=pltpu.SemaphoreType.DMA((2,)),
        departure=pltpu.SemaphoreType.DMA(()),
    )

    def latent_attention(*refs: Ref) -> None:
        scalars, (table, pool, queries, _, out, *scratch) = refs[: len(tiles)], refs[len(tiles) :]
        kernel = _Kernel(config, Tiles(*scalars), table, pool, queries, out, _Buffers(*scratch))
        pl.when(kernel.tiles.used[0] > 0)(kernel.run)

    in_hbm = pl.BlockSpec(memory_space=pltpu.HBM)
    return pl.pallas_call(
        latent_attention,
        out_shape=jax.ShapeDtypeStruct(out.shape, out.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(tiles),
            grid=(1,),
            in_specs=[in_hbm] * 4,
            out_specs=in_hbm,
            scratch_shapes=list(buffers),
        ),
        input_output_aliases={len(tiles) + 3: 0},
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=VMEM_BYTES),
    )(*tiles, page_table, pool, queries, out)


@dataclass(frozen=True)
class _Kernel:
    config: Config
    tiles: Tiles
    page_table: Ref
    pool: Ref
    queries: Ref
    out: Ref
    buffers: _Buffers

    @property
    def page_size(self) -> int:
        return self.pool.shape[1]

    @property
    def block(self) -> int:
        return self.config.block_pages * self.page_size

    def run(self) -> None:
        count = self.tiles.used[0]
        self._table_copy(0).start()
        self._query_copy(0).start()
        pl.when(count > 1)(lambda: self._table_copy(1).start())
        self._table_copy(0).wait()
        self._copy_rows(0, 0, stage=0, wait=False)
        jax.lax.fori_loop(0, count, self._attend_tile, jnp.int32(0))
        self._result_copy(count - 1).wait()

    def _attend_tile(self, tile: jax.Array, stage: jax.Array) -> jax.Array:
        """Its first block is arriving in `stage`. Returns that of the next tile's."""
        buffers, count = self.buffers, self.tiles.used[0]
        blocks = pl.cdiv(self.tiles.length[tile], self.block)
        pl.when(tile + 2 < count)(lambda: self._table_copy(tile + 2).start())

        @pl.when(tile + 1 < count)
        def _() -> None:
            self._query_copy(tile + 1).start()
            self._table_copy(tile + 1).wait()

        def add_block(block: jax.Array, stage: jax.Array) -> jax.Array:
            is_last = block + 1 == blocks
            following = jnp.where(is_last, tile + 1, tile), jnp.where(is_last, 0, block + 1)
            pl.when(following[0] < count)(lambda: self._copy_rows(*following, 1 - stage, False))
            self._copy_rows(tile, block, stage, wait=True)
            pl.when(is_last)(lambda: self._clear_unseen(tile, block, stage))
            self._add_block(tile, block, stage)
            return 1 - stage

        buffers.largest[...] = jnp.full(buffers.largest.shape, NO_SCORE, jnp.float32)
        for sums in (buffers.total, buffers.weighted):
            sums[...] = jnp.zeros(sums.shape, jnp.float32)
        self._query_copy(tile).wait()
        stage = jax.lax.fori_loop(0, blocks, add_block, stage)
        # This frees the buffer, and keeps the overlapping writes in order.
        pl.when(tile > 0)(lambda: self._result_copy(tile - 1).wait())
        result = buffers.weighted[...] / buffers.total[...]
        buffers.result[...] = result.reshape(buffers.result.shape).astype(buffers.result.dtype)
        self._result_copy(tile).start()
        return stage

    def _add_block(self, tile: jax.Array, block: jax.Array, stage: jax.Array) -> None:
        buffers, (_, heads, width) = self.buffers, self.queries.shape
        queries = buffers.queries[jax.lax.rem(tile, 2)].reshape(-1, width)
        rows = buffers.rows[stage].astype(queries.dtype).reshape(-1, width)
        product = functools.partial(
            jax.lax.dot_general,
            precision=full_precision(queries.dtype),
            preferred_element_type=jnp.float32,
        )
        scores = product(queries, rows, (((1,), (1,)), ((), ()))) * self.config.scale
        lines, keys = (jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
        ahead = keys + (block * self.block - self.tiles.first_position[tile])
        scores = jnp.where(ahead * heads <= lines, scores, NO_SCORE)  # a token has `heads` lines
        largest = jnp.maximum(buffers.largest[...], scores.max(1, keepdims=True))
        weights, decay = jnp.exp(scores - largest), jnp.exp(buffers.largest[...] - largest)
        values = rows[:, : buffers.weighted.shape[1]]
        part = product(weights.astype(values.dtype), values, (((1,), (0,)), ((), ())))
        buffers.largest[...] = largest
        buffers.total[...] = buffers.total[...] * decay + weights.sum(1, keepdims=True)
        buffers.weighted[...] = buffers.weighted[...] * decay + part

    def _clear_unseen(self, tile: jax.Array, block: jax.Array, stage: jax.Array) -> None:
        """A weight of zero would not cancel a NaN that another sequence left after the context."""
        pages, dtype = self.buffers.rows.at[stage], self.pool.dtype
        last = self._pages_in(tile, block) - 1
        seen = self.tiles.length[tile] - block * self.block - last * self.page_size
        # Narrow types hold neighbouring rows in one word, the earliest in the lowest bits.
        words = pltpu.bitcast(pages[last], jnp.int32)
        word_rows = jax.lax.broadcasted_iota(jnp.int32, words.shape, 0)
        bits = jnp.maximum(seen * 8 * dtype.itemsize - word_rows * 32, 0)
        kept = jnp.where(bits < 32, words & ((1 << jnp.minimum(bits, 31)) - 1), words)
        pages[last] = pltpu.bitcast(kept, dtype)

        @pl.loop(last + 1, self.config.block_pages)
        def _(page: jax.Array) -> None:
            pages[page] = pltpu.bitcast(jnp.zeros(words.shape, jnp.int32), dtype)

    def _pages_in(self, tile: Any, block: Any) -> jax.Array:
        pages = pl.cdiv(self.tiles.length[tile] - block * self.block, self.page_size)
        return jnp.minimum(pages, self.config.block_pages)

    def _copy_rows(self, tile: Any, block: Any, stage: Any, wait: bool) -> None:
        buffers, first = self.buffers, block * self.config.block_pages

        @pl.loop(0, self._pages_in(tile, block))
        def _(index: jax.Array) -> None:
            page = buffers.tables[jax.lax.rem(tile, TABLES), 0, first + index]
            copy = pltpu.make_async_copy(
                self.pool.at[page], buffers.rows.at[stage, index], buffers.row_arrivals.at[stage]
            )
            (copy.wait if wait else copy.start)()

    def _table_copy(self, tile: Any) -> Any:
        source, stage = self.page_table.at[self.tiles.slot[tile]], jax.lax.rem(tile, TABLES)
        return pltpu.make_async_copy(
            source, self.buffers.tables.at[stage], self.buffers.table_arrivals.at[stage]
        )

    def _query_copy(self, tile: Any) -> Any:
        source, stage = self.queries.at[self._tokens(tile)], jax.lax.rem(tile, 2)
        return pltpu.make_async_copy(
            source, self.buffers.queries.at[stage], self.buffers.query_arrivals.at[stage]
        )

    def _result_copy(self, tile: Any) -> Any:
        target = self.out.at[self._tokens(tile)]
        return pltpu.make_async_copy(self.buffers.result, target, self.buffers.departure)

    def _tokens(self, tile: Any) -> Any:
        return pl.ds(self.tiles.first_token[tile], self.config.tile)
