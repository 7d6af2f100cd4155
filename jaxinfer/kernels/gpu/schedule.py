"""Cuts a ragged batch into jobs for the attention kernel, and puts their results together.

For one KV head, the queries are a matrix with a line for each token and each head of its group.
A tile is up to TILE lines of one sequence, and a job is a tile with a run of blocks of its context.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.kernels.interfaces import AttentionMetadata

TILE = 64  # the height of a warpgroup's matrix product
MAX_SPLITS = 64  # jobs for one tile
MIN_SPLIT_BLOCKS = 4  # a shorter job would be mostly the filling of its pipeline
SMALL_BATCH = 64  # tokens up to which prefills are split too: merging costs by the token


class Jobs(NamedTuple):
    """Each is [jobs]. A tile's jobs are neighbours, and unused jobs have no blocks."""

    slot: jax.Array
    first_line: jax.Array
    lines: jax.Array
    oldest: jax.Array  # the first position that any line of the tile sees
    newest: jax.Array  # and the last
    first_block: jax.Array
    blocks: jax.Array


class Schedule(NamedTuple):
    jobs: Jobs
    first_job: jax.Array  # [lines]
    place: jax.Array  # [lines] within the tile
    splits: jax.Array  # [lines] jobs of the tile; 0 for padding
    max_splits: int
    max_split_lines: int  # no more lines than these have several jobs


def schedule(
    metadata: AttentionMetadata, group: int, window: int, block: int, context: int, aim: int
) -> Schedule:
    """A tile with more than 1 / `aim` of the batch's blocks is split, to even out the jobs.

    `block` is the tokens in a block, and `context` the most that a sequence can have.
    """
    tokens = len(metadata.positions)
    row_lines = metadata.query_lens * group
    row_tiles = -(-row_lines // TILE)
    row_starts = jnp.cumsum(row_lines) - row_lines

    # For each tile.
    row, rank, used = _spread(row_tiles, tokens * group // TILE + min(len(row_tiles), tokens))
    lines = jnp.minimum(row_lines[row] - rank * TILE, TILE)
    cached = (metadata.seq_lens - metadata.query_lens)[row]
    newest = cached + (rank * TILE + lines - 1) // group
    oldest = jnp.maximum(cached + rank * TILE // group + 1 - (window or context), 0)
    blocks = jnp.where(used, newest // block - oldest // block + 1, 0)
    share = jnp.maximum(-(-blocks.sum() // aim), MIN_SPLIT_BLOCKS)
    max_splits = min(MAX_SPLITS, aim, -(-context // (block * MIN_SPLIT_BLOCKS)))
    may_split = (metadata.query_lens[row] == 1) | (metadata.num_tokens <= SMALL_BATCH)
    splits = jnp.minimum(-(-blocks // share), jnp.where(may_split, max_splits, 1))

    # For each job. The shares sum to `aim` at most, and rounding up adds under one job a tile.
    tile, part, used = _spread(splits, min(len(splits) + aim, len(splits) * max_splits))
    begin, end = (blocks[tile] * p // jnp.maximum(splits[tile], 1) for p in (part, part + 1))
    jobs = Jobs(
        slot=metadata.slots[row][tile],
        first_line=(row_starts[row] + rank * TILE)[tile],
        lines=lines[tile],
        oldest=oldest[tile],
        newest=newest[tile],
        first_block=oldest[tile] // block + begin,
        blocks=jnp.where(used, end - begin, 0),
    )

    # For each line.
    row, rank, used = _spread(row_lines, tokens * group)
    tile = (jnp.cumsum(row_tiles) - row_tiles)[row] + rank // TILE
    return Schedule(
        jobs,
        first_job=jnp.where(used, (jnp.cumsum(splits) - splits)[tile], 0),
        place=rank % TILE,
        splits=jnp.where(used, splits[tile], 0),
        max_splits=max_splits,
        # Fewer than `aim` tiles can each have more than a share.
        max_split_lines=min(tokens, max(aim, SMALL_BATCH)) * group,
    )


def merge(plan: Schedule, results: jax.Array, log_totals: jax.Array) -> jax.Array:
    """From the kernel's outputs to [lines, KV heads, head_dim], with zeros for padding.

    What no job wrote is arbitrary memory, so it is selected away and never multiplied by zero.
    """
    lines, live = len(plan.splits), plan.splits[:, None, None] > 0

    def weighted_mean(line: jax.Array) -> jax.Array:
        parts, place = jnp.arange(plan.max_splits), plan.place[line, None]
        written = parts < plan.splits[line, None]  # [lines, parts]
        job = plan.first_job[line, None] + jnp.where(written, parts, 0)
        logs = jnp.where(written[..., None], log_totals[job, :, place], -jnp.inf)
        weights = jnp.exp2(logs - logs.max(1, keepdims=True))[..., None]
        return ((weights * results[job, :, place]).sum(1) / weights.sum(1)).astype(results.dtype)

    if plan.max_split_lines == lines:  # in a small bucket, launches cost more than arithmetic
        return jnp.where(live, weighted_mean(jnp.arange(lines)), 0)
    out = jnp.where(live, results[plan.first_job, :, plan.place], 0)
    line, _, used = _spread((plan.splits > 1).astype(jnp.int32), plan.max_split_lines)
    return out.at[jnp.where(used, line, lines)].set(weighted_mean(line), mode="drop")


def _spread(counts: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gives owner i the next counts[i] of `size` places: each one's owner, rank, and if in use."""
    ends, places = jnp.cumsum(counts), jnp.arange(size)
    owners = jnp.minimum(jnp.sum(ends <= places[:, None], 1), len(counts) - 1)
    return owners, places - (ends - counts)[owners], places < ends[-1]
