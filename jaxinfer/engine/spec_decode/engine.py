"""Who gets guesses, and how many."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jaxinfer.config.options import SpeculativeConfig
from jaxinfer.scheduling.sequence import Sequence

LONGEST_PAUSE = 64  # tokens


class Proposer(Protocol):
    def can_guess(self, sequence: Sequence) -> bool: ...

    def guess(self, wanted: dict[Sequence, int], settings: np.ndarray) -> dict[Sequence, list[int]]:
        """Up to the wanted count for each. `settings` has the sampler's ROW for each slot."""

    def forget(self, sequence: Sequence) -> None: ...


@dataclass(slots=True)
class _Record:
    depth: int = 3  # how many to guess next
    pause: int = 0  # after the last miss
    resume_at: int = 0  # a length


class Speculator:
    """Guesses go deeper while they hit. After a miss of the first, they pause, for ever longer."""

    def __init__(self, guesser: Proposer, options: SpeculativeConfig) -> None:
        self.guesser = guesser
        self.guessed = self.accepted = 0
        self._options = options
        self._records: defaultdict[Sequence, _Record] = defaultdict(_Record)

    def wanted(self, running: list[Sequence]) -> dict[Sequence, int]:
        if len(running) >= self._options.disable_by_batch_size:
            return {}
        wanted = {}
        for sequence in running:
            record, known = self._records[sequence], len(sequence.tokens)
            room = sequence.max_length - 1 - known
            is_due = known > max(sequence.prompt_length, record.resume_at) and room > 0
            if is_due and sequence.uncomputed == 1 and self.guesser.can_guess(sequence):
                wanted[sequence] = min(record.depth, room, self._options.num_speculative_tokens)
        return wanted

    def learn(self, sequence: Sequence, guessed: int, accepted: int) -> None:
        record = self._records[sequence]
        self.guessed += guessed
        self.accepted += accepted
        if accepted == guessed:
            record.depth = min(2 * record.depth, self._options.num_speculative_tokens)
        else:
            record.depth = max(accepted + 1, record.depth // 2)
        record.pause = 0 if accepted else min(2 * record.pause + 1, LONGEST_PAUSE)
        record.resume_at = len(sequence.tokens) - 1 + record.pause

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self.guesser.forget(sequence)
