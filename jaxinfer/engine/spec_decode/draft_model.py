"""Guessing with a small model, which has its own scheduler, pages and prefix cache."""

import numpy as np

from jaxinfer.executor.device import Launched, Runner
from jaxinfer.executor.sampling_inputs import rows_for
from jaxinfer.scheduling.plan import LogitsIndex
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequence import Sequence


class Draft:
    """Each sequence has a shadow here, which catches up only when guesses are wanted.

    The draft samples with the sequence's own noise, so like distributions give like tokens.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._shadows: dict[Sequence, Sequence] = {}

    def can_guess(self, sequence: Sequence) -> bool:
        return True

    def guess(self, wanted: dict[Sequence, int], settings: np.ndarray) -> dict[Sequence, list[int]]:
        for preempted in [sequence for sequence in self._shadows if sequence.slot < 0]:
            self.forget(preempted)
        owners = {self._shadow(sequence, count): sequence for sequence, count in wanted.items()}
        launches: list[tuple[list[LogitsIndex], Launched]] = []
        preemptions = self._scheduler.preemptions
        # The tokens stay on the device from step to step, so a shadow that loses its slot is lost.
        while len(launches) < max(wanted.values()) and self._scheduler.preemptions == preemptions:
            if not (step := self._scheduler.schedule()):
                break
            self._runner.forward(step.plan)
            readouts = [readout for readout in step.readouts if readout.sequence in owners]
            own = np.zeros_like(settings)
            own[[r.sequence.slot for r in readouts]] = settings[
                [owners[r.sequence].slot for r in readouts]
            ]
            own["has_history"] = own["scored"] = False
            launches.append((readouts, self._runner.sample(rows_for(readouts, own, {}), {})))
        guesses: dict[Sequence, list[int]] = {}
        for readouts, launched in launches:
            tokens = self._runner.read(launched)["token"].tolist()
            for readout, token in zip(readouts, tokens, strict=False):
                guesses.setdefault(owners[readout.sequence], []).append(token)
        for shadow in self._shadows.values():  # back to the tokens that are certain
            known = len(shadow.tokens)
            shadow.pending, shadow.max_length = 0, known + 1
            shadow.computed = min(shadow.computed, known)
        return guesses

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._scheduler.remove(shadow)

    def _shadow(self, sequence: Sequence, count: int) -> Sequence:
        shadow = self._shadows.get(sequence)
        if shadow is None:
            shadow = Sequence(list(sequence.tokens), sequence.max_length, sequence.root_key)
            self._shadows[sequence] = shadow
            self._scheduler.add(shadow)
        shadow.tokens += sequence.tokens[len(shadow.tokens) :]
        shadow.max_length = len(shadow.tokens) + count
        return shadow
