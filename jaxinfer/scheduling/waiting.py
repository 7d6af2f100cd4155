"""The sequences that wait for a slot, and the order in which they get one."""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping

from jaxinfer.scheduling.sequence import Owner, Sequence


class WaitingQueue:
    """The best priority goes first, then the owner with the fewest running sequences, then the
    one that has waited longest for its turn. With one sequence each, that is order of arrival."""

    def __init__(self) -> None:
        self.adapters: Counter[str] = Counter()  # the sequences that wait with each
        self._queues: dict[Owner, OrderedDict[Sequence, None]] = {}
        self._turns: dict[Owner, int] = {}
        self._clock = itertools.count(1)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._queues.values())

    def add(self, sequence: Sequence, at_front: bool = False) -> None:
        owner = sequence.owner
        if owner not in self._queues:
            self._queues[owner], self._turns[owner] = OrderedDict(), next(self._clock)
        self._queues[owner][sequence] = None
        self._length += 1
        if sequence.adapter:
            self.adapters[sequence.adapter.name] += 1
        if at_front:
            self._queues[owner].move_to_end(sequence, last=False)
            self._turns[owner] = -next(self._clock)

    def remove(self, sequence: Sequence) -> None:
        """This uses its owner's turn."""
        owner = sequence.owner
        del self._queues[owner][sequence]
        self._length -= 1
        if sequence.adapter:
            self.adapters -= Counter([sequence.adapter.name])
        self._turns[owner] = next(self._clock)
        if not self._queues[owner]:
            del self._queues[owner], self._turns[owner]

    def in_order(self, running: Mapping[Owner, int]) -> Iterator[Sequence]:
        """As if each in turn were admitted. The queue must not change meanwhile."""
        heap = [
            (owner.priority, running.get(owner, 0), self._turns[owner], iter(queue))
            for owner, queue in self._queues.items()
        ]
        heapq.heapify(heap)
        while heap:
            priority, share, turn, rest = heapq.heappop(heap)
            if sequence := next((each for each in rest if not each.is_held), None):
                yield sequence
                heapq.heappush(heap, (priority, share + 1, turn, rest))
