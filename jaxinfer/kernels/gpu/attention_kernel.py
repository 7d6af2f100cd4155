"""The attention kernel: one warpgroup takes one job and one KV head through a running softmax.

Keys and values stream from their pages into a ring in shared memory, ahead of the arithmetic.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.kernels.gpu.common import COMPILER_PARAMS, Card, Ref, swizzled, wait_for_stage
from jaxinfer.kernels.gpu.schedule import TILE, Jobs
from jaxinfer.kernels.xla.attention import NO_SCORE
from jaxinfer.platform.private import relabel_mosaic_registers

RING_BYTES = 64 * 1024  # so that two jobs with heads of 128 share an SM of an A100
WARPGROUP = 128  # threads; the merge needs an element of a line for each
STRIP = 16  # the fewest lines that a warpgroup moves at once
LOG2_E = math.log2(math.e)  # scores are kept in base 2, which the hardware exponentiates


@dataclass(frozen=True)
class Config:
    dtype: np.dtype
    head_dim: int
    page_size: int
    card: Card
    scale: float
    soft_cap: float
    window: int
    kv_dtype: np.dtype

    @property
    def widens(self) -> bool:
        """Whether a block goes from the ring into a buffer of `dtype` before it is multiplied."""
        return self.kv_dtype != self.dtype

    @property
    def block(self) -> int:
        """Tokens in a stage of the ring. The widest heads leave few registers for scores."""
        return 64 if self.head_dim <= 128 else 32

    @property
    def piece(self) -> int:
        """Tokens in one copy, which crosses neither a page nor a block."""
        return math.gcd(self.page_size, self.block)

    @property
    def copies(self) -> int:
        """That fill a stage with keys and values."""
        return 2 * self.block // self.piece

    @property
    def stages(self) -> int:
        return RING_BYTES // (2 * self.block * self.head_dim * self.dtype.itemsize)

    @property
    def layout(self) -> Any:
        """Of scores and results in registers."""
        return self.card.accumulator_layout(self.dtype)

    @property
    def swizzle(self) -> int:
        """In bytes. A strip's four warps need two across a head, and wgmma one across a block."""
        return min(self.head_dim // 2, self.block) * self.dtype.itemsize

    @property
    def strip_layout(self) -> Any:
        return plgpu.Layout.SMEM_GMEM_COPY((STRIP, self.head_dim), self.dtype, self.swizzle)

    def shared(self, *shape: int, dtype: np.dtype | None = None) -> Any:
        """Tiles have the same columns in every type, so that one layout moves them all."""
        dtype = dtype or self.dtype
        columns = self.swizzle // self.dtype.itemsize
        return swizzled((*shape, self.head_dim), dtype, columns)


class Inputs(NamedTuple):
    """Arrays for `run_jobs`, and references to them in the kernel.

    The lines are followed by TILE more, since a tile is read whole wherever it starts.
    """

    jobs: Jobs
    page_table: Ref  # [slots, pages in a context]
    pool: Ref  # [pages, KV heads, 2, page size, head_dim]
    queries: Ref  # [KV heads, lines, head_dim]
    positions: Ref  # [lines]
    slopes: Ref | None  # [KV heads, lines]


@functools.partial(jax.jit, static_argnums=0)  # so that equal layers are lowered once
def run_jobs(config: Config, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    """Each job's softmax over its own blocks, and the base-2 logarithm of its denominator.

    They are [jobs, KV heads, TILE, head_dim or more] and [jobs, KV heads, TILE], and arbitrary
    outside a job's lines and past head_dim.
    """
    grid = len(inputs.jobs.slot), len(inputs.queries)
    ring = config.shared(config.stages, config.block, dtype=config.kv_dtype)
    scratch = [config.shared(TILE), ring, ring]
    if config.card.has_tma:
        scratch.append(plgpu.Barrier(num_arrivals=config.copies, num_barriers=config.stages))
    if config.widens:
        scratch.append(config.shared(2, config.block))
    leaves, structure = jax.tree.flatten(
        inputs._replace(pool=inputs.pool.reshape(-1, config.piece, config.head_dim))
    )

    def paged_attention(*refs: Ref) -> None:
        given = jax.tree.unflatten(structure, refs[: len(leaves)])
        results, log_totals, tile, *ring_refs = refs[len(leaves) :]
        index, head = jax.lax.axis_index("job"), jax.lax.axis_index("head")
        job = Jobs(*(field[index] for field in given.jobs))

        @pl.when(job.blocks > 0)
        def _() -> None:
            ring = _Ring(config, given, job, head, *ring_refs)
            result, log_total = _attend(config, given, job, head, ring, tile)
            log_totals[index, head] = log_total
            _store_lines(config, result, job.lines, tile, results.at[index, head])

    return plgpu.kernel(
        paged_attention,
        out_type=(
            jax.ShapeDtypeStruct((*grid, TILE, max(config.head_dim, WARPGROUP)), config.dtype),
            jax.ShapeDtypeStruct((*grid, TILE), jnp.float32),
        ),
        scratch_types=scratch,
        grid=grid,
        grid_names=("job", "head"),
        compiler_params=COMPILER_PARAMS,
    )(*leaves)


@dataclass(frozen=True)
class _Ring:
    """Brings a job's blocks into shared memory. Its n-th block uses stage n % stages."""

    config: Config
    inputs: Inputs
    job: Jobs
    head: jax.Array
    keys: Ref  # [stages, block, head_dim]
    values: Ref
    barriers: Ref = None  # [stages], with TMA
    wide: Ref = None  # [2, block, head_dim], for an fp8 cache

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
            sources.append((page * kv_heads + self.head) * 2 * pieces_in_page + piece)
        for offset, source in zip(offsets, sources, strict=True):
            for half, ring in enumerate((self.keys, self.values)):
                plgpu.copy_gmem_to_smem(
                    self.inputs.pool.at[source + half * pieces_in_page],
                    ring.at[stage, pl.ds(offset, config.piece)],
                    self.barriers.at[stage] if config.card.has_tma else None,
                    oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
                )

    def wait(self, turn: jax.Array) -> tuple[Ref, Ref]:
        """A turn's keys and values. Values that the tile does not see are zero."""
        config, job = self.config, self.job
        stage = jax.lax.rem(turn, config.stages)
        wait_for_stage(self.barriers, turn, job.blocks, config.stages, config.copies)
        keys, values, start = self.keys.at[stage], self.values.at[stage], self.start(turn)
        if config.widens:
            keys, values = self._widened(keys, 0), self._widened(values, 1)
            plgpu.commit_smem()

        # A weight of zero would not stop a stale NaN. Stale keys are masked with their scores.
        @pl.when((start < job.oldest) | (start + config.block - 1 > job.newest))
        def _() -> None:
            layout = config.strip_layout
            lines = plgpu.broadcasted_iota(jnp.int32, (STRIP, config.head_dim), 0, layout=layout)
            for offset in range(0, config.block, STRIP):
                strip, places = values.at[pl.ds(offset, STRIP)], lines + (start + offset)
                seen = (places >= job.oldest) & (places <= job.newest)
                strip[...] = jnp.where(seen, plgpu.load(strip, layout=layout), 0)
            if config.card.has_tma:
                plgpu.commit_smem()

        return keys, values

    def _widened(self, narrow: Ref, half: int) -> Ref:
        wide = self.wide.at[half]
        for offset in range(0, self.config.block, STRIP):
            strip = plgpu.load(
                narrow.at[pl.ds(offset, STRIP)], layout=self.config.strip_layout, optimized=False
            )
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
        weighted *= across(decay, config.head_dim)
        weighted = _add_product(config, weighted, weights.astype(config.dtype), values)
        ring.refill(turn)
        return new_largest, total * decay + weights.sum(1), weighted

    start = (
        plgpu.layout_cast(jnp.full(TILE, NO_SCORE, jnp.float32), line_layout),
        plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), line_layout),
        plgpu.layout_cast(jnp.zeros((TILE, config.head_dim), jnp.float32), layout),
    )
    largest, total, weighted = jax.lax.fori_loop(0, job.blocks, add_block, start)
    # A line that saw anything has a total of 1 or more. The others yield zeros and NO_SCORE.
    total = jnp.maximum(total, 1.0)
    return weighted * across(1 / total, config.head_dim), largest + jnp.log2(total)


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
        out[strip, : config.head_dim] = plgpu.load(tile.at[strip], layout=config.strip_layout)

    for offset in range(0, TILE, STRIP):
        pl.when(offset < lines)(functools.partial(store, pl.ds(offset, STRIP)))
