"""Continuous batching. There are no phases: a step computes some tokens of each sequence.

Every admitted sequence finishes. The cache can hold one whole context, and only an owner's newest
sequence is ever preempted, so the oldest of the best priority always advances.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from jaxinfer.config.resolved import SchedulerConfig
from jaxinfer.scheduling.adapter_slots import AdapterSlots
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.cache_manager import CacheManager
from jaxinfer.scheduling.image_cache import ImageCache, ImageLayout
from jaxinfer.scheduling.plan import Drafts, Step, build_step
from jaxinfer.scheduling.sequence import Adapter, Owner, Sequence
from jaxinfer.scheduling.waiting import WaitingQueue

MAX_SKIPPED = 1024  # waiting sequences that one step looks past, which bounds its host time


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        layout: CacheLayout,
        num_blocks: int,
        num_states: int,
        images: ImageLayout | None = None,
    ) -> None:
        self._new_cache = partial(
            CacheManager,
            layout,
            num_blocks,
            num_states,
            config.max_step_tokens,
            config.prefix_caching,
        )
        self.cache = self._new_cache()
        self._image_layout = images
        self._images = ImageCache(images, config.max_step_tokens) if images else None
        self._new_adapters = partial(AdapterSlots, config.adapter_slots, config.max_num_seqs)
        self.adapters = self._new_adapters()
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # in order of admission
        self.preemptions = 0
        self._whole = config.whole_prompts
        self._forked: list[Sequence] = []  # since the last step
        self._max_step_tokens = config.max_step_tokens
        self._shares: Counter[Owner] = Counter()  # running sequences
        self._free_slots = list(reversed(range(config.max_num_seqs)))

    def add(self, sequence: Sequence) -> None:
        if not self.cache.can_hold(sequence.max_length - 1):
            raise ValueError(f"{sequence.max_length} tokens can never fit in the KV cache")
        self.waiting.add(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Start the parent's twin where the parent is. Without room, it waits and recomputes."""
        is_ready = parent.slot >= 0 and parent.computed == len(parent.tokens)
        if is_ready and self._free_slots and self.cache.fork(parent, child):
            self._start(child, parent.computed)
            self._forked.append(child)
        else:
            self.waiting.add(child, at_front=True)

    def remove(self, sequence: Sequence, is_corrupt: bool = False) -> None:
        """End a waiting or running sequence. A corrupt one's blocks leave the prefix cache."""
        if sequence.slot < 0:
            self.waiting.remove(sequence)
        else:
            self._evict(sequence, is_corrupt)

    def reset(self) -> None:
        """Empty every cache, with no step under way. Running sequences wait again, in order."""
        for sequence in self.running[::-1]:
            self._evict(sequence)
            self.waiting.add(sequence, at_front=True)
        self.cache, self.adapters = self._new_cache(), self._new_adapters()
        if self._image_layout:
            self._images = ImageCache(self._image_layout, self._max_step_tokens)

    def schedule(self, drafts: Drafts | None = None) -> Step | None:
        preemptions = self.preemptions
        self._extend_running()
        admitted = self._admit() if self.waiting and preemptions == self.preemptions else []
        if self.waiting:
            self._make_room_for_siblings()
        admitted += [s for s in self._forked if s.slot >= 0 and s not in admitted]
        self._forked.clear()
        tower_work = self._images.plan(self.running) if self._images else []
        decodes, prefills = ({}, self._pack_prompts()) if self._whole else self._share_tokens()
        if not ((counts := decodes | prefills) or tower_work or admitted):
            return None
        drafts = self._fit(drafts, counts) if drafts else {}
        loads = self.adapters.take_loads()
        step = build_step(counts, admitted, drafts, self.cache, tower_work, loads)
        for sequence in prefills:  # so that what their windows free is free for the next step
            self.cache.commit(sequence)
        return step

    def _extend_running(self) -> None:
        """Reserve each running sequence's next step, and preempt until it fits."""
        for sequence in self.cache.outgrown():
            if sequence.slot < 0:  # preempted for another
                continue
            self.cache.commit(sequence)
            length = sequence.computed + sequence.uncomputed
            while sequence.slot >= 0 and not self.cache.reserve(sequence, length):
                self.preempt(self._first_to_go())

    def _make_room_for_siblings(self) -> None:
        """A beam that has its logits must not keep what a sibling needs in order to get its own."""
        for sequence in [s for s in self.running if s.siblings and not s.uncomputed]:
            if any(other.slot < 0 and not other.is_held for other in sequence.siblings):
                self.preempt(sequence)
                sequence.is_held = True

    def _first_to_go(self) -> Sequence:
        """The newest sequence of the largest share among those of the worst priority."""
        return max(reversed(self.running), key=lambda s: (s.owner.priority, self._shares[s.owner]))

    def preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self.waiting.add(sequence, at_front=True)
        self.preemptions += 1

    def _evict(self, sequence: Sequence, is_corrupt: bool = False) -> None:
        self.running.remove(sequence)
        self._shares[sequence.owner] -= 1
        if not self._shares[sequence.owner]:
            del self._shares[sequence.owner]
        self.cache.free(sequence, is_corrupt)
        self.adapters.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.computed = -1, 0

    def _admit(self) -> list[Sequence]:
        """Start waiting sequences, each after its longest cached prefix."""
        places = len(self._free_slots)
        if not places and len(self._shares) == len(self.running):  # no share can shrink
            return []
        admitted: list[Sequence] = []
        displaced: list[Sequence] = []  # these wait for a later step, when their tokens are read
        for sequence in self._candidates():
            if not (places or self._displaceable(sequence, admitted)):
                break
            if (matched := self.cache.match_or_wait(sequence)) is None:
                # Waiting is cheaper than computing the same prefix twice. Its slot is kept.
                if not places:
                    break
                places -= 1
                continue
            while not (is_admitted := places and self.cache.admit(sequence, matched)) and (
                victim := self._displaceable(sequence, admitted)
            ):
                self._evict(victim)
                displaced.append(victim)
                places, matched = places + 1, self.cache.match(sequence)
            if not is_admitted:
                break
            places -= 1
            self._start(sequence, matched)
            admitted.append(sequence)
        for sequence in admitted:
            self.waiting.remove(sequence)
        for sequence in displaced:
            self._requeue(sequence)
        return admitted

    def _candidates(self) -> Iterator[Sequence]:
        """The waiting sequences in order, without those that must wait for their adapter."""
        passed: set[Adapter] = set()
        skipped = 0
        for sequence in self.waiting.in_order(self._shares):
            if self.adapters.admits(sequence, passed):
                yield sequence
            elif (skipped := skipped + 1) == MAX_SKIPPED:
                return

    def _displaceable(self, waiting: Sequence, admitted: list[Sequence]) -> Sequence | None:
        """The sequence that must make room, if its owner would still have as large a share."""
        least = self._shares[waiting.owner] + 2
        larger = {
            owner: share
            for owner, share in self._shares.items()
            if share >= least and owner.priority >= waiting.owner.priority
        }
        if not larger:
            return None
        owner = max(larger, key=larger.__getitem__)
        newest = next(sequence for sequence in reversed(self.running) if sequence.owner is owner)
        return None if newest in admitted else newest

    def _start(self, sequence: Sequence, matched: int) -> None:
        sequence.slot, sequence.computed = self._free_slots.pop(), matched
        if sequence.cached_tokens is None:
            sequence.cached_tokens = matched
        self.adapters.acquire(sequence, self.waiting)
        self.running.append(sequence)
        self._shares[sequence.owner] += 1

    def _share_tokens(self) -> tuple[dict[Sequence, int], dict[Sequence, int]]:
        """The step's token counts for decodes, and for prefills.

        Decodes go first. The oldest prefill gets at least half of the remaining token budget, so
        a long prompt never starves. The shortest get the rest, so they never wait for long ones.
        """
        decodes, prefills = [], []
        for sequence in self.running:
            if sequence.is_held or (sequence.tiles and not sequence.runnable):
                continue
            if (wanted := sequence.uncomputed) == 1:
                decodes.append(sequence)
            elif wanted:
                prefills.append(sequence)
        del decodes[self._max_step_tokens :]
        budget = self._max_step_tokens - len(decodes)
        longest = {sequence: self.cache.longest_chunk(sequence) for sequence in prefills}
        counts = {oldest: min(longest[oldest], (budget + 1) // 2) for oldest in prefills[:1]}
        budget -= sum(counts.values())
        for sequence in sorted(prefills, key=lambda sequence: sequence.uncomputed):
            given = counts.get(sequence, 0)
            counts[sequence] = min(longest[sequence], given + budget)
            budget -= counts[sequence] - given
        return dict.fromkeys(decodes, 1), {s: count for s, count in counts.items() if count}

    def _pack_prompts(self) -> dict[Sequence, int]:
        """Whole prompts: the oldest, and then each that still fits."""
        counts, budget = {}, self._max_step_tokens
        for sequence in self.running:
            if 0 < sequence.uncomputed <= budget:
                counts[sequence] = sequence.uncomputed
                budget -= sequence.uncomputed
        return counts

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
