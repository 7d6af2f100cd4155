"""The grouped matmul for MXFP4 on the TPUs before 7x, which cannot convert 4-bit floats.

A grid step widens a panel of one expert's outputs, and multiplies a tile of rows by it. Inputs are
ordered by their place in a block and then by block, so that a plane of one place has the shape of
the scales, and nothing moves between sublanes.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxinfer.kernels import mxfp4
from jaxinfer.kernels.interfaces import Routing
from jaxinfer.kernels.tpu.attention import LANES
from jaxinfer.kernels.weight import pad_to
from jaxinfer_convert.spec import MXFP4_BLOCK

SUBLANES = 8
NIBBLES = 8  # in a word
PANEL = 2 * LANES
TILES = 32, 128, 256  # rows
VMEM_BYTES = 48 << 20
FLOAT = np.dtype(np.float32)


def pack(codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[words in a block, blocks, out] words, and [blocks, out] bytes."""
    codes, scales = mxfp4.padded(codes, scales, SUBLANES * MXFP4_BLOCK, PANEL)
    planes = codes.reshape(len(scales), -1, NIBBLES, codes.shape[1])
    words = mxfp4.to_words(jnp.unstack(planes, axis=2), np.uint32).swapaxes(0, 1)
    return words, jax.lax.bitcast_convert_type(scales, jnp.int8)


def grouped_matmul(
    x: jax.Array, words: jax.Array, scales: jax.Array, routing: Routing
) -> jax.Array:
    """[rows, padded outputs] float32. A tile is visited once for each expert with rows in it."""
    (experts, blocks, outputs), rows = scales.shape, len(x)
    tile = next((size for size in TILES if size >= 2 * routing.rows_per_expert), TILES[-1])
    height = -(-rows // tile) * tile
    x = pad_to(x, (height, blocks * MXFP4_BLOCK))
    x = x.reshape(height, blocks, MXFP4_BLOCK).swapaxes(1, 2).reshape(height, -1)

    sizes = routing.group_sizes
    ends = jnp.cumsum(sizes)
    first_tiles = (ends - sizes) // tile
    counts = jnp.where(sizes > 0, -(-ends // tile) - first_tiles, 0)
    last_visits = jnp.cumsum(counts)
    visits = jnp.arange(height // tile + min(experts, rows) - 1)
    owners = jnp.minimum(jnp.sum(last_visits <= visits[:, None], 1), experts - 1)
    tiles = (first_tiles + counts - last_visits)[owners] + visits
    plan = owners, jnp.minimum(tiles, height // tile - 1), (ends - sizes)[owners], ends[owners]

    def rows_at(panel: Any, visit: Any, owners: Any, tiles: Any, *_: Any) -> tuple[Any, ...]:
        return tiles[visit], 0

    def results_at(panel: Any, visit: Any, owners: Any, tiles: Any, *_: Any) -> tuple[Any, ...]:
        return tiles[visit], panel

    def panel_of(array: jax.Array) -> pl.BlockSpec:
        whole = array.shape[1:-1]
        return pl.BlockSpec(
            (None, *whole, PANEL),
            lambda panel, visit, owners, *_: (owners[visit], *[0] * len(whole), panel),
        )

    return pl.pallas_call(
        partial(_visit, tile),
        out_shape=jax.ShapeDtypeStruct((height, outputs), FLOAT),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(plan),
            grid=(outputs // PANEL, jnp.maximum(last_visits[-1], 1)),
            in_specs=[pl.BlockSpec((tile, x.shape[1]), rows_at), panel_of(words), panel_of(scales)],
            out_specs=pl.BlockSpec((tile, PANEL), results_at),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=VMEM_BYTES
        ),
        name="grouped_matmul_mxfp4",
    )(*(part.astype(jnp.int32) for part in plan), x, words, scales)[:rows]


def _visit(tile: int, *refs: Any) -> None:
    _, tiles, starts, ends, x, words, scales, out = refs
    visit = pl.program_id(1)
    bits = mxfp4.scale_bits(scales[...].astype(jnp.int32) & 255, FLOAT)
    planes = [
        mxfp4.decode(words[word], nibble, bits, FLOAT)
        for word in range(words.shape[0])
        for nibble in range(NIBBLES)
    ]
    matrix = jnp.concatenate(planes).astype(x.dtype)
    precision = "highest" if x.dtype == FLOAT else None
    products = jnp.dot(x[...], matrix, precision=precision, preferred_element_type=FLOAT)
    # The tile stays in place between its visits, so the other experts' rows are kept.
    row = tiles[visit] * tile + jax.lax.broadcasted_iota(jnp.int32, out.shape, 0)
    is_own = (row >= starts[visit]) & (row < ends[visit])
    out[...] = jnp.where(is_own, products * (1 / mxfp4.GAIN), out[...])
