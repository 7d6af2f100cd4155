"""Noticing a reply that has fallen into a loop."""

from dataclasses import replace

import numpy as np

from jaxinfer.config.sampling_params import RepetitionDetectionParams, SamplingParams

DEFAULT_DETECTION = RepetitionDetectionParams(min_count=4, min_span=256)


def with_loop_detection(params: SamplingParams) -> SamplingParams:
    """For a chat that sets no token limit, where a loop would run to the end of the context."""
    return replace(params, repetition_detection=params.repetition_detection or DEFAULT_DETECTION)


class LoopDetector:
    """For each block size p, counts down the tokens that must still equal the one p before."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        sizes = np.arange(params.max_pattern_size, 0, -1, dtype=np.int32)  # as `_recent` runs
        self._needed = np.maximum(sizes * params.min_count, params.min_span) - sizes
        self._needed[sizes < params.min_pattern_size] = np.iinfo(np.int32).max
        self._remaining = self._needed.copy()
        self._recent = np.full(len(sizes), -1, np.int32)  # oldest first

    def add(self, token: int) -> bool:
        self._remaining = np.where(self._recent == token, self._remaining - 1, self._needed)
        self._recent[:-1] = self._recent[1:]
        self._recent[-1] = token
        return bool(self._remaining.min() <= 0)
