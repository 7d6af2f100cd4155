"""What the GPU kernels share. Cards differ only in how they copy (TMA from 9.0 on, cp.async
before) and in how they multiply (wgmma on Hopper, mma elsewhere)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any  # Pallas has no public type that covers references and their views

COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True,
    reduction_scratch_bytes=0,  # no sum crosses a warp
    # The default, which infers layouts, fails to lower attention's `_as_left_operand`.
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)


class Card(NamedTuple):
    compute_capability: float

    @property
    def has_tma(self) -> bool:
        return self.compute_capability >= 9

    @property
    def has_wgmma(self) -> bool:
        return int(self.compute_capability) == 9

    def accumulator_layout(self, operands: np.dtype) -> Any:
        return plgpu.Layout.WGMMA if self.has_wgmma else plgpu.Layout.MMA_ACC(operands)


def swizzled(shape: tuple[int, ...], dtype: np.dtype, columns: int) -> Any:
    """Shared memory, in tiles of 8 x `columns`."""
    swizzle = plgpu.SwizzleTransform(columns * dtype.itemsize)
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((8, columns)), swizzle))


def store(out: Ref, values: jax.Array) -> None:
    """To global memory, in a layout whose warps may write parts of its 32-byte sectors."""
    if jax.__version_info__ >= (0, 12):
        plgpu.store(out, values, optimized=False)
    else:
        out[...] = values


def wait_for_stage(barriers: Ref, turn: jax.Array, turns: Any, stages: int, copies: int) -> None:
    """For a ring in which each turn has `copies`. With cp.async, `barriers` is None."""
    if barriers is not None:
        plgpu.barrier_wait(barriers.at[jax.lax.rem(turn, stages)])
        return
    # Copies end in order, and those of the later stages may stay in flight.
    jax.lax.cond(
        turn + stages <= turns,
        lambda: plgpu.wait_gmem_to_smem((stages - 1) * copies),
        lambda: plgpu.wait_gmem_to_smem(0),
    )


def spread(counts: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gives owner i the next counts[i] of `size` places: each one's owner, rank, and if in use."""
    ends, places = jnp.cumsum(counts), jnp.arange(size)
    owners = jnp.minimum(jnp.sum(ends <= places[:, None], 1), len(counts) - 1)
    return owners, places - (ends - counts)[owners], places < ends[-1]
