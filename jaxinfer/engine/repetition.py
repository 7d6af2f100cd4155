"""Detecting a reply that repeats itself."""

import numpy as np

from jaxinfer.config.sampling_params import RepetitionDetectionParams


class LoopDetector:
    """For each pattern size p, counts down how many more tokens must equal the token p earlier."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        sizes = np.arange(params.max_pattern_size, 0, -1, dtype=np.int32)  # in `_recent`'s order
        self._needed = np.maximum(sizes * params.min_count, params.min_span) - sizes
        self._needed[sizes < params.min_pattern_size] = np.iinfo(np.int32).max
        self._remaining = self._needed.copy()
        self._recent = np.full(len(sizes), -1, np.int32)  # oldest first

    def add(self, token: int) -> bool:
        self._remaining = np.where(self._recent == token, self._remaining - 1, self._needed)
        self._recent[:-1] = self._recent[1:]
        self._recent[-1] = token
        return bool(self._remaining.min() <= 0)
