"""The grid of our grouped matmuls: for each panel of outputs, a tile of rows is visited once for
each expert that has rows in it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxinfer.kernels.weight import pad_to
from jaxinfer.kernels.xla.common import full_precision

SUBLANES = 8
TILES = 32, 128, 256  # rows
VMEM_BYTES = 48 << 20
FLOAT = np.dtype(np.float32)


def tile_for(rows: float) -> int:
    return next((size for size in TILES if size >= rows), TILES[-1])


def multiply_groups(
    widened: Callable[..., jax.Array],
    x: jax.Array,
    weights: Sequence[jax.Array],
    sizes: jax.Array,
    *,
    tile: int,
    panel: int,
    name: str,
    gain: int = 1,
    scratch: Sequence[Any] = (),
) -> jax.Array:
    """[rows, padded outputs] float32, for `weights` that are all [experts, ..., outputs].

    `widened(is_new, *panels, *scratch)` is `gain` times a panel's [inputs, outputs] matrix.
    Unless `is_new`, the visit before had the same panel of the same expert.
    """
    rows, experts, outputs = len(x), len(sizes), weights[0].shape[-1]
    height = -(-rows // tile) * tile
    x = pad_to(x, (height, x.shape[1]))
    ends = jnp.cumsum(sizes)
    first_tiles = (ends - sizes) // tile
    counts = jnp.where(sizes > 0, -(-ends // tile) - first_tiles, 0)
    last_visits = jnp.cumsum(counts)
    visits = jnp.arange(height // tile + min(experts, rows) - 1)
    owners = jnp.minimum(jnp.sum(last_visits <= visits[:, None], 1), experts - 1)
    tiles = (first_tiles + counts - last_visits)[owners] + visits
    plan = owners, jnp.minimum(tiles, height // tile - 1), (ends - sizes)[owners], ends[owners]

    def rows_at(column: Any, visit: Any, owners: Any, tiles: Any, *_: Any) -> tuple[Any, ...]:
        return tiles[visit], 0

    def results_at(column: Any, visit: Any, owners: Any, tiles: Any, *_: Any) -> tuple[Any, ...]:
        return tiles[visit], column

    def panel_of(array: jax.Array) -> pl.BlockSpec:
        whole = array.shape[1:-1]
        return pl.BlockSpec(
            (None, *whole, panel),
            lambda column, visit, owners, *_: (owners[visit], *[0] * len(whole), column),
        )

    def kernel(owners: Any, tiles: Any, starts: Any, ends: Any, x: Any, *refs: Any) -> None:
        panels, (out, *own) = refs[: len(weights)], refs[len(weights) :]
        visit = pl.program_id(1)
        is_new = (visit == 0) | (owners[visit] != owners[jnp.maximum(visit - 1, 0)])
        matrix, precision = widened(is_new, *panels, *own), full_precision(x.dtype)
        products = jnp.dot(x[...], matrix, precision=precision, preferred_element_type=FLOAT)
        # The tile stays in place between its visits, so the other experts' rows are kept.
        row = tiles[visit] * tile + jax.lax.broadcasted_iota(jnp.int32, out.shape, 0)
        is_own = (row >= starts[visit]) & (row < ends[visit])
        out[...] = jnp.where(is_own, products * (1 / gain), out[...])

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((height, outputs), FLOAT),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(plan),
            grid=(outputs // panel, jnp.maximum(last_visits[-1], 1)),
            in_specs=[pl.BlockSpec((tile, x.shape[1]), rows_at), *map(panel_of, weights)],
            out_specs=pl.BlockSpec((tile, panel), results_at),
            scratch_shapes=scratch,
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=VMEM_BYTES
        ),
        name=name,
    )(*(part.astype(jnp.int32) for part in plan), x, *weights)[:rows]
