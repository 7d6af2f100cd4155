"""Prompt lookup: drafts the tokens that followed the sequence's last n-gram earlier on."""

import numpy as np

from jaxinfer.scheduling.plan import Drafts
from jaxinfer.scheduling.sequence import Sequence


class NgramProposer:
    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = range(longest, shortest - 1, -1)
        self._texts: dict[Sequence, str] = {}  # a character for each token, for `str.rfind`

    def can_propose(self, sequence: Sequence) -> bool:
        return self._after_match(sequence, self._sizes[-1]) > 0

    def propose(self, wanted: dict[Sequence, int], settings: np.ndarray) -> Drafts:
        drafts = {}
        for sequence, count in wanted.items():
            start = next(filter(None, (self._after_match(sequence, n) for n in self._sizes)))
            following = sequence.tokens[start : start + count]
            drafts[sequence] = (following * count)[:count]  # a match near the end repeats
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)

    def reset_cache(self) -> None:
        """It holds nothing that a model has computed."""

    def _after_match(self, sequence: Sequence, size: int) -> int:
        """The position after the latest earlier occurrence of the last `size` tokens, or 0."""
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, sequence.tokens[len(text) :]))
        found = text.rfind(text[-size:], 0, -1)
        return 0 if found < 0 else found + size
