"""The pages that hold images' embeddings on the device, and the vision tower's share of a step.

A large image is the work of many steps. Its sequence waits before it, and the others go on. Until
then its pages also hold the tower's own state, so several images can be under way at once.
"""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from jaxinfer.scheduling.cache_specs import blocks_for
from jaxinfer.scheduling.sequence import Sequence, Tile


class ImageLayout(NamedTuple):
    page_size: int  # in tokens
    num_pages: int
    tile_pages: int  # the most that one tile takes


class TowerWork(NamedTuple):
    """The part of a tile's cost from `start` to `end`. Only the first part has the pixels."""

    tile: Tile
    pages: np.ndarray
    start: int
    end: int


@dataclass(eq=False, slots=True)
class _Entry:
    pages: np.ndarray
    remaining: int  # of its tile's cost


class ImageCache:
    def __init__(self, layout: ImageLayout, max_step_tokens: int) -> None:
        self._layout = layout
        self._max_step_tokens = max_step_tokens
        self._free = list(range(layout.num_pages))
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # least recently used first

    def plan(self, running: list[Sequence]) -> list[TowerWork]:
        """The tower's work before the next forward pass. It sets each sequence's `tile_rows`."""
        wanted = {s: tiles for s in running if s.tiles and (tiles := self._next_tiles(s))}
        if not wanted:
            return []
        work = self._share_budget(self._reserve(list(wanted.values())))
        for sequence, tiles in wanted.items():
            sequence.tile_rows = {t.key: self._rows(t) for t in takewhile(self._is_ready, tiles)}
        return work

    def _next_tiles(self, sequence: Sequence) -> list[Tile]:
        """Those that the next step could reach."""
        start, end = sequence.computed, sequence.computed + self._max_step_tokens
        return [tile for tile in sequence.tiles if tile.end > start and tile.start < end]

    def _reserve(self, wanted: list[list[Tile]]) -> list[Tile]:
        """The tiles that have pages, for the oldest sequence first.

        A sequence holds only a leading run of its tiles, so it can always use them and let go.
        Once a tile has to wait, later ones take only the pages that no tile can need.
        """
        entries, layout = self._entries, self._layout
        runs = (takewhile(lambda tile: tile.key in entries, tiles) for tiles in wanted)
        held = {tile.key for run in runs for tile in run}
        spare, is_blocked, reserved = layout.num_pages - layout.tile_pages, False, {}
        for tiles in wanted:
            for tile in tiles:
                if tile.key not in entries:
                    count = blocks_for(tile.end - tile.start, layout.page_size)
                    sizes = [len(entries[key].pages) for key in held]
                    small = sum(size for size in sizes if size <= spare)
                    fits = sum(sizes) + count <= layout.num_pages
                    if not fits or (is_blocked and small + count > spare):
                        is_blocked = True
                        break
                    entries[tile.key] = _Entry(self._take(count, held), tile.cost)
                entries.move_to_end(tile.key)
                held.add(tile.key)
                reserved[tile.key] = tile
        return list(reserved.values())

    def _take(self, count: int, held: set[bytes]) -> np.ndarray:
        while len(self._free) < count:
            oldest = next(key for key in self._entries if key not in held)
            self._free += self._entries.pop(oldest).pages.tolist()
        return np.array([self._free.pop() for _ in range(count)], np.int32)

    def _share_budget(self, tiles: list[Tile]) -> list[TowerWork]:
        """It equals the token budget. The oldest tile gets half, and the cheapest the rest."""
        tiles = [tile for tile in tiles if not self._is_ready(tile)]
        remaining = {tile.key: self._entries[tile.key].remaining for tile in tiles}
        budget = self._max_step_tokens
        shares = {tile.key: min(remaining[tile.key], (budget + 1) // 2) for tile in tiles[:1]}
        budget -= sum(shares.values())
        for key in sorted(remaining, key=remaining.__getitem__):
            given = shares.get(key, 0)
            shares[key] = min(remaining[key], given + budget)
            budget -= shares[key] - given
        return [self._advance(tile, shares[tile.key]) for tile in tiles if shares[tile.key]]

    def _advance(self, tile: Tile, share: int) -> TowerWork:
        entry = self._entries[tile.key]
        start = tile.cost - entry.remaining
        entry.remaining -= share
        if start:  # a leading host would send them to its followers with each step
            tile = tile._replace(pixels=tile.pixels[:0])
        return TowerWork(tile, entry.pages, start, start + share)

    def _is_ready(self, tile: Tile) -> bool:
        return tile.key in self._entries and not self._entries[tile.key].remaining

    def _rows(self, tile: Tile) -> np.ndarray:
        size = self._layout.page_size
        return (self._entries[tile.key].pages[:, None] * size + np.arange(size)).ravel()
