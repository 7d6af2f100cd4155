"""What the portable kernels share."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")


def storage_dtype(dtype: np.dtype, on_cpu: bool) -> np.dtype:
    """Raw bits on a CPU, where XLA would widen a whole bfloat16 array to read any part of it."""
    return np.dtype(f"uint{8 * dtype.itemsize}") if on_cpu else dtype


def product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum in the dtype of `right`, accumulated in float32."""
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=full_precision(right.dtype),
        preferred_element_type=jnp.float32,
    )


def full_precision(dtype: np.dtype) -> str | None:
    """By default, accelerators multiply float32 with fewer bits."""
    return "highest" if dtype == jnp.float32 else None


def for_each_tile(
    sizes: jax.Array,
    tile: int,
    fill: Callable[[T, jax.Array, jax.Array], T],
    out: T,
) -> T:
    """Split each group of `sizes[i]` rows into tiles, and run `out = fill(out, i, offsets)`."""
    tiles = -(-sizes // tile)
    ends = jnp.cumsum(tiles)

    def body(number: jax.Array, out: T) -> T:
        group = jnp.sum(ends <= number)
        return fill(out, group, (number - ends[group] + tiles[group]) * tile + jnp.arange(tile))

    return jax.lax.fori_loop(0, ends[-1], body, out)
