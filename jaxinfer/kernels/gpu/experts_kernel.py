"""The grouped matmul: one warpgroup multiplies a tile of rows by a panel of one expert's outputs.

It computes the transposed product, with the weights as the left operand. A tile can then have as
few as 16 rows, and quantized weights are widened in registers.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.gpu.common import COMPILER_PARAMS, Ref, wait_for_stage
from jaxinfer.kernels.gpu.experts_config import ROW_ALIGNMENT, Config
from jaxinfer.kernels.gpu.experts_products import (
    add_blocks_product,
    add_mxfp4_product,
    add_product,
    left_layout,
)
from jaxinfer.kernels.gpu.grid import flat_grid, grid_indices

BAND = 8  # tiles that go through the panels together, and share both operands in the L2 cache

Carry = tuple[jax.Array, list[jax.Array]]  # the total, and the scales of the coming turn


class Inputs(NamedTuple):
    """Arrays for `run_tiles`, and references to them in the kernel."""

    experts: Ref  # [tiles]; -1 for an unused tile
    first_rows: Ref  # [tiles]
    x: Ref  # [rows to the end of the last tile, a multiple of `depth` for each split]
    # One of [experts, outputs, inputs], or a block format's [experts x stages, outputs, PIECE].
    planes: list[Ref]
    # [experts, blocks of inputs, outputs]: MXFP4 has a word for each stage, and a block format
    # its factors.
    scales: Ref | None


@functools.partial(jax.jit, static_argnums=0)
def run_tiles(config: Config, inputs: Inputs) -> jax.Array:
    """[splits, tiles, rows in a tile, outputs]. An unused tile's are arbitrary."""
    tiles, outputs = len(inputs.experts), inputs.planes[0].shape[1]
    panels, band_size = outputs // config.panel, min(tiles, BAND)
    scratch = config.rings
    if config.card.has_tma:
        scratch.append(plgpu.Barrier(num_arrivals=len(scratch), num_barriers=config.stages))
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
            total = _multiply(config, given, expert, rows, columns, split, ring)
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
    scratch: Sequence[Ref],
) -> jax.Array:
    """[panel, tile] float32. Rows never affect each other, so a tile may hold other experts'."""
    rings = scratch[: len(inputs.planes) + 1]
    barriers = scratch[-1] if config.card.has_tma else None
    turns = inputs.x.shape[1] // config.depth // config.splits
    first_turn, shape = split * turns, (config.panel, config.tile)
    layout = config.card.accumulator_layout(config.dtype)

    def fetch(turn: jax.Array) -> None:
        stage = jax.lax.rem(turn, config.stages)
        words, columns = (
            pl.ds((first_turn + turn) * n, n) for n in (config.weight_depth, config.depth)
        )
        index: Any = expert, panel, words
        if config.blocks:
            index = expert * config.blocks.stages + first_turn + turn, panel
        sources = *(plane.at[index] for plane in inputs.planes), inputs.x.at[rows, columns]
        for source, ring in zip(sources, rings, strict=True):
            plgpu.copy_gmem_to_smem(
                source,
                ring.at[stage],
                None if barriers is None else barriers.at[stage],
                oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            )

    def read_scales(turn: jax.Array | int) -> list[jax.Array]:
        if inputs.scales is None:
            return []
        if config.blocks:
            own = config.blocks.factor_rows(jnp.int32(first_turn + turn))
        else:
            inputs_in_a_scale = max(config.scale_block, config.depth)
            own = [jax.lax.div((first_turn + turn) * config.depth, inputs_in_a_scale)]
        scaled = left_layout(config) if config.is_mxfp4 or config.blocks else layout
        return [
            plgpu.load(
                inputs.scales.at[expert, row, panel], layout=scaled.reduce(1), optimized=False
            )
            for row in own
        ]

    def zeros() -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(shape, config.sum_dtype), layout)

    def add_stage(turn: jax.Array, carry: Carry) -> Carry:
        total, scales = carry
        next_scales = read_scales(jnp.minimum(turn + 1, turns - 1))  # this turn hides the read
        wait_for_stage(barriers, turn, turns, config.stages, copies=len(rings))
        stage = jax.lax.rem(turn, config.stages)
        *planes, x = (ring.at[stage] for ring in rings)
        if config.blocks:
            total = add_blocks_product(config, total, planes, x, scales)
        elif config.is_mxfp4:
            total = add_mxfp4_product(config, total, planes[0], x, scales[0])
        elif scales:
            spread = plgpu.layout_cast(jax.lax.broadcast_in_dim(scales[0], shape, [0]), layout)
            total += add_product(config, zeros(), planes[0], x) * spread
        else:
            total = add_product(config, total, planes[0], x)

        @pl.when(turn + config.stages < turns)
        def _() -> None:
            if config.card.has_tma:
                plgpu.commit_smem()  # TMA does not wait for ordinary reads of the stage
            fetch(turn + config.stages)

        return total, next_scales

    pl.loop(0, min(turns, config.stages))(fetch)
    total = jax.lax.fori_loop(0, turns, add_stage, (zeros(), read_scales(0)))[0].astype(jnp.float32)
    return total * (1 / mxfp4.GAIN) if config.is_mxfp4 else total


def _store_transposed(out: Ref, values: jax.Array) -> None:
    values = plgpu.layout_cast(values, plgpu.Layout.WGMMA)
    values = plgpu.layout_cast(values, plgpu.Layout.WGMMA_TRANSPOSED)
    if jax.__version_info__ >= (0, 12):
        plgpu.store(out.transpose((1, 0)), values, optimized=False)
    else:
        out.transpose((1, 0))[...] = values
