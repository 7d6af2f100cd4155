"""Cuts a ragged batch into jobs for the attention kernel.

For one KV head, the queries are a matrix with a line for each token and each head of its group.
A tile is up to TILE lines of one sequence, and a job is a tile with a run of blocks of its context.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.kernels.gpu.common import spread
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
    # The lines that have several jobs, padded with the number of lines. None in a small bucket,
    # where any line may be split.
    split_lines: jax.Array | None


def schedule(
    metadata: AttentionMetadata,
    group: int,
    window: int,
    block: int,
    context: int,
    aim: int,
    is_causal: bool = True,
) -> Schedule:
    """A tile with more than 1 / `aim` of the batch's blocks is split, to even out the jobs.

    `block` is the tokens in a block, and `context` the most that a sequence can have.
    """
    tokens = len(metadata.positions)
    row_lines = metadata.query_lens * group
    row_tiles = -(-row_lines // TILE)
    row_starts = jnp.cumsum(row_lines) - row_lines

    # For each tile.
    row, rank, used = spread(row_tiles, tokens * group // TILE + min(len(row_tiles), tokens))
    rank = row_tiles[row] - 1 - rank  # the last tile sees the most, so it starts first
    lines = jnp.minimum(row_lines[row] - rank * TILE, TILE)
    cached = (metadata.seq_lens - metadata.query_lens)[row]
    newest = (
        cached + (rank * TILE + lines - 1) // group if is_causal else metadata.seq_lens[row] - 1
    )
    oldest = jnp.maximum(cached + rank * TILE // group + 1 - (window or context), 0)
    blocks = jnp.where(used, newest // block - oldest // block + 1, 0)
    share = jnp.maximum(-(-blocks.sum() // aim), MIN_SPLIT_BLOCKS)
    max_splits = min(MAX_SPLITS, aim, -(-context // (block * MIN_SPLIT_BLOCKS)))
    may_split = (metadata.query_lens[row] == 1) | (metadata.num_tokens <= SMALL_BATCH)
    splits = jnp.minimum(-(-blocks // share), jnp.where(may_split, max_splits, 1))

    # For each job. The shares sum to `aim` at most, and rounding up adds under one job a tile.
    tile, part, used = spread(splits, min(len(splits) + aim, len(splits) * max_splits))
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
    row, rank, used = spread(row_lines, tokens * group)
    tile = jnp.cumsum(row_tiles)[row] - 1 - rank // TILE
    line_splits = jnp.where(used, splits[tile], 0)
    # Fewer than `aim` tiles can each have more than a share.
    split_lines, most_split = None, max(aim, SMALL_BATCH)
    if tokens > most_split:
        most_lines = max(aim * min(group, TILE), SMALL_BATCH * group)
        split_lines = jnp.flatnonzero(line_splits > 1, size=most_lines, fill_value=tokens * group)
    return Schedule(
        jobs,
        first_job=jnp.where(used, (jnp.cumsum(splits) - splits)[tile], 0),
        place=rank % TILE,
        splits=line_splits,
        split_lines=split_lines,
    )
