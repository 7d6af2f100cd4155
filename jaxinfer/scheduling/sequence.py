"""The scheduler's record of one reply."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Tile(NamedTuple):
    """A square of an image, whose embeddings take the place of a run of the prompt's tokens."""

    start: int
    end: int
    key: bytes  # a hash of the pixels
    pixels: np.ndarray  # [size, size, 3] uint8
    colours: np.ndarray  # [2, 3] float32: the gain and the bias that normalise them


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then the sampled tokens that the host has read
    max_length: int  # above the prompt's length
    root_key: bytes = b""
    # Prompt positions from here to the last but one still owe the logprob of their successor.
    next_scored: int | None = None
    tiles: tuple[Tile, ...] = ()

    prompt_length: int = field(init=False)
    pending: int = 0  # tokens sampled on the device that the host has not read
    computed: int = 0  # tokens whose keys and values are written by the steps planned so far
    slot: int = -1  # in the device's tables, while running
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of the leading full pages of `tokens`
    published: int = 0  # leading pages that the prefix cache has been offered
    cached_tokens: int | None = None  # found in the prefix cache when first admitted

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def uncomputed(self) -> int:
        """The last token of all is never fed back."""
        known = len(self.tokens) + self.pending
        return (known if known < self.max_length else self.max_length - 1) - self.computed
