"""The tokens that a request's own options forbid: allowed_token_ids, bad_words and min_tokens."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np


def packed(tokens: Collection[int], size: int) -> np.ndarray:
    """`size` bytes, with a bit set for each of `tokens`, lowest first."""
    bits = np.zeros(8 * size, bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little")


class TokenMask:
    """Prepared once for all of a request's prompts and choices."""

    def __init__(
        self,
        vocab_size: int,
        allowed: Collection[int] | None,
        bad_sequences: Iterable[Sequence[int]],
        min_tokens: int,
        stop_ids: Collection[int],
    ) -> None:
        size = -(-vocab_size // 8)
        # The last token of each bad word, by the tokens before it.
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in bad_sequences:
            self._after[tuple(start)].append(last)
        self._always = packed(self._after.pop((), []), size)
        if allowed is not None:
            self._always |= ~packed(allowed, size)
        self._any_always = self._always.any()
        self._early = self._always | packed(stop_ids, size)
        self._min_tokens = min_tokens
        self._lengths: dict[int, set[int]] = defaultdict(set)  # of those keys, by last token
        for before in self._after:
            self._lengths[before[-1]].add(len(before))

    def forbidden(self, tokens: list[int], generated: int, size: int) -> np.ndarray | None:
        """`size` bytes of packed bits, for what cannot follow the prompt and reply in `tokens`."""
        now: list[int] = []
        for length in self._lengths.get(tokens[-1], ()):
            if length <= generated:
                now += self._after.get(tuple(tokens[-length:]), ())
        is_early = generated < self._min_tokens
        if not (now or is_early or self._any_always):
            return None
        mask = np.full(size, 0xFF, np.uint8)
        mask[: len(self._always)] = self._early if is_early else self._always
        return mask | packed(now, size) if now else mask
