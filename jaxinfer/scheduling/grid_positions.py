"""M-RoPE's positions: a time, a row and a column for each token.

Text has one position on all three axes. An image's tokens share a time, and count their rows and
columns from it. The text after an image goes on from the largest of these, so it is rotated by less
than its place in the sequence.
"""

import numpy as np

from jaxinfer.scheduling.sequence import Tile

AXES = 3


def rope_offsets(tiles: tuple[Tile, ...], start: int, end: int) -> np.ndarray:
    """[AXES, tokens]: what each axis adds to the places from `start` to `end`."""
    offsets, shift = np.zeros((AXES, end - start), np.int32), 0
    for tile in tiles:
        if not tile.columns or tile.start >= end:
            break
        count = tile.end - tile.start
        own_shift = max(count // tile.columns, tile.columns) - count
        if tile.end <= start:
            shift += own_shift
            continue
        own = np.arange(max(start, tile.start), min(end, tile.end)) - tile.start
        grid = np.stack([0 * own, *divmod(own, tile.columns)])
        offsets[:, max(tile.start - start, 0) : tile.end - start] += grid - own
        offsets[:, tile.end - start :] += own_shift
    return offsets + shift
