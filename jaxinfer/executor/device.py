"""The executor for real devices: it owns their arrays, and launches the compiled programs."""

from bisect import bisect_left
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.executor import sampler
from jaxinfer.executor.interface import (
    Command,
    ExecutorInfo,
    Forward,
    Pending,
    RowLogprobs,
    RowResult,
    Sample,
    SetPenalties,
)
from jaxinfer.executor.programs import KEPT_TILES, Programs, State
from jaxinfer.executor.sampling_inputs import ROW, PenaltyState
from jaxinfer.model.sharded import Arrays
from jaxinfer.scheduling.plan import Placement, StepPlan
from jaxinfer.scheduling.sequence import Tile


class DeviceResults(NamedTuple):
    launches: list[tuple[Any, int]]  # padded results, and how many of each are real
    logprob_rows: list[int]

    def done(self) -> bool:
        return all(words.is_ready() for words, _ in self.launches)

    def result(self) -> list[RowResult]:
        if not self.launches:
            return []
        words = np.concatenate([np.asarray(words)[:count] for words, count in self.launches])
        rows = words.view(sampler.RESULT).ravel()
        logprobs: list[RowLogprobs | None] = [None] * len(rows)
        for index in self.logprob_rows:
            _, _, logprob, rank, top_ids, top_logprobs = rows[index].item()
            top = zip(top_ids.tolist(), top_logprobs.tolist(), strict=True)
            logprobs[index] = RowLogprobs(logprob, rank, list(top))
        is_finite = map(bool, rows["finite"].tolist())
        return list(map(RowResult, rows["token"].tolist(), is_finite, logprobs))


NO_RESULTS = DeviceResults([], [])


class DeviceExecutor:
    def __init__(self, programs: Programs, weights: Arrays) -> None:
        model, config = programs.model, programs.config
        self.info = ExecutorInfo(
            num_slots=config.max_num_seqs,
            max_model_len=programs.plan.max_model_len,
            padded_vocab=model.padded_vocab,
            cache_layout=model.cache_layout,
            num_blocks=programs.plan.num_blocks,
        )
        self.state: State = programs.allocate() | model.by_child(weights)
        self._config = config
        self._vision = model.spec.vision
        self._packers = {tokens: programs.packer(tokens) for tokens in config.token_buckets}
        self._forward = {tokens: programs.forward(tokens) for tokens in config.token_buckets}
        self._sample = {rows: programs.sample(rows) for rows in config.logits_buckets}
        self._set_pages = programs.set_pages()
        self._set_penalties = programs.set_penalties()
        if self._vision:
            self._embed_tile, self._place_tile = programs.embed_tile(), programs.place_tile()
        self._tile_entries: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def submit(self, command: Command) -> Pending:
        match command:
            case Forward(plan):
                self._run_forward(plan)
            case SetPenalties(slot, state):
                self._set_penalties(self.state, slot=np.int32(slot), new=state)
            case Sample(rows, masks):
                return self._run_sampler(rows, masks)
        return NO_RESULTS

    def warm_up(self) -> None:
        """Run every program at its full size, so that none can first fail under traffic."""
        if self._vision:
            pixels = np.zeros((self._vision.tile_size, self._vision.tile_size, 3), np.uint8)
            blank = Tile(0, 0, b"", pixels, np.zeros((2, 3), np.float32))
            self._place(Placement(blank, first_row=0, num_rows=1, offset=0))
        self._load_prefix(0, np.zeros((self.info.cache_layout.num_tables, 1), np.int32))
        for tokens, packer in self._packers.items():
            # Scratch memory depends only on the bucket, so a few real tokens are enough.
            count = min(tokens, self.info.max_model_len, 8)
            packed = np.zeros(packer.size, np.int32)
            inputs = packer.unpack(packed)
            inputs.positions[:count] = range(count)
            inputs.query_lens[0] = inputs.seq_lens[0] = count
            self._forward[tokens](self.state, packed=packed)
        self.submit(SetPenalties(0, PenaltyState.empty(self.info.padded_vocab)))
        for size in self._sample:
            rows = np.ones(size, ROW)
            rows["slot"] = rows["offset"] = 0
            self.submit(Sample(rows, {0: np.zeros(self.info.padded_vocab // 8, np.uint8)})).result()

    def _run_forward(self, plan: StepPlan) -> None:
        for slot, pages in plan.prefix_pages.items():
            self._load_prefix(slot, pages)
        for placement in plan.placements:
            self._place(placement)
        tokens = _bucket(self._config.token_buckets, len(plan.inputs.token_ids))
        self._forward[tokens](self.state, packed=self._packers[tokens].pack(plan.inputs))

    def _load_prefix(self, slot: int, pages: np.ndarray) -> None:
        padding = self.state["page_table"].shape[1] - pages.shape[1]
        self._set_pages(
            self.state, slot=np.int32(slot), pages=np.pad(pages, [(0, 0), (0, padding)])
        )

    def _place(self, placement: Placement) -> None:
        """The vision tower runs on a tile when a step first reaches it."""
        tile, entries = placement.tile, self._tile_entries
        entry = entries.pop(tile.key, None)
        if entry is None:
            entry = entries.popitem(last=False)[1] if len(entries) == KEPT_TILES else len(entries)
            self._embed_tile(
                self.state,
                entry=np.int32(entry),
                pixels=tile.pixels,
                normalization=tile.normalization,
            )
        entries[tile.key] = entry
        self._place_tile(
            self.state,
            entry=np.int32(entry),
            first_row=np.int32(placement.first_row),
            num_rows=np.int32(placement.num_rows),
            offset=np.int32(placement.offset),
        )

    def _run_sampler(self, rows: np.ndarray, masks: dict[int, np.ndarray]) -> DeviceResults:
        # As plain words, which NumPy copies much faster than records.
        words = rows.view(np.int32).reshape(len(rows), ROW.itemsize // 4)
        launches, most = [], self._config.logits_buckets[-1]
        # Even with no rows there is one launch. Waiting for it stops the host from planning ever
        # further ahead of a long prefill, which would delay aborts and new requests.
        for first in range(0, max(len(rows), 1), most):
            count = min(most, len(rows) - first)
            size = _bucket(self._config.logits_buckets, count)
            padded = np.zeros((size, words.shape[1]), np.int32)
            padded[:count] = words[first : first + count]
            own_masks = self.state["no_masks"][size]
            if masked := [row - first for row in masks if 0 <= row - first < count]:
                own_masks = np.zeros(own_masks.shape, own_masks.dtype)
                own_masks[masked] = [masks[first + row] for row in masked]
                padded.view(ROW)["has_mask"][masked] = True
            results = self._sample[size](self.state, words=padded, masks=own_masks)
            results.copy_to_host_async()
            launches.append((results, count))
        return DeviceResults(launches, rows["wants_logprobs"].nonzero()[0].tolist())


def _bucket(buckets: tuple[int, ...], size: int) -> int:
    return buckets[bisect_left(buckets, size)]
