"""The one owner of the cache on the host: the blocks and the state that each sequence holds."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxinfer.scheduling.block_pool import Block, BlockPool, block_key, root_key
from jaxinfer.scheduling.cache_layout import CacheLayout, Group
from jaxinfer.scheduling.cache_specs import blocks_for
from jaxinfer.scheduling.recurrent_states import RecurrentStates
from jaxinfer.scheduling.sequence import Sequence


@dataclass(slots=True)
class _Holding:
    """One sequence's blocks."""

    blocks: list[dict[int, Block]]  # for each group, consecutive blocks by their index
    committed: int = 0  # leading full blocks that the prefix cache has been offered
    reserved: int = 0  # leading blocks that have room in every group


class CacheManager:
    def __init__(
        self,
        layout: CacheLayout,
        num_blocks: int,
        num_states: int,
        max_step_tokens: int,
        prefix_caching: bool,
    ) -> None:
        self.layout = layout
        self.num_blocks = num_blocks
        self._block_size = layout.block_size
        self._max_step_tokens = max_step_tokens
        self._prefix_caching = prefix_caching
        self._pools = [BlockPool(num_blocks * pool.width) for pool in layout.pools]
        self._holdings: dict[Sequence, _Holding] = {}
        self._block_copies: list[np.ndarray] = []
        self.states = (
            RecurrentStates(
                num_states, layout.block_size, max_step_tokens, self._key, prefix_caching
            )
            if layout.state_pools
            else None
        )

    @property
    def used_blocks(self) -> float:
        """Of `num_blocks`, in the fullest pool. Cached blocks that nobody holds are unused."""
        return self.num_blocks * max(1 - pool.free_pages / pool.num_pages for pool in self._pools)

    def can_hold(self, length: int) -> bool:
        """Whether one sequence could grow to `length` in an empty cache."""
        return self.layout.blocks_needed(length, self._max_step_tokens) <= self.num_blocks

    def match(self, sequence: Sequence) -> int:
        """The length of the longest cached prefix from which every layer can resume."""
        hit = self._kv_hit(sequence, self._shareable_blocks(sequence))
        while self.states and (resumable := self.states.longest_hit(sequence, hit)) < hit:
            hit = self._kv_hit(sequence, resumable)
        return hit * self._block_size

    def match_or_wait(self, sequence: Sequence) -> int | None:
        """As `match`, or None while a running prefill will extend the match.

        That prefill is remembered, since matching a long prompt in every step would be slow.
        """
        if sequence.awaits:
            other, length = sequence.awaits
            if other in self._holdings and other.computed < length:
                return None
        matched = self.match(sequence)
        sequence.awaits = self._coming_prefix(sequence, matched)
        return None if sequence.awaits else matched

    def _coming_prefix(self, sequence: Sequence, matched: int) -> tuple[Sequence, int] | None:
        """A running sequence that will cache more than `matched`, if need be by a snapshot."""
        size, limit = self._block_size, self._shareable_blocks(sequence)
        if self.states:
            limit = min(limit, self.states.last_stop(sequence) // size)
        index = matched // size
        for other, holding in self._holdings.items() if index < limit else ():
            blocks = min(limit, len(other.tokens) // size)
            if index >= blocks or not other.uncomputed or self._differ(sequence, other, index):
                continue
            common = self._common_blocks(sequence, other, blocks) * size
            if self.states:
                if self.states.request_snapshot(other, common, saved=common - matched):
                    return other, common
            elif holding.committed <= index:
                return other, common
        return None

    def _common_blocks(self, sequence: Sequence, other: Sequence, limit: int) -> int:
        """For two sequences whose first blocks have the same key."""
        if sequence.tiles or other.tiles:
            return bisect_left(range(limit), True, key=partial(self._differ, sequence, other))
        # Comparing tokens is far quicker than hashing them, so one of the two lends its keys.
        size = self._block_size
        blocks = (slice(index * size, (index + 1) * size) for index in range(limit))
        common = next(
            (i for i, block in enumerate(blocks) if sequence.tokens[block] != other.tokens[block]),
            limit,
        )
        self._key(other, common - 1)
        sequence.block_keys[:common] = other.block_keys[:common]
        return common

    def longest_chunk(self, sequence: Sequence) -> int:
        """The most tokens of a prefill that the next step may have."""
        runnable = sequence.runnable
        return min(runnable, self.states.until_stop(sequence)) if self.states else runnable

    def admit(self, sequence: Sequence, matched: int) -> bool:
        """Take the prefix that `match` has just found, and reserve the rest: all, or nothing."""
        if self.states and not self.states.pool.free_pages:
            return False
        hit = matched // self._block_size
        holding = _Holding([], committed=hit)
        unheld = [0] * len(self._pools)  # cached pages that stop being free
        for group in self.layout.groups:
            indices = range(group.spec.first_block(matched, self._block_size), hit)
            found = {i: block for i in indices if (block := self._find(sequence, group, i))}
            holding.blocks.append(found)
            unheld[group.pool] += sum(len(b.pages) for b in found.values() if not b.holders)
        missing = self._missing(holding, len(sequence.tokens), matched)
        if not self._has_room(missing, unheld):
            return False
        if self.states:
            shared = self._kv_hit(sequence, self._shareable_blocks(sequence)) * self._block_size
            self.states.admit(sequence, matched, shared)
        self._share(holding)
        self._allocate(holding, missing)
        self._holdings[sequence] = holding
        return True

    def fork(self, parent: Sequence, child: Sequence) -> bool:
        """Share the parent's full blocks, and copy one that is partly filled: all, or nothing."""
        self.commit(parent)
        full = parent.computed // self._block_size
        end = blocks_for(parent.computed, self._block_size)
        own, missing = self._holdings[parent], [range(full, end)] * len(self.layout.groups)
        has_state = not self.states or self.states.pool.free_pages
        if not (has_state and self._has_room(missing, [0] * len(self._pools))):
            return False
        if self.states:
            self.states.fork(parent, child)
        shared = [{i: block for i, block in blocks.items() if i < full} for blocks in own.blocks]
        self._share(holding := _Holding(shared, own.committed))
        self._allocate(holding, missing)
        self._holdings[child] = holding
        if full < end:
            self._block_copies.append(self.pages([(parent, full), (child, full)]))
        return True

    def take_block_copies(self) -> list[np.ndarray]:
        """Each is [page tables, 2]: from and to. They must run before the next forward pass."""
        copies, self._block_copies = self._block_copies, []
        return copies

    def outgrown(self) -> list[Sequence]:
        """The sequences that may need `commit` or `reserve`, oldest first. Most decodes need
        neither: they are still filling a block that they already hold."""
        outgrown = []
        for sequence, holding in self._holdings.items():
            last_block = (len(sequence.tokens) + sequence.pending - 1) // self._block_size
            if last_block > holding.committed or last_block >= holding.reserved:
                outgrown.append(sequence)
        return outgrown

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Make room for the next step of a sequence that has `length` tokens: all, or nothing."""
        holding = self._holdings[sequence]
        missing = self._missing(holding, length, sequence.computed)
        if not self._has_room(missing, [0] * len(self._pools)):
            return False
        self._allocate(holding, missing)
        return True

    def commit(self, sequence: Sequence) -> None:
        """Cache the blocks that have become full, and free those that have left their window.

        Steps run in order. So a later step may read or reuse a block as soon as the step that
        writes it is planned.
        """
        holding = self._holdings[sequence]
        if self.states:
            self.states.commit(sequence)
        if sequence.computed // self._block_size <= holding.committed:
            return
        full = min(sequence.computed, len(sequence.tokens)) // self._block_size
        for group, blocks in zip(self.layout.groups, holding.blocks, strict=True):
            pool, first_block = self._pools[group.pool], group.spec.first_block
            for index in range(holding.committed, full) if self._prefix_caching else ():
                pool.publish(blocks[index], (group.tables, self._key(sequence, index)))
            before = first_block(holding.committed * self._block_size, self._block_size)
            for index in range(before, first_block(full * self._block_size, self._block_size)):
                pool.release(blocks.pop(index))
        holding.committed = full

    def free(self, sequence: Sequence, is_corrupt: bool = False) -> None:
        """Release all of a sequence's blocks. They stay cached, unless its KV `is_corrupt`."""
        self.commit(sequence)
        holding = self._holdings.pop(sequence)
        if self.states:
            self.states.free(sequence, is_corrupt)
        if is_corrupt:
            for group in self.layout.groups:
                for key in sequence.block_keys[: holding.committed]:
                    self._pools[group.pool].forget((group.tables, key))
        held = [
            (index, self._pools[group.pool], block)
            for group, blocks in zip(self.layout.groups, holding.blocks, strict=True)
            for index, block in blocks.items()
        ]
        # The end of a sequence is the least likely to be shared, so it is evicted first.
        for _, pool, block in sorted(held, key=lambda entry: -entry[0]):
            pool.release(block)

    def pages(self, blocks: list[tuple[Sequence, int]]) -> np.ndarray:
        """[page tables, blocks] for (sequence, block index) pairs that every group holds."""
        pages = [
            page
            for sequence, index in blocks
            for group_blocks in self._holdings[sequence].blocks
            for page in group_blocks[index].pages
        ]
        return np.array(pages, np.int32).reshape(len(blocks), self.layout.num_tables).T

    def page_table(self, sequence: Sequence) -> np.ndarray:
        """[page tables, computed blocks]. A block outside its window has page 0."""
        count = sequence.computed // self._block_size
        table = np.zeros((self.layout.num_tables, count), np.int32)
        for group, blocks in zip(self.layout.groups, self._holdings[sequence].blocks, strict=True):
            if indices := [index for index in blocks if index < count]:
                pages = np.array([blocks[index].pages for index in indices])
                table[group.tables.start : group.tables.stop, indices[0] :] = pages.T
        return table

    def _missing(self, holding: _Holding, length: int, computed: int) -> list[range]:
        """For each group, the indices of the blocks that the next step still needs."""
        missing = []
        for group, blocks in zip(self.layout.groups, holding.blocks, strict=True):
            end = group.spec.reserved_length(length, computed + self._max_step_tokens)
            start = next(reversed(blocks)) + 1 if blocks else holding.committed
            missing.append(range(start, max(start, blocks_for(end, self._block_size))))
        return missing

    def _has_room(self, missing: list[range], taken: list[int]) -> bool:
        free = [pool.free_pages - pages for pool, pages in zip(self._pools, taken, strict=True)]
        for group, indices in zip(self.layout.groups, missing, strict=True):
            free[group.pool] -= len(indices) * len(group.tables)
        return min(free) >= 0

    def _share(self, holding: _Holding) -> None:
        for group, blocks in zip(self.layout.groups, holding.blocks, strict=True):
            for block in blocks.values():
                self._pools[group.pool].share(block)

    def _allocate(self, holding: _Holding, missing: list[range]) -> None:
        for group, blocks, indices in zip(self.layout.groups, holding.blocks, missing, strict=True):
            for index in indices:
                blocks[index] = self._pools[group.pool].allocate(len(group.tables))
        holding.reserved = min(indices.stop for indices in missing)

    def _kv_hit(self, sequence: Sequence, limit: int) -> int:
        """The most leading blocks, up to `limit`, after which every group can resume."""
        hit, agreed = limit, None
        while hit != agreed:  # a shorter prefix needs other blocks of a windowed group
            agreed = hit
            for group in self.layout.groups:
                is_cached = partial(self._is_cached, sequence, group)
                hit = group.spec.longest_hit(is_cached, hit, self._block_size)
        return hit

    def _differ(self, sequence: Sequence, other: Sequence, index: int) -> bool:
        """In that block, or any before it."""
        return self._key(sequence, index) != self._key(other, index)

    def _shareable_blocks(self, sequence: Sequence) -> int:
        """A token whose logits are needed must be computed, so a hit ends before it."""
        if not self._prefix_caching:
            return 0
        scored = sequence.next_scored
        return (len(sequence.tokens) - 1 if scored is None else scored) // self._block_size

    def _find(self, sequence: Sequence, group: Group, index: int) -> Block | None:
        return self._pools[group.pool].find((group.tables, self._key(sequence, index)))

    def _is_cached(self, sequence: Sequence, group: Group, index: int) -> bool:
        return self._find(sequence, group, index) is not None

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """It covers the salt and the adapter, and the tokens and images to the end of the block."""
        keys, size = sequence.block_keys, self._block_size
        for start in range(len(keys) * size, (index + 1) * size, size):
            parent = keys[-1] if keys else root_key(sequence.cache_salt, sequence.adapter)
            tiles = [
                b"%d%b" % (t.start, t.key) for t in sequence.tiles if 0 <= t.start - start < size
            ]
            keys.append(block_key(parent, sequence.tokens[start : start + size], b"".join(tiles)))
        return keys[index]
