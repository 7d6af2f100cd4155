"""The kinds of cache that a layer can declare, and which of a sequence's blocks each one needs.

Block i holds a sequence's tokens from i * block_size on.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


@dataclass(frozen=True)
class FullKV:
    """Keys and values of every token."""

    page_format: Hashable  # layers with equal formats can reuse each other's memory

    def first_block(self, position: int, block_size: int) -> int:
        """The oldest block that the tokens from `position` on attend to."""
        return 0

    def reserved_length(self, length: int, step_end: int) -> int:
        """How many of a sequence's `length` tokens need room before the next step.

        All of them, so that an admitted prefill never runs out of memory half way.
        """
        return length

    def most_blocks(self, length: int, step_tokens: int, block_size: int) -> int:
        """The most that a sequence holds at once, up to `length` in steps of `step_tokens`."""
        return blocks_for(length, block_size)

    def longest_hit(self, is_cached: Callable[[int], bool], limit: int, block_size: int) -> int:
        """The most leading blocks, up to `limit`, after which a sequence can resume."""
        return next((block for block in range(limit) if not is_cached(block)), limit)


@dataclass(frozen=True)
class WindowedKV:
    """Keys and values of the last `window` tokens. Older blocks are freed."""

    page_format: Hashable
    window: int

    def first_block(self, position: int, block_size: int) -> int:
        return max(0, position + 1 - self.window) // block_size

    def reserved_length(self, length: int, step_end: int) -> int:
        """Only as far as the next step can reach: later steps reuse what the window frees."""
        return min(length, step_end)

    def most_blocks(self, length: int, step_tokens: int, block_size: int) -> int:
        # The window ends at the last full block, and a step may start at the end of the next.
        behind = blocks_for(self.window - 1, block_size)
        ahead = blocks_for(block_size - 1 + step_tokens, block_size)
        return min(behind + ahead, blocks_for(length, block_size))

    def longest_hit(self, is_cached: Callable[[int], bool], limit: int, block_size: int) -> int:
        end = block = limit
        while block > self.first_block(end * block_size, block_size):
            block -= 1
            if not is_cached(block):
                end = block
        return end


@dataclass(frozen=True)
class SharedKV:
    """The keys and values of an earlier layer. It takes no memory of its own."""

    layer: int


@dataclass(frozen=True)
class RecurrentState:
    """A state of fixed size for each sequence, in place of blocks."""

    state_format: Hashable  # layers with equal formats are stacked in the same arrays


KVSpec = FullKV | WindowedKV
CacheSpec = KVSpec | SharedKV | RecurrentState
