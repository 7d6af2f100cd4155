"""Owns the device's state and launches the programs. Only `read` waits for the device."""

from bisect import bisect_left
from collections import OrderedDict
from typing import Any

import jax
import numpy as np

from jaxinfer.executor import sampler
from jaxinfer.executor.programs import KEPT_TILES, Programs, pack_plan
from jaxinfer.executor.sampling_inputs import ROW, PenaltyState, empty_history
from jaxinfer.model.loader import Weights
from jaxinfer.model.vision.tower import Tower
from jaxinfer.scheduling.plan import Placement, StepPlan
from jaxinfer.scheduling.sequence import Tile

Launched = list[tuple[Any, int]]  # padded results, and how many are real


class Runner:
    def __init__(self, programs: Programs, weights: Weights) -> None:
        self.sizes = sizes = programs.sizes
        self.padded_vocab = programs.decoder.shard.padded_vocab
        self.device_count = programs.decoder.shard.tp_size
        self.page_size = programs.decoder.kernels.page_size
        self._forward = {tokens: programs.forward(tokens) for tokens in sizes.token_buckets}
        self._sample = {rows: programs.sample(rows) for rows in sizes.row_buckets}
        self._set_pages = programs.set_pages()
        self._set_history = programs.set_history()
        self._weights = programs.decoder.text_weights(weights)
        self._head_weights = programs.decoder.head_weights(weights)
        self._tiles = _Tiles(programs, programs.tower, weights) if programs.tower else None
        state, self._no_bans = programs.zeros()()
        self._caches, self._page_table, self._hidden, self._last_tokens, self._history = state

    def forward(self, plan: StepPlan, pad_to: int = 0) -> None:
        for slot, pages in plan.shared_pages:
            row = np.zeros(self._page_table.shape[1], np.int32)
            row[: len(pages)] = pages
            (self._page_table,) = self._set_pages(self._page_table, np.int32(slot), row)
        if self._tiles:
            self._hidden = self._tiles.place(self._hidden, plan.placements)
        tokens = _bucket(self.sizes.token_buckets, max(len(plan.tokens), pad_to))
        self._caches, self._page_table, self._hidden = self._forward[tokens](
            self._weights,
            self._caches,
            self._page_table,
            self._hidden,
            self._last_tokens,
            pack_plan(plan, tokens, self.sizes.slots),
        )

    def set_history(self, slot: int, history: PenaltyState) -> None:
        (self._history,) = self._set_history(self._history, np.int32(slot), history)

    def sample(self, rows: np.ndarray, bans: dict[int, np.ndarray]) -> Launched:
        """Sample or score `rows` of the last forward pass. `bans` has the bitmasks of some."""
        launched = []
        # With nothing to read, the host would plan ever further ahead, and abort ever later.
        rows = rows if len(rows) else np.zeros(1, ROW)
        # As plain words, which NumPy copies far sooner than records.
        words, block = rows.view(np.int32).reshape(len(rows), -1), self.sizes.row_buckets[-1]
        for first in range(0, len(rows), block):
            count = min(block, len(rows) - first)
            size = _bucket(self.sizes.row_buckets, count)
            padded = np.zeros((size, words.shape[1]), np.int32)
            padded[:count] = words[first : first + count]
            mask: Any = self._no_bans[size]
            if banned := [row - first for row in bans if 0 <= row - first < count]:
                mask = np.zeros(mask.shape, mask.dtype)
                mask[banned] = [bans[first + row] for row in banned]
                padded.view(ROW)["has_bans"][banned] = True
            self._last_tokens, self._history, results = self._sample[size](
                self._head_weights,
                self._hidden,
                self._last_tokens,
                self._history,
                padded,
                mask,
            )
            results.copy_to_host_async()
            launched.append((results, count))
        return launched

    def read(self, launched: Launched) -> np.ndarray:
        """A sampler.RESULT for each row, and perhaps a spare one."""
        words = np.concatenate([np.asarray(results)[:count] for results, count in launched])
        return np.frombuffer(words, sampler.RESULT)

    def warm_up(self) -> None:
        """Run every program at its full size, so that none can first fail under traffic."""
        sizes = self.sizes
        if self._tiles:
            self._hidden = self._tiles.place(self._hidden, [Placement(self._tiles.blank, 0, 1, 0)])
        for tokens in sizes.token_buckets:
            # Scratch memory is set by the bucket. A few live tokens run the same program sooner.
            count = min(tokens, sizes.max_length, 8)
            slots, counts, lengths = np.array([[0], [count], [count]], np.int32)
            pages = np.arange(count, dtype=np.int32) // self.page_size
            plan = StepPlan(np.zeros(count, np.int32), pages, slots, counts, lengths, [(0, [0])])
            self.forward(plan, pad_to=tokens)
        self.set_history(0, empty_history(self.padded_vocab))
        for size in sizes.row_buckets:
            rows = np.ones(size, ROW)
            rows["slot"] = rows["offset"] = 0
            self.read(self.sample(rows, {0: np.zeros(self.padded_vocab // 8, np.uint8)}))


class _Tiles:
    """Runs the vision tower, one tile at a time, as steps reach them."""

    def __init__(self, programs: Programs, tower: Tower, weights: Weights) -> None:
        pixels = np.zeros((tower.spec.tile_size, tower.spec.tile_size, 3), np.uint8)
        self.blank = Tile(0, 0, b"", pixels, np.zeros((2, 3), np.float32))
        self._weights = tower.own_weights(weights)
        self._embed, self._place = programs.embed_tile(tower), programs.place_tile(tower)
        self._recent: OrderedDict[bytes, jax.Array] = OrderedDict()

    def place(self, hidden: jax.Array, placements: list[Placement]) -> jax.Array:
        for tile, *numbers in placements:
            embeddings = self._recent.pop(tile.key, None)
            if embeddings is None:
                if len(self._recent) == KEPT_TILES:
                    # Launches do not wait, so their results could pile up past the budget.
                    self._recent.popitem(last=False)[1].block_until_ready()
                (embeddings,) = self._embed(self._weights, tile.pixels, tile.colours)
            self._recent[tile.key] = embeddings
            (hidden,) = self._place(hidden, embeddings, np.array(numbers, np.int32))
        return hidden


def _bucket(buckets: tuple[int, ...], size: int) -> int:
    return buckets[bisect_left(buckets, size)]
