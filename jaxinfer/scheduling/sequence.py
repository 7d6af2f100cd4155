"""The scheduler's state for one sequence: a prompt and one reply to it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxinfer_convert.lora import Factors


class Tile(NamedTuple):
    """What the vision tower reads at once: a square of an image, or a whole image.

    Its embeddings replace the prompt's tokens from `start` to `end`.
    """

    start: int
    end: int
    key: bytes  # a hash of the pixels and their shape
    pixels: np.ndarray  # [height, width, 3] uint8
    normalization: np.ndarray  # [2, 3] float32: a gain and a bias for each colour
    cost: int = 1  # of running the vision tower on it, in tokens of a step's budget
    columns: int = 0  # tokens in a row, if the text model gives them positions in a grid


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter on the host. Whatever uses it keeps it, even after it is unloaded."""

    name: str
    key: bytes  # a hash of the name and the factors
    factors: Mapping[str, Factors] = field(compare=False, repr=False)  # by the kernel's path


@dataclass(frozen=True, eq=False)
class Owner:
    """Whoever submitted some sequences together. Owners get equal shares of the slots."""

    priority: int = 0  # the lowest goes first


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then the sampled tokens that the host has read
    max_length: int  # of the prompt and the reply; more than the prompt's length
    cache_salt: str = ""
    # For prompt logprobs: the first position whose logits are still needed.
    next_scored: int | None = None
    tiles: tuple[Tile, ...] = ()
    owner: Owner = field(default_factory=Owner)
    adapter: Adapter | None = None
    second_text: int = 0  # where the tokens of type 1 begin, for a cross-encoder; 0 is nowhere
    # For a beam: all those of its search. Each needs every one's logits for its next token.
    siblings: "Collection[Sequence]" = ()
    is_held: bool = False  # it is left out of steps for now

    prompt_length: int = field(init=False)
    pending: int = 0  # tokens sampled on the device that the host has not read
    computed: int = 0  # tokens whose KV the steps planned so far will have written
    slot: int = -1  # its row in the device's tables, while it runs
    adapter_slot: int = -1  # where the device holds its adapter, while it runs
    cached_tokens: int | None = None  # found in the prefix cache when it was first admitted
    # While it waits: the sequence that is computing its prefix, and that prefix's length.
    awaits: "tuple[Sequence, int] | None" = None
    block_keys: list[bytes] = field(default_factory=list)  # of its leading full blocks
    # For the next step, by a tile's key: the rows of the image cache that hold its embeddings.
    tile_rows: dict[bytes, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def uncomputed(self) -> int:
        """Tokens that wait for a forward pass. The last token of a full reply needs none."""
        known = len(self.tokens) + self.pending
        return (known if known < self.max_length else self.max_length - 1) - self.computed

    @property
    def runnable(self) -> int:
        """The uncomputed tokens before the first tile that waits for the vision tower."""
        for tile in self.tiles:
            if tile.end > self.computed and tile.key not in self.tile_rows:
                return max(tile.start - self.computed, 0)
        return self.uncomputed

    def twin(self) -> "Sequence":
        """A copy that is not yet in the scheduler."""
        twin = replace(
            self,
            tokens=list(self.tokens),
            block_keys=list(self.block_keys),
            is_held=False,
            computed=0,
            slot=-1,
            adapter_slot=-1,
            awaits=None,
        )
        twin.prompt_length = self.prompt_length
        return twin

    def append(self, token: int, follows_draft: bool = False) -> None:
        """Record a sampled token.

        A step's tokens must be recorded before the step after the next is planned. If the step
        had draft tokens, they must be recorded before the very next.
        """
        self.tokens.append(token)
        if follows_draft:  # that draft token was accepted, so its KV is valid
            self.computed += 1
        else:
            self.pending -= 1
