"""Keeps one sequence's slow grammar from delaying a whole step.

Masks are computed while the forward pass runs, and the step waits for them only briefly. A
sequence whose masks are slow is instead held out of steps until its next mask is ready.
"""

from collections.abc import Mapping
from concurrent.futures import wait

from jaxinfer.engine.constraint import Constraint
from jaxinfer.scheduling.plan import LogitsIndex
from jaxinfer.scheduling.sequence import Sequence

PATIENCE_SECONDS = 0.1


class MaskGate:
    def __init__(self, patience: float | None) -> None:
        """With no patience given, every mask is waited for, so timing never changes a step."""
        self._patience = patience
        self._slow: dict[Sequence, Constraint] = {}

    def hold_slow(self) -> None:
        """Before a step is planned."""
        for sequence, constraint in list(self._slow.items()):
            if constraint.is_slow:
                sequence.is_held = sequence.pending > 0 or not constraint.request().done()
            else:
                sequence.is_held = False
                del self._slow[sequence]

    def is_slow(self, sequence: Sequence) -> bool:
        return sequence in self._slow

    def collect(
        self, indices: list[LogitsIndex], constraints: Mapping[Sequence, Constraint]
    ) -> list[Sequence]:
        """Wait for the masks of a step's rows. Returns the sequences whose masks are late."""
        asked = {
            constraints[index.sequence].request(index.drafts): index.sequence
            for index in indices
            if index.sequence in constraints and index.target < 0
        }
        missing = wait(asked, self._patience).not_done
        late = dict.fromkeys(sequence for future, sequence in asked.items() if future in missing)
        for sequence in late:
            constraints[sequence].was_late()
        if self._patience is not None:
            self._slow |= {s: constraints[s] for s in asked.values() if constraints[s].is_slow}
        return list(late)

    def forget(self, sequence: Sequence) -> None:
        self._slow.pop(sequence, None)
