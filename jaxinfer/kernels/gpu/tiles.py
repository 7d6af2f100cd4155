"""Cuts rows that are sorted by expert into tiles for the grouped matmul."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.kernels.gpu.common import spread
from jaxinfer.kernels.gpu.experts_config import ROW_ALIGNMENT
from jaxinfer.kernels.interfaces import Routing


class Tiles(NamedTuple):
    experts: jax.Array  # [tiles]; -1 for an unused tile
    first_rows: jax.Array  # [tiles]
    places: jax.Array  # [rows] where each row's product is, among the rows of all the tiles


def tiles_of_groups(routing: Routing, height: int) -> Tiles:
    """Each expert's tiles begin at its own rows, and the unused tiles come last."""
    sizes, rows = routing.group_sizes, len(routing.experts)
    ends = jnp.cumsum(sizes)
    starts = (ends - sizes) // ROW_ALIGNMENT * ROW_ALIGNMENT
    counts = jnp.where(sizes > 0, -(-(ends - starts) // height), 0)
    most = (rows + min(len(sizes), rows) * (ROW_ALIGNMENT + height - 2)) // height
    experts, ranks, is_used = spread(counts, min(most, rows))
    shifts = (jnp.cumsum(counts) - counts) * height - starts
    return Tiles(
        experts=jnp.where(is_used, experts, -1),
        first_rows=starts[experts] + ranks * height,
        places=jnp.arange(rows) + shifts[routing.experts],
    )


def tiles_at_rows(routing: Routing, height: int) -> Tiles:
    """A tile for each row, which is used if the row is its expert's first in a run of `height`.

    It needs no running sums, and so fewer launches, which are much of a decode's time.
    """
    experts, rows = routing.experts, jnp.arange(len(routing.experts))
    first_rows = rows // height * height
    run = first_rows[:, None] + jnp.arange(height)
    is_same = experts.at[run].get(mode="clip") == experts[:, None]
    firsts = jnp.where(is_same, run, rows[:, None]).min(1)
    is_used = (rows == first_rows) | (experts != jnp.roll(experts, 1))
    return Tiles(
        experts=jnp.where(is_used & (experts < len(routing.group_sizes)), experts, -1),
        first_rows=first_rows,
        places=firsts * height + rows % height,
    )
