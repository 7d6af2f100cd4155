"""The pool of recurrent states: one for each running sequence, and the rest for snapshots.

A state cannot be cut back to an earlier token. So a prefix hit needs a snapshot: a copy of the
state from the end of that very block. Snapshots are cached under the block's key, and give way to
running sequences, least recently used first.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from jaxinfer.scheduling.block_pool import Block, BlockPool
from jaxinfer.scheduling.cache_specs import blocks_for
from jaxinfer.scheduling.sequence import Sequence

# The next turn of a chat may rewrite this many tokens at the end of a prompt, such as "<think>".
GENERATION_PROMPT = 16
# The tokens of a reply between snapshots. A shorter shared prefix is not worth a snapshot either.
SNAPSHOT_INTERVAL = 64


class StateCopy(NamedTuple):
    source: int
    target: int


class _Snapshot(NamedTuple):
    block: Block
    length: int  # the tokens that it has seen


@dataclass(slots=True)
class _Holding:
    live: Block  # which each step updates in place
    stops: set[int]  # the lengths at which a step must end, for a snapshot
    unpublished: _Snapshot | None = None  # until the host has read its last token
    last_of_reply: Block | None = None


class RecurrentStates:
    def __init__(
        self,
        num_states: int,
        block_size: int,
        max_step_tokens: int,
        block_key: Callable[[Sequence, int], bytes],
        takes_snapshots: bool,
    ) -> None:
        self.pool = BlockPool(num_states)
        self._block_size = block_size
        self._max_step_tokens = max_step_tokens
        self._block_key = block_key
        self._takes_snapshots = takes_snapshots
        self._interval = blocks_for(SNAPSHOT_INTERVAL, block_size) * block_size
        self._holdings: dict[Sequence, _Holding] = {}
        self._restores: list[StateCopy] = []

    def index(self, sequence: Sequence) -> int:
        return self._holdings[sequence].live.pages[0]

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        """The most leading blocks, up to `limit`, that end in a snapshot."""
        keys = ((end, self._block_key(sequence, end - 1)) for end in range(limit, 0, -1))
        return next((end for end, key in keys if self.pool.find(key)), 0)

    def admit(self, sequence: Sequence, matched: int, shared: int) -> None:
        """Start from the snapshot at `matched`. The caller has checked that a state is free.

        The KV of `shared` tokens is cached, so that is where this prompt parts from an earlier one.
        """
        snapshot = self.pool.find(self._key(sequence, matched)) if matched else None
        assert snapshot or not matched
        if snapshot:
            self.pool.touch(snapshot)
        # If only the snapshot itself is free, it is taken over, and the copy changes nothing.
        holding = self._holdings[sequence] = _Holding(self.pool.allocate(1), set())
        if snapshot:
            self._restores.append(StateCopy(snapshot.pages[0], holding.live.pages[0]))
        if self._takes_snapshots:
            # One for the next turn, and one for another question about the same long text.
            last = self.last_stop(sequence)
            holding.stops = {last, self._whole_blocks(last - self._max_step_tokens)}
            if matched + self._interval <= shared < last:
                holding.stops.add(shared)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """The caller has checked that a state is free."""
        holding = self._holdings[child] = _Holding(self.pool.allocate(1), set())
        self._restores.append(StateCopy(self.index(parent), holding.live.pages[0]))

    def last_stop(self, sequence: Sequence) -> int:
        """Where the last snapshot of its prompt is taken."""
        return self._whole_blocks(sequence.prompt_length - GENERATION_PROMPT)

    def request_snapshot(self, sequence: Sequence, length: int, saved: int) -> bool:
        """Whether a running sequence will take one at `length`, to save another `saved` tokens."""
        stops = self._holdings[sequence].stops
        if length <= sequence.computed or (length not in stops and saved < self._interval):
            return False
        stops.add(length)
        return True

    def until_stop(self, sequence: Sequence) -> int:
        """The most tokens that its next step may have."""
        ahead = (stop - sequence.computed for stop in self._holdings[sequence].stops)
        return min((count for count in ahead if count > 0), default=sequence.uncomputed)

    def plan_copies(self, stepped: Iterable[Sequence]) -> tuple[list[StateCopy], list[StateCopy]]:
        """The copies to make before and after a step, which has advanced these sequences."""
        restores, self._restores, snapshots = self._restores, [], []
        for sequence in stepped if self._takes_snapshots else ():
            holding, length = self._holdings[sequence], sequence.computed
            is_due = length in holding.stops or (
                length >= sequence.prompt_length and length % self._interval == 0
            )
            if is_due and self.pool.free_pages and not holding.unpublished:
                holding.unpublished = _Snapshot(block := self.pool.allocate(1), length)
                snapshots.append(StateCopy(holding.live.pages[0], block.pages[0]))
        return restores, snapshots

    def commit(self, sequence: Sequence) -> None:
        """Cache its new snapshot, once its key is known. A reply keeps only its latest."""
        holding = self._holdings[sequence]
        if not holding.unpublished or holding.unpublished.length > len(sequence.tokens):
            return
        (block, length), holding.unpublished = holding.unpublished, None
        self.pool.publish(block, self._key(sequence, length))
        self.pool.release(block)
        if length not in holding.stops:
            if holding.last_of_reply:
                self.pool.forget(holding.last_of_reply.key)
            holding.last_of_reply = block

    def free(self, sequence: Sequence, is_corrupt: bool) -> None:
        holding = self._holdings.pop(sequence)
        self.pool.release(holding.live)
        if holding.unpublished:
            self.pool.release(holding.unpublished.block)
        for key in sequence.block_keys if is_corrupt else ():
            self.pool.forget(key)

    def _key(self, sequence: Sequence, length: int) -> bytes:
        return self._block_key(sequence, length // self._block_size - 1)

    def _whole_blocks(self, length: int) -> int:
        return length - length % self._block_size
