"""Continuous batching. There are no phases: a step computes some tokens of each sequence.

Every admitted sequence finishes. The cache can hold one whole context, sequences are admitted in
order of arrival, and only the newest is ever preempted, so the oldest always advances.
"""

from collections import OrderedDict

from jaxinfer.config.resolved import SchedulerConfig
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.cache_manager import CacheManager
from jaxinfer.scheduling.plan import Drafts, Step, build_step
from jaxinfer.scheduling.sequence import Sequence


class Scheduler:
    def __init__(self, config: SchedulerConfig, layout: CacheLayout, num_blocks: int) -> None:
        self.cache = CacheManager(layout, num_blocks, config.max_step_tokens, config.prefix_caching)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # oldest first
        self.running: list[Sequence] = []  # in order of admission
        self.preemptions = 0
        self._max_step_tokens = config.max_step_tokens
        self._free_slots = list(reversed(range(config.max_num_seqs)))

    def add(self, sequence: Sequence) -> None:
        if not self.cache.can_hold(sequence.max_length - 1):
            raise ValueError(f"{sequence.max_length} tokens can never fit in the KV cache")
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence, is_corrupt: bool = False) -> None:
        """End a waiting or running sequence. A corrupt one's blocks leave the prefix cache."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self._evict(sequence, is_corrupt)

    def schedule(self, drafts: Drafts | None = None) -> Step | None:
        preemptions = self.preemptions
        self._extend_running()
        admitted = self._admit() if preemptions == self.preemptions else []
        decodes, prefills = self._share_tokens()
        if not (counts := decodes | prefills):
            return None
        step = build_step(counts, admitted, self._fit(drafts, counts) if drafts else {}, self.cache)
        for sequence in prefills:  # so that what their windows free is free for the next step
            self.cache.commit(sequence)
        return step

    def _extend_running(self) -> None:
        """Reserve each running sequence's next step, and preempt the newest until it fits."""
        for sequence in self.cache.outgrown():
            if sequence.slot < 0:  # preempted for an older one
                continue
            self.cache.commit(sequence)
            length = sequence.computed + sequence.uncomputed
            while sequence.slot >= 0 and not self.cache.reserve(sequence, length):
                self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _evict(self, sequence: Sequence, is_corrupt: bool = False) -> None:
        self.running.remove(sequence)
        self.cache.free(sequence, is_corrupt)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.computed = -1, 0

    def _admit(self) -> list[Sequence]:
        """Start the oldest waiting sequences, each after its longest cached prefix."""
        admitted = []
        places = len(self._free_slots)
        for sequence in self.waiting:
            if not places:
                break
            places -= 1  # also for one that is held back, so that later ones cannot take its slot
            matched = self.cache.match(sequence)
            if self.cache.will_match_more(sequence, matched):
                continue  # waiting is cheaper than computing the same prefix twice
            if not self.cache.admit(sequence, matched):
                break
            sequence.slot, sequence.computed = self._free_slots.pop(), matched
            if sequence.cached_tokens is None:
                sequence.cached_tokens = matched
            self.running.append(sequence)
            admitted.append(sequence)
        for sequence in admitted:
            del self.waiting[sequence]
        return admitted

    def _share_tokens(self) -> tuple[dict[Sequence, int], dict[Sequence, int]]:
        """The step's token counts for decodes, and for prefills.

        Decodes go first. The oldest prefill gets at least half of the remaining token budget, so
        a long prompt never starves. The shortest get the rest, so they never wait for long ones.
        """
        decodes, prefills = [], []
        for sequence in self.running:
            if (wanted := sequence.uncomputed) == 1:
                decodes.append(sequence)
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
        return dict.fromkeys(decodes, 1), {s: count for s, count in counts.items() if count}

    def _fit(self, drafts: Drafts, counts: dict[Sequence, int]) -> Drafts:
        """Draft tokens get only the token budget and the blocks that are left over."""
        fitted, budget = {}, self._max_step_tokens - sum(counts.values())
        for sequence, count in counts.items():
            known = len(sequence.tokens)
            if sequence not in drafts or sequence.computed + count != known:
                continue
            kept = drafts[sequence][: min(budget, sequence.max_length - 1 - known)]
            while kept and not self.cache.reserve(sequence, known + len(kept)):
                kept.pop()
            if kept:
                fitted[sequence], budget = kept, budget - len(kept)
        return fitted
