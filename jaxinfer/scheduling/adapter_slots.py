"""Which LoRA adapters the device holds, and which sequences must wait for theirs.

A sequence whose adapter has no slot lets the others pass. So that it does not starve, the slot
that has been busy longest then drains: it takes only the batch that was waiting when it was loaded.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from jaxinfer.scheduling.sequence import Adapter, Sequence


class AdapterLoad(NamedTuple):
    slot: int
    adapter: Adapter


@dataclass(eq=False, slots=True)
class _Slot:
    index: int
    adapter: Adapter | None = None
    users: int = 0  # running sequences
    first_batch: set[Sequence] = field(default_factory=set)  # of those that still wait


class AdapterSlots:
    def __init__(self, num_slots: int, batch_size: int) -> None:
        self._batch_size = batch_size
        self._slots = list(map(_Slot, range(num_slots)))  # by when each last became busy or idle
        self._resident: dict[Adapter, _Slot] = {}
        self._loads: list[AdapterLoad] = []

    @property
    def in_use(self) -> tuple[str, ...]:
        return tuple(adapter.name for adapter, slot in self._resident.items() if slot.users)

    def admits(self, sequence: Sequence, passed: set[Adapter]) -> bool:
        """`passed` has the adapters without a slot that are ahead in the queue, and may grow."""
        if not (adapter := sequence.adapter):
            return True
        if slot := self._resident.get(adapter):
            return sequence in slot.first_batch or slot not in self._slots[: len(passed)]
        if all(slot.users for slot in self._slots):
            passed.add(adapter)
        return adapter not in passed

    def acquire(self, sequence: Sequence, waiting: Iterable[Sequence]) -> None:
        if not (adapter := sequence.adapter):
            return
        if not (slot := self._resident.get(adapter)):
            slot = self._load(adapter)
            alike = (other for other in waiting if other.adapter == adapter)
            slot.first_batch = set(islice(alike, self._batch_size))
        slot.first_batch.discard(sequence)
        if not slot.users:
            self._move_to_end(slot)
        slot.users += 1
        sequence.adapter_slot = slot.index

    def release(self, sequence: Sequence) -> None:
        if sequence.adapter:
            slot, sequence.adapter_slot = self._resident[sequence.adapter], -1
            slot.users -= 1
            if not slot.users:
                self._move_to_end(slot)

    def take_loads(self) -> list[AdapterLoad]:
        """For the next step. Steps run in order, so an earlier one still sees the old adapter."""
        loads, self._loads = self._loads, []
        return loads

    def _load(self, adapter: Adapter) -> _Slot:
        slot = next(slot for slot in self._slots if not slot.users)
        if slot.adapter:
            del self._resident[slot.adapter]
        slot.adapter, self._resident[adapter] = adapter, slot
        self._loads.append(AdapterLoad(slot.index, adapter))
        return slot

    def _move_to_end(self, slot: _Slot) -> None:
        self._slots.remove(slot)
        self._slots.append(slot)
