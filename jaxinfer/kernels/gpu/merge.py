"""Putting together the results of the jobs that split a tile's context between them."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.kernels.gpu.common import COMPILER_PARAMS, Ref
from jaxinfer.kernels.gpu.grid import flat_grid, grid_indices
from jaxinfer.kernels.gpu.schedule import Schedule
from jaxinfer.kernels.xla.attention import NO_SCORE

PARTS_IN_FLIGHT = 8  # whose reads overlap


def merge(plan: Schedule, results: jax.Array, log_totals: jax.Array) -> jax.Array:
    """From the kernel's outputs to [lines, KV heads, width], with zeros for padding.

    What no job wrote is arbitrary memory, so it is selected away and never multiplied by zero.
    """
    is_live, by_line = plan.splits[:, None, None] > 0, (plan.first_job, plan.place, plan.splits)
    if plan.split_lines is None:  # one launch, which only copies a line that is not split
        return jnp.where(is_live, weighted_means(*by_line, results, log_totals), 0)
    out = jnp.where(is_live, results[plan.first_job, :, plan.place], 0)
    chosen = (field.at[plan.split_lines].get(mode="fill", fill_value=0) for field in by_line)
    return out.at[plan.split_lines].set(weighted_means(*chosen, results, log_totals), mode="drop")


@jax.jit
def weighted_means(
    first_jobs: jax.Array,
    places: jax.Array,
    splits: jax.Array,
    results: jax.Array,
    log_totals: jax.Array,
) -> jax.Array:
    """A warpgroup for each line and KV head reads just that line's parts. With none, it exits."""
    _, kv_heads, _, width = results.shape

    def merge_splits(
        first_jobs: Ref, places: Ref, splits: Ref, results: Ref, log_totals: Ref, out: Ref
    ) -> None:
        line, head = grid_indices(kv_heads)
        first, place, count = first_jobs[line], places[line], splits[line]
        layout = plgpu.Layout.WG_STRIDED((width,), vec_size=width // 128)

        def read(job: jax.Array) -> jax.Array:
            return plgpu.load(results.at[job, head, place], layout=layout, optimized=False)

        def add_parts(turn: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            largest, total, weighted = carry
            parts = [turn * PARTS_IN_FLIGHT + offset for offset in range(PARTS_IN_FLIGHT)]
            jobs = [first + jnp.minimum(part, count - 1) for part in parts]
            logs = [log_totals[job, head, place] for job in jobs]
            new_largest = functools.reduce(jnp.maximum, logs, largest)
            decay = jnp.exp2(largest - new_largest)
            total, weighted = total * decay, weighted * decay
            for part, job, log in zip(parts, jobs, logs, strict=True):
                weight = jnp.where(part < count, jnp.exp2(log - new_largest), 0)
                total, weighted = total + weight, weighted + read(job).astype(jnp.float32) * weight
            return new_largest, total, weighted

        @pl.when(count == 1)
        def _() -> None:
            out[line, head] = read(first)

        @pl.when(count > 1)
        def _() -> None:
            zeros = plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout)
            start = jnp.float32(NO_SCORE), jnp.float32(0), zeros
            turns = pl.cdiv(count, PARTS_IN_FLIGHT)
            _, total, weighted = jax.lax.fori_loop(0, turns, add_parts, start)
            out[line, head] = (weighted / total).astype(out.dtype)

    return plgpu.kernel(
        merge_splits,
        out_type=jax.ShapeDtypeStruct((len(splits), kv_heads, width), results.dtype),
        **flat_grid(len(splits), kv_heads),
        compiler_params=COMPILER_PARAMS,
    )(first_jobs, places, splits, results, log_totals)
