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


def merge(plan: Schedule, results: jax.Array, log_totals: jax.Array, group: int) -> jax.Array:
    """From the kernel's outputs to [tokens, KV heads, group, width], with zeros for padding.

    What no job wrote is arbitrary memory, so it is selected away and never multiplied by zero.
    """
    by_line = plan.first_job, plan.place, plan.splits
    if plan.split_lines is None:  # one launch, which only copies a line that is not split
        return weighted_means(*by_line, results, log_totals, group)
    first_job, place, splits = (field.reshape(-1, 1, group) for field in by_line)
    heads = jnp.arange(results.shape[1])[:, None]
    out = jnp.where(splits[..., None] > 0, results[first_job, heads, place], 0)
    chosen = (field.at[plan.split_lines].get(mode="fill", fill_value=0) for field in by_line)
    means = weighted_means(*chosen, results, log_totals, 1)[:, :, 0]
    token, member = jnp.divmod(plan.split_lines, group)
    return out.at[token, :, member].set(means, mode="drop")


@functools.partial(jax.jit, static_argnames="group")
def weighted_means(
    first_jobs: jax.Array,
    places: jax.Array,
    splits: jax.Array,
    results: jax.Array,
    log_totals: jax.Array,
    group: int,
) -> jax.Array:
    """A warpgroup for each line and KV head reads just that line's parts."""
    _, kv_heads, _, width = results.shape

    def merge_splits(
        first_jobs: Ref, places: Ref, splits: Ref, results: Ref, log_totals: Ref, out: Ref
    ) -> None:
        line, head = grid_indices(kv_heads)
        first, place, count = first_jobs[line], places[line], splits[line]
        own = out.at[jax.lax.div(line, group), head, jax.lax.rem(line, group)]
        layout = plgpu.Layout.WG_STRIDED((width,), vec_size=width // 128)
        zeros = plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout)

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

        @pl.when(count == 0)
        def _() -> None:
            own[...] = zeros.astype(out.dtype)

        @pl.when(count == 1)
        def _() -> None:
            own[...] = read(first)

        @pl.when(count > 1)
        def _() -> None:
            start = jnp.float32(NO_SCORE), jnp.float32(0), zeros
            turns = pl.cdiv(count, PARTS_IN_FLIGHT)
            _, total, weighted = jax.lax.fori_loop(0, turns, add_parts, start)
            own[...] = (weighted / total).astype(out.dtype)

    return plgpu.kernel(
        merge_splits,
        out_type=jax.ShapeDtypeStruct(
            (len(splits) // group, kv_heads, group, width), results.dtype
        ),
        **flat_grid(len(splits), kv_heads),
        compiler_params=COMPILER_PARAMS,
    )(first_jobs, places, splits, results, log_totals)
