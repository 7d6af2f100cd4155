"""The host's side of sampling: it launches each stage for just the rows that need it."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.config.resolved import bucket_for
from jaxinfer.executor.interface import RowLogprobs, RowResult
from jaxinfer.executor.logprobs import LogprobsStage
from jaxinfer.executor.program import State
from jaxinfer.executor.sampler_programs import SamplerPrograms, Stage
from jaxinfer.executor.sampling_inputs import ROW, Variant
from jaxinfer.scheduling.plan import SAMPLE


class Launch(NamedTuple):
    stage: Stage
    rows: np.ndarray  # the indices of its rows among the command's
    padded_result: Any


class DeviceResults(NamedTuple):
    rows: np.ndarray  # of ROW
    launches: list[Launch]

    def done(self) -> bool:
        return all(launch.padded_result.is_ready() for launch in self.launches)

    def result(self) -> list[RowResult]:
        tokens, is_finite = self.rows["target"].copy(), np.zeros(len(self.rows), bool)
        logprobs: list[RowLogprobs | None] = [None] * len(tokens)
        for stage, rows, padded in self.launches:
            values = np.asarray(padded)[: len(rows)]
            if stage == "head":
                is_finite[rows] = values
            elif isinstance(stage, LogprobsStage):
                records: list[Any] = values.view(stage.record).ravel().tolist()
                counts = self.rows["alternatives"][rows].tolist()
                for row, count, (value, rank, ids, top) in zip(rows, counts, records, strict=True):
                    best = zip(ids[:count].tolist(), top[:count].tolist(), strict=True)
                    possible = [pair for pair in best if pair[1] > -np.inf]
                    logprobs[row] = RowLogprobs(value, rank, possible)
            else:
                tokens[rows] = values
        return list(map(RowResult, tokens.tolist(), is_finite.tolist(), logprobs))


NO_RESULTS = DeviceResults(np.zeros(0, ROW), [])


class SamplerLauncher:
    def __init__(self, programs: SamplerPrograms, padded_vocab: int, state: State) -> None:
        self._buckets = buckets = programs.buckets
        self._padded_vocab = padded_vocab
        self._state = state
        self.logprobs_stages = programs.logprobs_stages  # the cheapest first
        self._programs = {
            (stage, size): program(size)
            for stage, program in programs.stages.items()
            for size in buckets
        }

    def sample(self, rows: np.ndarray, masks: dict[int, np.ndarray]) -> DeviceResults:
        launches, most = [], self._buckets[-1]
        # Even with no rows there is one launch. Waiting for it stops the host from planning ever
        # further ahead of a long prefill, which would delay aborts and new requests.
        for first in range(0, max(len(rows), 1), most):
            own_masks = {row - first: m for row, m in masks.items() if 0 <= row - first < most}
            for launch in self._sample_bucket(rows[first : first + most], own_masks):
                launch.padded_result.copy_to_host_async()
                launches.append(launch._replace(rows=launch.rows + first))
        return DeviceResults(rows, launches)

    def warm_up(self) -> None:
        no_mask = np.zeros(self._padded_vocab // 8, np.uint8)
        stages = self.logprobs_stages
        for size, variant in itertools.product(self._buckets, Variant):
            rows = np.ones(size, ROW)
            rows["slot"] = rows["offset"] = 0
            rows["target"], rows["variant"] = SAMPLE, variant
            # Each variant also runs one stage of logprobs. That covers them all: there are no more.
            stage = stages[variant % len(stages)]
            rows["alternatives"], rows["top_k"] = stage.alternatives, int(stage.truncates)
            self.sample(rows, dict.fromkeys(range(size), no_mask)).result()

    def _sample_bucket(self, given: np.ndarray, masks: dict[int, np.ndarray]) -> list[Launch]:
        # As plain words, which NumPy copies much faster than records.
        words = given.view(np.int32).reshape(len(given), ROW.itemsize // 4).copy()
        rows, every_row = words.view(ROW)[:, 0], np.arange(len(words))
        rows["index"] = rows["source"] = every_row
        launches = [self._launch("head", words, every_row)]
        is_drawn = rows["target"] < 0
        if len(chosen := np.flatnonzero(rows["has_penalties"] & is_drawn)):
            self._launch("penalize", words, chosen)
            rows["source"][chosen] = self._buckets[-1] + chosen
        if masks:
            chosen = np.array(list(masks))
            self._launch("mask", words, chosen, masks=self._padded(np.stack(list(masks.values()))))
            rows["source"][chosen] = self._buckets[-1] + chosen
        for variant in sorted(set(rows["variant"][is_drawn].tolist())):
            chosen = np.flatnonzero(is_drawn & (rows["variant"] == variant))
            launches.append(self._launch(Variant(variant), words, chosen))
        if (is_waiting := rows["wants_logprobs"] != 0).any():
            is_cut = is_drawn & ((rows["top_k"] > 0) | (rows["top_p"] < 1))
            is_cut &= self.logprobs_stages[-1].truncates
            for stage in self.logprobs_stages:
                fits = (rows["alternatives"] <= stage.alternatives) & (is_cut == stage.truncates)
                if len(chosen := np.flatnonzero(is_waiting & fits)):
                    launches.append(self._launch(stage, words, chosen))
                    is_waiting[chosen] = False
        return launches

    def _launch(
        self, stage: Stage, words: np.ndarray, chosen: np.ndarray, **inputs: np.ndarray
    ) -> Launch:
        padded = self._padded(words[chosen])
        program = self._programs[stage, len(padded)]
        return Launch(stage, chosen, program(self._state, words=padded, **inputs))

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        padded = np.zeros((bucket_for(len(rows), self._buckets), rows.shape[1]), rows.dtype)
        padded[: len(rows)] = rows
        return padded
