"""Draft tokens from a small model, which has its own scheduler, KV cache and prefix cache."""

import numpy as np

from jaxinfer.executor.interface import Executor, Forward, Pending, Sample
from jaxinfer.executor.sampling_inputs import sampler_rows
from jaxinfer.scheduling.plan import Drafts, LogitsIndex
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequence import Sequence


class DraftModelProposer:
    """Each sequence has a shadow in the draft model, which catches up when drafts are wanted.

    A shadow is sampled with its sequence's own noise, so where the two models agree on the
    distribution, they also agree on the token.
    """

    def __init__(self, executor: Executor, scheduler: Scheduler) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self._shadows: dict[Sequence, Sequence] = {}

    def can_propose(self, sequence: Sequence) -> bool:
        return True

    def propose(self, wanted: dict[Sequence, int], settings: np.ndarray) -> Drafts:
        for preempted in [sequence for sequence in self._shadows if sequence.slot < 0]:
            self.forget(preempted)
        owners = {self._shadow(sequence, count): sequence for sequence, count in wanted.items()}
        steps: list[tuple[list[LogitsIndex], Pending]] = []
        preemptions = self._scheduler.preemptions
        # Drafted tokens stay on the device between these steps, so a preemption loses them.
        while len(steps) < max(wanted.values()) and self._scheduler.preemptions == preemptions:
            if not (step := self._scheduler.schedule()):
                break
            self._executor.submit(Forward(step.plan))
            indices = [index for index in step.logits_indices if index.sequence in owners]
            shadows = [index.sequence for index in indices]
            own = np.zeros_like(settings)
            own[[s.slot for s in shadows]] = settings[[owners[s].slot for s in shadows]]
            own["has_penalties"] = own["wants_logprobs"] = False
            steps.append((indices, self._executor.submit(Sample(sampler_rows(indices, own), {}))))
        drafts: dict[Sequence, list[int]] = {}
        for indices, pending in steps:
            for index, result in zip(indices, pending.result(), strict=True):
                drafts.setdefault(owners[index.sequence], []).append(result.token)
        for shadow in self._shadows.values():  # roll back to the confirmed tokens
            known = len(shadow.tokens)
            shadow.pending, shadow.max_length = 0, known + 1
            shadow.computed = min(shadow.computed, known)
        return drafts

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._scheduler.remove(shadow)

    def reset_cache(self) -> None:
        for sequence in list(self._shadows):
            self.forget(sequence)
        self._scheduler.reset()

    def _shadow(self, sequence: Sequence, count: int) -> Sequence:
        """The sequence's shadow, with its latest tokens, and room for `count` more."""
        shadow = self._shadows.get(sequence)
        if shadow is None:
            shadow = Sequence(list(sequence.tokens), sequence.max_length, sequence.cache_salt)
            self._shadows[sequence] = shadow
            self._scheduler.add(shadow)
        shadow.tokens += sequence.tokens[len(shadow.tokens) :]
        shadow.max_length = len(shadow.tokens) + count
        return shadow
