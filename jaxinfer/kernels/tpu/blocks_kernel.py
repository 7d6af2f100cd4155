"""Block formats on a TPU: a panel is widened into on-chip memory, and serves all its expert's rows.

A packed matrix is one array of [rows, padded outputs] words: each stage's low bits, then the high
bits, with as many stages in a word as fit, and then the factors.
"""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.block_words import PIECE, PIECES, STAGE, Layout, Words
from jaxinfer.kernels.tpu.attention import LANES
from jaxinfer.kernels.tpu.visits import SUBLANES, TILES, VMEM_BYTES, multiply_groups, tile_for
from jaxinfer.kernels.weight import Weight, pad_to
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.spec import BlockFormat

PANELS = 4 * LANES, 2 * LANES, LANES
BUFFER_BYTES = VMEM_BYTES * 2 // 3  # the rest is for the compiler's own values


def pack(blocks: Blocks, fmt: BlockFormat) -> jax.Array:
    layout = Layout(fmt, blocks.codes.shape[1])
    low, high, factors = layout.pack(blocks, LANES)
    planes, outputs = [low], low.shape[1]
    if high is not None:
        count = _stages_in_a_word(layout)
        high = pad_to(high, (-(-len(high) // count) * count, outputs, PIECE))
        planes.append(mxfp4.to_words([high[i::count] for i in range(count)], np.uint32))
    factors = pad_to(factors, (-(-len(factors) // SUBLANES) * SUBLANES, outputs))
    return jnp.concatenate([*(plane.mT.reshape(-1, outputs) for plane in planes), factors])


def grouped_matmul(x: jax.Array, weight: Weight, sizes: jax.Array, rows: float) -> jax.Array:
    """[rows, outputs] float32, in tiles of at least `rows` if memory allows."""
    layout = _layout(weight)
    x = pad_to(x, (len(x), layout.stages * STAGE))
    tile, panel = _tile_and_panel(x, weight.data, tile_for(rows))
    return multiply_groups(
        partial(_widened, layout),
        x,
        [weight.data],
        sizes,
        tile=tile,
        panel=panel,
        name="grouped_matmul_blocks",
        scratch=[pltpu.VMEM((x.shape[1], panel), x.dtype)],
    )[:, : weight.outputs]


def columns(weight: Weight, indices: jax.Array) -> jax.Array:
    """[indices, inputs] float32."""
    layout, words = _layout(weight), _gathered(weight.data, indices)
    stages, start, high = np.arange(layout.stages), _first_factor(layout), None
    planes = words[:start].reshape(-1, PIECE, len(indices)).mT
    if layout.high_dtype is not None:
        plane, shift = _high_bits(layout, jnp.asarray(stages))
        high = planes[plane] >> shift[:, None, None]
    return layout.decode(Words(planes[: layout.stages], high, words[start:]), has_float16=False)


def _layout(weight: Weight) -> Layout:
    assert weight.blocks
    return Layout(weight.blocks, weight.inputs)


def _stages_in_a_word(layout: Layout) -> int:
    return 32 // (PIECES * (layout.fmt.bits - 4))


def _high_bits(layout: Layout, stage: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which run of PIECE rows has them, and from which bit."""
    count = np.int32(_stages_in_a_word(layout))
    shift = jax.lax.rem(stage, count) * (32 // count)
    return layout.stages + jax.lax.div(stage, count), shift.astype(np.uint32)


def _first_factor(layout: Layout) -> int:
    high = 0 if layout.high_dtype is None else -(-layout.stages // _stages_in_a_word(layout))
    return (layout.stages + high) * PIECE


def _tile_and_panel(x: jax.Array, words: jax.Array, tallest: int) -> tuple[int, int]:
    """The largest that fit, with all the inputs. What is fetched has two buffers."""
    row, column = x.shape[1] * x.dtype.itemsize, words.shape[1] * words.dtype.itemsize
    fitting = [
        (tile, panel)
        for tile, panel in itertools.product(TILES, PANELS)
        if tile <= tallest
        and words.shape[2] % panel == 0
        and 2 * (tile * row + panel * column) + panel * row <= BUFFER_BYTES
    ]
    return max(fitting, key=lambda sizes: sizes[0] * sizes[1], default=(TILES[0], LANES))


def _widened(layout: Layout, is_new: jax.Array, words: Any, matrix: Any) -> jax.Array:
    def plane(index: jax.Array) -> jax.Array:
        return words[pl.ds(pl.multiple_of(index * PIECE, PIECE), PIECE), :]

    def widen(stage: jax.Array) -> None:
        low, high, start = plane(stage), None, _first_factor(layout)
        if layout.high_dtype is not None:
            index, shift = _high_bits(layout, stage)
            high = plane(index) >> shift
        factors = [words[pl.ds(start + row, 1), :] for row in layout.factor_rows(stage)]
        spread = partial(jnp.broadcast_to, shape=low.shape)
        pieces = layout.widen(low, high, factors, spread, has_float16=False)
        own = pl.ds(pl.multiple_of(stage * STAGE, STAGE), STAGE)
        matrix[own, :] = jnp.concatenate(pieces).astype(matrix.dtype)

    pl.when(is_new)(lambda: pl.loop(0, layout.stages)(widen))
    return matrix[...]


def _gathered(words: jax.Array, indices: jax.Array) -> jax.Array:
    """`words[:, indices]`. To gather along lanes, XLA may first transpose the whole array."""

    def move_lane(indices: Any, source: Any, out: Any) -> None:
        number = pl.program_id(0)
        distance = (number + LANES - (indices[number] & LANES - 1)) & LANES - 1
        is_own = jax.lax.broadcasted_iota(jnp.int32, out.shape, 1) == number & LANES - 1
        out[...] = jnp.where(is_own, pltpu.roll(source[...], distance, 1), out[...])

    def lanes_at(column: Any) -> tuple[Any, ...]:
        return 0, jax.lax.div(column, LANES)

    block, width = (len(words), LANES), -(-len(indices) // LANES) * LANES
    return pl.pallas_call(
        move_lane,
        out_shape=jax.ShapeDtypeStruct((len(words), width), words.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(len(indices),),
            in_specs=[pl.BlockSpec(block, lambda number, indices: lanes_at(indices[number]))],
            out_specs=pl.BlockSpec(block, lambda number, _: lanes_at(number)),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=VMEM_BYTES
        ),
        name="block_columns",
    )(indices.astype(jnp.int32), words)[:, : len(indices)]
