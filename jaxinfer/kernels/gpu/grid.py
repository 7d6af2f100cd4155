"""A grid folded into its fastest axis, since CUDA ends the other axes at 65,535 thread blocks."""

import math
from typing import Any

import jax


def flat_grid(*sizes: int) -> dict[str, Any]:
    """Arguments for `plgpu.kernel`."""
    return {"grid": (math.prod(sizes),), "grid_names": ("block",)}


def grid_indices(*inner_sizes: int) -> list[Any]:
    """This thread block's index on each axis, from the sizes of all but the first."""
    rest, indices = jax.lax.axis_index("block"), list[Any]()
    for size in reversed(inner_sizes):
        indices.append(jax.lax.rem(rest, size) if size > 1 else 0)
        rest = jax.lax.div(rest, size)
    return [rest, *reversed(indices)]
