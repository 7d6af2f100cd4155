"""The grouped matmul: one warpgroup multiplies a tile of rows by a panel of one expert's outputs.

It computes the transposed product, with the weights as the left operand. A tile can then have as
few as 16 rows, and weights of 8 bits or 4 are widened in registers.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.gpu.common import COMPILER_PARAMS, Card, Ref, swizzled, wait_for_stage
from jaxinfer.kernels.gpu.grid import flat_grid, grid_indices

ALIGNMENT = 128  # of both sides of a packed matrix
ROW_ALIGNMENT = 8  # of a tile's first row: copies move whole tiles of shared memory
RING_BYTES = 96 * 1024  # two fit in an SM of an H100, and one in that of any card
NARROW_PANEL = 64  # the height of a warpgroup's matrix product
MAX_STAGES = 4
NIBBLES = 4  # MXFP4 codes in a word, which is as wide as the weight that each becomes
BAND = 8  # tiles that go through the panels together, and share both operands in the L2 cache


@dataclass(frozen=True)
class Config:
    card: Card
    dtype: np.dtype  # of the rows, and so of the product
    weight_dtype: np.dtype  # uint16 is words of MXFP4
    tile: int  # rows
    scale_block: int  # inputs that share a scale; 0 if the kernel applies none
    result_dtype: np.dtype
    splits: int = 1  # equal runs of the inputs, each with its own warpgroups and results

    @property
    def is_mxfp4(self) -> bool:
        return self.weight_dtype == np.uint16

    @property
    def panel(self) -> int:
        """Outputs. Few rows need many warpgroups to fill the card, and scales need registers."""
        return NARROW_PANEL if self.tile <= 32 or self.scale_block else ALIGNMENT

    @property
    def depth(self) -> int:
        """Inputs in a stage: 128 bytes of whichever operand is most of the traffic."""
        if self.is_mxfp4:
            return NIBBLES * self.scale_block
        larger = self.weight_dtype if self.tile <= 32 else self.dtype
        return math.gcd(128 // larger.itemsize, self.scale_block)

    @property
    def weight_depth(self) -> int:
        """Elements of a row of weights in a stage."""
        return self.depth // NIBBLES if self.is_mxfp4 else self.depth

    @property
    def stages(self) -> int:
        weights = self.panel * self.weight_depth * self.weight_dtype.itemsize
        rows = self.tile * self.depth * self.dtype.itemsize
        return min(MAX_STAGES, RING_BYTES // (weights + rows))

    @property
    def sum_dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.dtype == np.int8 else np.float32)

    def ring(self, height: int, depth: int, dtype: np.dtype) -> Ref:
        columns = min(self.weight_depth, 128 // dtype.itemsize)
        return swizzled((self.stages, height, depth), dtype, columns)


class Inputs(NamedTuple):
    """Arrays for `run_tiles`, and references to them in the kernel."""

    experts: Ref  # [tiles]; -1 for an unused tile
    first_rows: Ref  # [tiles]
    x: Ref  # [rows to the end of the last tile, a multiple of `depth` for each split]
    weights: Ref  # [experts, outputs, inputs]
    scales: Ref | None  # [experts, blocks of inputs, outputs]; for MXFP4, a word for each stage


@functools.partial(jax.jit, static_argnums=0)
def run_tiles(config: Config, inputs: Inputs) -> jax.Array:
    """[splits, tiles, rows in a tile, outputs]. An unused tile's are arbitrary."""
    tiles, outputs = len(inputs.experts), inputs.weights.shape[1]
    panels, band_size = outputs // config.panel, min(tiles, BAND)
    scratch = [
        config.ring(config.panel, config.weight_depth, config.weight_dtype),
        config.ring(config.tile, config.depth, config.dtype),
    ]
    if config.card.has_tma:
        scratch.append(plgpu.Barrier(num_arrivals=2, num_barriers=config.stages))
    leaves, structure = jax.tree.flatten(inputs)

    def grouped_matmul(*refs: Ref) -> None:
        given = jax.tree.unflatten(structure, refs[: len(leaves)])
        results, *ring = refs[len(leaves) :]
        band, panel, member, split = grid_indices(panels, band_size, config.splits)
        tile = band * band_size + member
        nearest = jnp.minimum(tile, tiles - 1)  # the last band may be short
        expert, first_row = given.experts[nearest], given.first_rows[nearest]

        @pl.when((expert >= 0) & (tile < tiles))
        def _() -> None:
            rows = pl.ds(pl.multiple_of(first_row, ROW_ALIGNMENT), config.tile)
            columns = pl.ds(panel * config.panel, config.panel)
            total = _multiply(config, given, expert, rows, columns, split, *ring)
            out = results.at[split, tile, :, columns]
            _store_transposed(out, total.astype(config.result_dtype))

    shape = config.splits, tiles, config.tile, outputs
    return plgpu.kernel(
        grouped_matmul,
        out_type=jax.ShapeDtypeStruct(shape, config.result_dtype),
        scratch_types=scratch,
        **flat_grid(-(-tiles // band_size), panels, band_size, config.splits),
        compiler_params=COMPILER_PARAMS,
    )(*leaves)


def _multiply(
    config: Config,
    inputs: Inputs,
    expert: jax.Array,
    rows: pl.Slice,
    panel: pl.Slice,
    split: jax.Array,
    weight_ring: Ref,
    x_ring: Ref,
    barriers: Ref = None,
) -> jax.Array:
    """[panel, tile] float32. Rows never affect each other, so a tile may hold other experts'."""
    turns = inputs.x.shape[1] // config.depth // config.splits
    first_turn, shape = split * turns, (config.panel, config.tile)
    layout = config.card.accumulator_layout(config.dtype)

    def fetch(turn: jax.Array) -> None:
        stage = jax.lax.rem(turn, config.stages)
        words, columns = (
            pl.ds((first_turn + turn) * n, n) for n in (config.weight_depth, config.depth)
        )
        sources = inputs.weights.at[expert, panel, words], inputs.x.at[rows, columns]
        for source, ring in zip(sources, (weight_ring, x_ring), strict=True):
            plgpu.copy_gmem_to_smem(
                source,
                ring.at[stage],
                None if barriers is None else barriers.at[stage],
                oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            )

    def zeros(dtype: np.dtype) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(shape, dtype), layout)

    def add_stage(turn: jax.Array, total: jax.Array) -> jax.Array:
        if inputs.scales is not None:  # before the wait, which hides this read
            inputs_in_a_scale = max(config.scale_block, config.depth)
            block = jax.lax.div((first_turn + turn) * config.depth, inputs_in_a_scale)
            own = inputs.scales.at[expert, block]
            scaled = _left_layout(config) if config.is_mxfp4 else layout
            scales = plgpu.load(own.at[panel], layout=scaled.reduce(1), optimized=False)
        wait_for_stage(barriers, turn, turns, config.stages, copies=2)
        stage = jax.lax.rem(turn, config.stages)
        operands = weight_ring.at[stage], x_ring.at[stage].transpose((1, 0))
        if inputs.scales is None:
            total = _add_product(config, total, *operands)
        elif config.is_mxfp4:
            total = _add_mxfp4_product(config, total, operands[0], x_ring.at[stage], scales)
        else:
            scales = plgpu.layout_cast(jax.lax.broadcast_in_dim(scales, shape, [0]), layout)
            total += _add_product(config, zeros(config.sum_dtype), *operands) * scales

        @pl.when(turn + config.stages < turns)
        def _() -> None:
            if config.card.has_tma:
                plgpu.commit_smem()  # TMA does not wait for ordinary reads of the stage
            fetch(turn + config.stages)

        return total

    pl.loop(0, min(turns, config.stages))(fetch)
    total = jax.lax.fori_loop(0, turns, add_stage, zeros(config.sum_dtype)).astype(jnp.float32)
    return total * (1 / mxfp4.GAIN) if config.is_mxfp4 else total


def _left_layout(config: Config) -> plgpu.Layout:
    return plgpu.Layout.WGMMA if config.card.has_wgmma else plgpu.Layout.MMA_LHS(config.dtype)


def _add_product(config: Config, total: jax.Array, weights: Ref, x: Ref) -> jax.Array:
    def in_registers(layout: plgpu.Layout) -> jax.Array:
        if config.weight_dtype == config.dtype:
            return plgpu.load(weights, layout=layout)
        narrow = plgpu.load(weights, layout=layout, optimized=False)
        is_direct = config.weight_dtype == np.int8 and config.card.compute_capability >= 9
        return (narrow if is_direct else narrow.astype(jnp.float32)).astype(config.dtype)

    if config.card.has_wgmma:
        left = weights if config.weight_dtype == config.dtype else in_registers(plgpu.Layout.WGMMA)
        return pl.run_state(lambda sums: plgpu.wgmma(sums, left, x))(plgpu.ACC.init(total))
    right = plgpu.load(x, layout=plgpu.Layout.MMA_RHS(config.dtype))
    return plgpu.mma(total, in_registers(plgpu.Layout.MMA_LHS(config.dtype)), right)


def _add_mxfp4_product(
    config: Config, total: jax.Array, weights: Ref, x: Ref, scales: jax.Array
) -> jax.Array:
    """Each nibble of the words is one block, so its scale is the same along a row."""
    layout, block = _left_layout(config), config.scale_block
    words = plgpu.load(weights, layout=layout, optimized=config.card.has_wgmma)

    def operands(nibble: int) -> tuple[jax.Array, Ref]:
        bits = mxfp4.scale_bits(scales >> 8 * nibble & 255, config.dtype)
        bits = plgpu.layout_cast(jax.lax.broadcast_in_dim(bits, words.shape, [0]), layout)
        right = x.at[:, pl.ds(nibble * block, block)].transpose((1, 0))
        return mxfp4.decode(words, nibble, bits, config.dtype), right

    def add_all(sums: Ref) -> None:
        for left, right in [operands(nibble) for nibble in range(NIBBLES)]:
            plgpu.wgmma(sums, left, right)

    if config.card.has_wgmma:
        return pl.run_state(add_all)(plgpu.ACC.init(total))
    for left, right in map(operands, range(NIBBLES)):
        total = plgpu.mma(total, left, plgpu.load(right, layout=plgpu.Layout.MMA_RHS(config.dtype)))
    return total


def _store_transposed(out: Ref, values: jax.Array) -> None:
    values = plgpu.layout_cast(values, plgpu.Layout.WGMMA)
    values = plgpu.layout_cast(values, plgpu.Layout.WGMMA_TRANSPOSED)
    if jax.__version_info__ >= (0, 12):
        plgpu.store(out.transpose((1, 0)), values, optimized=False)
    else:
        out.transpose((1, 0))[...] = values
