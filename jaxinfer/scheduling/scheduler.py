"""Continuous batching. There are no phases, only computed tokens catching up with known ones.

Everything admitted ends: the pool holds one whole context, sequences are admitted in order of
arrival, and only the newest is ever preempted, so the oldest always advances.
"""

from collections import OrderedDict

from jaxinfer.scheduling.block_pool import PagePool, page_key
from jaxinfer.scheduling.plan import Guesses, Step, build_step
from jaxinfer.scheduling.sequence import Sequence


class Scheduler:
    def __init__(
        self,
        num_pages: int,
        page_size: int,
        max_sequences: int,
        max_step_tokens: int,
        prefix_caching: bool = True,
    ) -> None:
        self.pool = PagePool(num_pages)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # oldest first
        self.running: list[Sequence] = []  # in order of admission
        self.preemptions = 0
        self.page_size = page_size
        self._max_step_tokens = max_step_tokens
        self._prefix_caching = prefix_caching
        self._free_slots = list(reversed(range(max_sequences)))

    def add(self, sequence: Sequence) -> None:
        if self._pages_for(sequence.max_length - 1) > self.pool.size:
            raise ValueError(f"{sequence.max_length} tokens can never fit in the page pool")
        self.waiting[sequence] = None

    def confirm(self, sequence: Sequence, token: int, follows_guess: bool = False) -> None:
        """Record a sampled token. Each step's tokens are confirmed before the next but one, or
        before the very next if the step had guesses."""
        sequence.tokens.append(token)
        if follows_guess:  # which was right, so its keys and values stand
            sequence.computed += 1
        else:
            sequence.pending -= 1
        if sequence.computed // self.page_size > sequence.published:
            self._publish(sequence)

    def remove(self, sequence: Sequence, spoiled: bool = False) -> None:
        """End a sequence, wherever it is. The pages of a spoiled one are not shared again."""
        if spoiled:
            for page in sequence.pages:
                self.pool.forget(page)
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self._evict(sequence)

    def schedule(self, guesses: Guesses | None = None) -> Step | None:
        preemptions = self.preemptions
        self._extend_running()
        admitted = self._admit() if preemptions == self.preemptions else {}
        rows = self._share_tokens()
        if not rows:
            return None
        step = build_step(
            rows, admitted, self._fit(guesses, rows) if guesses else {}, self.page_size
        )
        # Steps run in order, so a later one may read a page that this one has yet to write.
        for sequence, _ in rows:
            if sequence.computed <= len(sequence.tokens):  # otherwise `confirm` will
                self._publish(sequence)
        return step

    def _extend_running(self) -> None:
        """Find a page for each sequence that has grown past its own, at the newest one's cost."""
        for sequence in self.running:  # preemption shortens the list from its end
            if len(sequence.tokens) + sequence.pending <= len(sequence.pages) * self.page_size:
                continue
            needed = self._pages_for(sequence.computed + sequence.uncomputed)
            while sequence.slot >= 0 and len(sequence.pages) < needed:
                if self.pool.free:
                    sequence.pages.append(self.pool.allocate())
                else:
                    self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages, sequence.computed, sequence.published = -1, [], 0, 0

    def _admit(self) -> dict[Sequence, int]:
        """Give the oldest waiting sequences a slot and the pages for all of their tokens.

        Returns how many of each one's pages came from the cache.
        """
        admitted = {}
        places = len(self._free_slots)
        for sequence in self.waiting:
            if not places:
                break
            places -= 1  # also for one that is held back, so that later ones cannot crowd it out
            cached = self._cached_pages(sequence)
            if self._can_soon_share_more(sequence, len(cached)):
                continue
            fresh = self._pages_for(len(sequence.tokens)) - len(cached)
            if fresh + sum(map(self.pool.is_free, cached)) > self.pool.free:
                break
            for page in cached:
                self.pool.share(page)
            sequence.pages = cached + [self.pool.allocate() for _ in range(fresh)]
            sequence.slot = self._free_slots.pop()
            sequence.published = len(cached)
            sequence.computed = len(cached) * self.page_size
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            self.running.append(sequence)
            admitted[sequence] = len(cached)
        for sequence in admitted:
            del self.waiting[sequence]
        return admitted

    def _shareable(self, sequence: Sequence) -> int:
        """How many pages may come from the cache: logits need their own token to be computed."""
        if not self._prefix_caching:
            return 0
        scored = sequence.next_scored
        return (len(sequence.tokens) - 1 if scored is None else scored) // self.page_size

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        pages = []
        for index in range(self._shareable(sequence)):
            page = self.pool.find(self._key(sequence, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def _can_soon_share_more(self, sequence: Sequence, index: int) -> bool:
        """Whether a running prefill is about to compute this sequence's first missing page."""
        if index >= self._shareable(sequence):
            return False
        key = self._key(sequence, index)
        return any(
            other.published <= index < len(other.tokens) // self.page_size
            and other.uncomputed
            and self._key(other, index) == key
            for other in self.running
        )

    def _share_tokens(self) -> list[tuple[Sequence, int]]:
        """Decodes go first. The oldest prefill is sure of half of the rest, so a long prompt
        never starves; then the shortest go first, so a short one never waits for a long one."""
        decodes, prefills = [], []
        for sequence in self.running:
            if (wanted := sequence.uncomputed) == 1:
                decodes.append((sequence, 1))
            elif wanted:
                prefills.append(sequence)
        del decodes[self._max_step_tokens :]
        budget = self._max_step_tokens - len(decodes)
        counts = {oldest: min(oldest.uncomputed, (budget + 1) // 2) for oldest in prefills[:1]}
        budget -= sum(counts.values())
        for sequence in sorted(prefills, key=lambda sequence: sequence.uncomputed):
            given = counts.get(sequence, 0)
            counts[sequence] = min(sequence.uncomputed, given + budget)
            budget -= counts[sequence] - given
        return decodes + [row for row in counts.items() if row[1]]

    def _fit(self, guesses: Guesses, rows: list[tuple[Sequence, int]]) -> Guesses:
        """Guesses get only the tokens and the pages that are left over."""
        fitted, budget = {}, self._max_step_tokens - sum(count for _, count in rows)
        for sequence, count in rows:
            known = len(sequence.tokens)
            if sequence not in guesses or sequence.computed + count != known:
                continue
            reach = (len(sequence.pages) + self.pool.free) * self.page_size
            room = min(reach, sequence.max_length - 1)
            if kept := guesses[sequence][: min(budget, room - known)]:
                fitted[sequence], budget = kept, budget - len(kept)
                while len(sequence.pages) < self._pages_for(known + len(kept)):
                    sequence.pages.append(self.pool.allocate())
        return fitted

    def _publish(self, sequence: Sequence) -> None:
        if not self._prefix_caching:
            return
        full = min(sequence.computed, len(sequence.tokens)) // self.page_size
        for index in range(sequence.published, full):
            self.pool.publish(sequence.pages[index], self._key(sequence, index))
        sequence.published = full

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys, size = sequence.keys, self.page_size
        for start in range(len(keys) * size, (index + 1) * size, size):
            parent = keys[-1] if keys else sequence.root_key
            tiles = [
                b"%d%b" % (t.start, t.key) for t in sequence.tiles if 0 <= t.start - start < size
            ]
            keys.append(page_key(parent, sequence.tokens[start : start + size], b"".join(tiles)))
        return keys[index]

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
