"""The scheduler's record of one reply."""

from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then the sampled tokens that the host has read
    max_length: int  # above the prompt's length
    root_key: bytes = b""
    # Prompt positions from here to the last but one still owe the logprob of their successor.
    next_scored: int | None = None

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
        return min(len(self.tokens) + self.pending, self.max_length - 1) - self.computed
