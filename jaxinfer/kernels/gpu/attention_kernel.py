"""The attention kernel: one warpgroup takes one job and one KV head through a running softmax.

Keys and values stream from their pages into a ring in shared memory, ahead of the arithmetic.
Results too wide for a warpgroup's registers are cut into slabs, with a warpgroup for each.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.kernels.gpu.attention_config import STRIP, Config
from jaxinfer.kernels.gpu.common import COMPILER_PARAMS, Ref, wait_for_stage
from jaxinfer.kernels.gpu.grid import flat_grid, grid_indices
from jaxinfer.kernels.gpu.schedule import TILE, Jobs
from jaxinfer.kernels.xla.attention import NO_SCORE
from jaxinfer.platform.private import relabel_mosaic_registers

WARPGROUP = 128  # threads; the merge needs an element of a line for each
LOG2_E = math.log2(math.e)  # scores are kept in base 2, which the hardware exponentiates


class Inputs(NamedTuple):
    """Arrays for `run_jobs`, and references to them in the kernel.

    The lines are followed by TILE more, since a tile is read whole wherever it starts.
    """

    jobs: Jobs
    page_table: Ref  # [slots, pages in a context]
    pool: Ref  # [pages, KV heads, 2 or 1, page size, head_dim]
    queries: Ref  # [KV heads, lines, head_dim]
    positions: Ref  # [lines]
    slopes: Ref | None  # [KV heads, lines]
    sinks: Ref | None  # [KV heads, lines]


@functools.partial(jax.jit, static_argnums=0)  # so that equal layers are lowered once
def run_jobs(config: Config, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    """Each job's softmax over its own blocks, and the base-2 logarithm of its denominator.

    They are [jobs, KV heads, TILE, value_dim or more] and [jobs, KV heads, TILE], and arbitrary
    outside a job's lines and past value_dim.
    """
    jobs, kv_heads = len(inputs.jobs.slot), len(inputs.queries)
    blocks = [(config.block, width) for width in config.widths]
    barriers = plgpu.Barrier(num_arrivals=config.copies, num_barriers=config.stages)
    scratch = [
        config.shared(TILE, config.head_dim),
        [config.shared(config.stages, *block, dtype=config.kv_dtype) for block in blocks],
        [config.shared(*block) for block in blocks if config.widens],
        *([barriers] if config.card.has_tma else []),
    ]
    leaves, structure = jax.tree.flatten(
        inputs._replace(pool=inputs.pool.reshape(-1, config.piece, config.head_dim))
    )

    def paged_attention(*refs: Ref) -> None:
        given = jax.tree.unflatten(structure, refs[: len(leaves)])
        results, log_totals, tile, *ring_refs = refs[len(leaves) :]
        # A head's slabs are neighbours, so that the second finds the keys in the L2 cache.
        index, head, slab = grid_indices(kv_heads, config.slabs)
        columns = pl.ds(slab * config.slab, config.slab)
        job = Jobs(*(field[index] for field in given.jobs))

        @pl.when(job.blocks > 0)
        def _() -> None:
            ring = _Ring(config, given, job, head, columns, *ring_refs)
            result, log_total = _attend(config, given, job, head, ring, tile)

            @pl.when(slab == 0)
            def _() -> None:
                log_totals[index, head] = log_total

            out = results.at[index, head, :, columns]
            _store_lines(config, result, job.lines, tile.at[:, : config.slab], out)

    return plgpu.kernel(
        paged_attention,
        out_type=(
            jax.ShapeDtypeStruct(
                (jobs, kv_heads, TILE, max(config.value_dim, WARPGROUP)), config.dtype
            ),
            jax.ShapeDtypeStruct((jobs, kv_heads, TILE), jnp.float32),
        ),
        scratch_types=scratch,
        **flat_grid(jobs, kv_heads, config.slabs),
        compiler_params=COMPILER_PARAMS,
    )(*leaves)


@dataclass(frozen=True)
class _Ring:
    """Brings a job's blocks into shared memory. Its n-th block uses stage n % stages."""

    config: Config
    inputs: Inputs
    job: Jobs
    head: jax.Array
    columns: pl.Slice  # of the values: this warpgroup's slab
    buffers: list[Ref]  # [stages, block, width] for each of `config.widths`
    wide: list[Ref]  # [block, width] likewise, for an fp8 cache
    barriers: Ref = None  # [stages], with TMA

    def start(self, turn: jax.Array) -> jax.Array:
        """The position of the first token of a turn's block."""
        return (self.job.first_block + turn) * self.config.block

    def fetch(self, turn: jax.Array) -> None:
        config, job = self.config, self.job
        stage = jax.lax.rem(turn, config.stages)
        pieces_in_page, kv_heads = config.page_size // config.piece, self.inputs.queries.shape[0]
        offsets, sources = range(0, config.block, config.piece), []
        # All look-ups come before any copy, so that their latencies overlap.
        for offset in offsets:
            # Pages outside the tile's range may be another's, so the nearest piece is read.
            position = jnp.minimum(jnp.maximum(self.start(turn) + offset, job.oldest), job.newest)
            page = self.inputs.page_table[job.slot, jax.lax.div(position, config.page_size)]
            piece = jax.lax.rem(jax.lax.div(position, config.piece), pieces_in_page)
            run = (page * kv_heads + self.head) * len(self.buffers)
            sources.append(run * pieces_in_page + piece)
        for offset, source in zip(offsets, sources, strict=True):
            for half, ring in enumerate(self.buffers):
                columns = self.columns if half else slice(None)
                plgpu.copy_gmem_to_smem(
                    self.inputs.pool.at[source + half * pieces_in_page, :, columns],
                    ring.at[stage, pl.ds(offset, config.piece)],
                    self.barriers.at[stage] if config.card.has_tma else None,
                    oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
                )

    def wait(self, turn: jax.Array) -> tuple[Ref, Ref]:
        """A turn's keys and values. Values that the tile does not see are zero."""
        config, job = self.config, self.job
        stage = jax.lax.rem(turn, config.stages)
        wait_for_stage(self.barriers, turn, job.blocks, config.stages, config.copies)
        blocks, start = [buffer.at[stage] for buffer in self.buffers], self.start(turn)
        if config.widens:
            blocks = [self._widened(*pair) for pair in zip(blocks, self.wide, strict=True)]
            plgpu.commit_smem()
        keys, values = blocks[0], blocks[0].at[:, self.columns] if config.is_latent else blocks[1]

        # A weight of zero would not stop a stale NaN. Stale keys are masked with their scores.
        @pl.when((start < job.oldest) | (start + config.block - 1 > job.newest))
        def _() -> None:
            layout = config.strip_layout(config.slab)
            lines = plgpu.broadcasted_iota(jnp.int32, (STRIP, config.slab), 0, layout=layout)
            for offset in range(0, config.block, STRIP):
                strip, places = values.at[pl.ds(offset, STRIP)], lines + (start + offset)
                seen = (places >= job.oldest) & (places <= job.newest)
                strip[...] = jnp.where(seen, plgpu.load(strip, layout=layout), 0)
            if config.card.has_tma:
                plgpu.commit_smem()

        return keys, values

    def _widened(self, narrow: Ref, wide: Ref) -> Ref:
        layout = self.config.strip_layout(wide.shape[1])
        for offset in range(0, self.config.block, STRIP):
            strip = plgpu.load(narrow.at[pl.ds(offset, STRIP)], layout=layout, optimized=False)
            wide[pl.ds(offset, STRIP)] = strip.astype(jnp.float32).astype(self.config.dtype)
        return wide

    def refill(self, turn: jax.Array) -> None:
        """Hands the stage of a finished turn to the next block that needs it."""

        @pl.when(turn + self.config.stages < self.job.blocks)
        def _() -> None:
            if self.config.card.has_tma and not self.config.card.has_wgmma:
                plgpu.commit_smem()  # TMA does not wait for ordinary reads of the stage
            self.fetch(turn + self.config.stages)


def _attend(
    config: Config, inputs: Inputs, job: Jobs, head: jax.Array, ring: _Ring, tile: Ref
) -> tuple[jax.Array, jax.Array]:
    """Lines past the job's own hold other sequences' queries. Lines never affect each other."""
    pl.loop(0, jnp.minimum(job.blocks, config.stages))(ring.fetch)
    layout, line_layout = config.layout, config.layout.reduce(1)
    lines, shape = pl.ds(job.first_line, TILE), (TILE, config.block)
    tile[...] = plgpu.load(inputs.queries.at[head, lines], layout=layout, optimized=False)
    if config.card.has_wgmma:
        plgpu.commit_smem()
    positions = plgpu.load(inputs.positions.at[lines], layout=line_layout, optimized=False)
    if inputs.slopes is not None:
        slopes = plgpu.load(inputs.slopes.at[head, lines], layout=line_layout, optimized=False)

    def across(per_line: jax.Array, width: int) -> jax.Array:
        return plgpu.layout_cast(jax.lax.broadcast_in_dim(per_line, (TILE, width), [0]), layout)

    def add_block(turn: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        largest, total, weighted = carry
        keys, values = ring.wait(turn)
        scores = _query_products(config, tile, keys)
        if config.soft_cap:
            scores = _tanh(scores * (config.scale / config.soft_cap)) * (config.soft_cap * LOG2_E)
        else:
            scores *= config.scale * LOG2_E
        places = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout)
        distances = across(positions - ring.start(turn), config.block) - places
        if inputs.slopes is not None:
            scores -= across(slopes * LOG2_E, config.block) * distances.astype(jnp.float32)
        seen = (distances >= 0) & (distances < config.window) if config.window else distances >= 0
        scores = jnp.where(seen, scores, -jnp.inf)
        new_largest = jnp.maximum(largest, scores.max(1))
        weights = jnp.exp2(scores - across(new_largest, config.block))
        decay = jnp.exp2(largest - new_largest)
        weighted *= across(decay, config.slab)
        weighted = _add_product(config, weighted, weights.astype(config.dtype), values)
        ring.refill(turn)
        return new_largest, total * decay + weights.sum(1), weighted

    # The softmax starts with one key that has no value. In a tile's first job, that is the sink.
    largest = plgpu.layout_cast(jnp.full(TILE, NO_SCORE, jnp.float32), line_layout)
    if inputs.sinks is not None:
        sinks = plgpu.load(inputs.sinks.at[head, lines], layout=line_layout, optimized=False)
        is_first = job.first_block * config.block <= job.oldest
        largest = jnp.maximum(largest, sinks * LOG2_E + jnp.where(is_first, 0.0, -jnp.inf))
    start = (
        largest,
        plgpu.layout_cast(jnp.ones(TILE, jnp.float32), line_layout),
        plgpu.layout_cast(jnp.zeros((TILE, config.slab), jnp.float32), layout),
    )
    largest, total, weighted = jax.lax.fori_loop(0, job.blocks, add_block, start)
    return weighted * across(1 / total, config.slab), largest + jnp.log2(total)


def _tanh(x: jax.Array) -> jax.Array:
    """The hardware's own has 11 good bits, and a cap of 50 would magnify its error."""
    return 1 - 2 / (jnp.exp2(x * (2 * LOG2_E)) + 1)


def _query_products(config: Config, queries: Ref, keys: Ref) -> jax.Array:
    shape, transposed = (TILE, config.block), keys.transpose((1, 0))
    if config.card.has_wgmma:

        def multiply(accumulator: Ref) -> jax.Array:
            plgpu.wgmma(accumulator, queries, transposed)
            return accumulator[...]

        return pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
    return plgpu.mma(
        plgpu.layout_cast(jnp.zeros(shape, jnp.float32), config.layout),
        plgpu.load(queries, layout=plgpu.Layout.MMA_LHS(config.dtype)),
        plgpu.load(transposed, layout=plgpu.Layout.MMA_RHS(config.dtype)),
    )


def _add_product(config: Config, total: jax.Array, weights: jax.Array, values: Ref) -> jax.Array:
    if config.card.has_wgmma:
        add = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, weights, values))
        return add(plgpu.ACC.init(total))
    return plgpu.mma(
        total,
        _as_left_operand(weights),
        plgpu.load(values, layout=plgpu.Layout.MMA_RHS(config.dtype)),
    )


def _as_left_operand(product: jax.Array) -> jax.Array:
    """Two neighbouring 16x8 results of mma are, register for register, one 16x16 left operand.

    Pallas knows no such cast, and would need a trip through shared memory.
    """
    source, target = plgpu.Layout.MMA_ACC(product.dtype), plgpu.Layout.MMA_LHS(product.dtype)
    result = plgpu.ShapeDtypeStruct(product.shape, product.dtype, target)

    def regroup(_: Any, fragments: Any) -> Any:
        return relabel_mosaic_registers(fragments, target.to_mgpu(), product.shape)

    return plgpu.inline_mgpu(arg_types=(source,), return_type=result)(regroup)(product)


def _store_lines(config: Config, result: jax.Array, lines: jax.Array, tile: Ref, out: Ref) -> None:
    """A decode fills few of a tile's lines. Shared memory lets it store just their strips."""
    tile[...] = result.astype(config.dtype)

    def store(strip: Any) -> None:
        out[strip] = plgpu.load(tile.at[strip], layout=config.strip_layout(config.slab))

    for offset in range(0, TILE, STRIP):
        pl.when(offset < lines)(functools.partial(store, pl.ds(offset, STRIP)))
