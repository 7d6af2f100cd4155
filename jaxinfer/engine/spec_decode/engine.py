"""The engine with speculation: which sequences get draft tokens, and how many."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jaxinfer.config.speculative import SpeculativeConfig
from jaxinfer.engine.core import EngineCore, InFlight, SchedulerStats
from jaxinfer.engine.task_factory import TaskFactory
from jaxinfer.engine.tasks import Task
from jaxinfer.executor.interface import Executor
from jaxinfer.frontend.request import Output
from jaxinfer.scheduling.plan import Drafts, Step
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequence import Sequence

LONGEST_PAUSE = 64  # tokens


class Proposer(Protocol):
    def can_propose(self, sequence: Sequence) -> bool: ...

    def propose(self, wanted: dict[Sequence, int], settings: np.ndarray) -> Drafts:
        """Up to the wanted count for each. `settings` has the sampler's ROW for each slot."""

    def forget(self, sequence: Sequence) -> None: ...

    def reset_cache(self) -> None: ...


@dataclass(slots=True)
class _Backoff:
    depth: int = 3  # how many tokens to draft next
    pause: int = 0  # tokens without drafts, after the last rejection
    resume_at: int = 0  # the length at which that pause ends


class SpeculativeEngine(EngineCore):
    """Drafts get longer while they are accepted. If the first token is rejected, the sequence
    gets none for a while, and that pause doubles each time."""

    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        factory: TaskFactory,
        proposer: Proposer,
        config: SpeculativeConfig,
    ) -> None:
        super().__init__(executor, scheduler, factory)
        self._proposer = proposer
        self._config = config
        self._backoffs: defaultdict[Sequence, _Backoff] = defaultdict(_Backoff)
        self._drafted = self._accepted = 0
        self._verified_drafts: Counter[int] = Counter()

    def stats(self) -> SchedulerStats:
        stats = super().stats()
        return stats._replace(
            draft_tokens=self._drafted,
            accepted_tokens=self._accepted,
            verified_drafts=self._verified_drafts.copy(),
        )

    def reset_cache(self) -> None:
        super().reset_cache()
        self._proposer.reset_cache()

    def _schedule(self) -> Step | None:
        """A draft starts from the latest token, and a sequence's length is unknown until its
        drafts are verified. So steps do not overlap before or after a step with drafts."""
        wanted = self._wanted()
        if self._in_flight and (wanted or self._in_flight.step.drafts):
            return None
        drafts = {}
        proposed = self._proposer.propose(wanted, self._settings) if wanted else {}
        for sequence, tokens in proposed.items():
            if usable := self._tasks[sequence].usable_drafts(tokens):
                drafts[sequence] = usable
            else:
                self._record(sequence, drafted=len(tokens), accepted=0)
        return self.scheduler.schedule(drafts)

    def _process(self, in_flight: InFlight) -> list[Output]:
        lengths = {sequence: len(sequence.tokens) for sequence in in_flight.step.drafts}
        outputs = super()._process(in_flight)
        for sequence, drafts in in_flight.step.drafts.items():
            if task := self._tasks.get(sequence):
                added = sequence.tokens[lengths[sequence] :]
                self._record(sequence, drafted=len(drafts), accepted=len(added) - 1)
                for command in task.on_verified(added):
                    self.executor.submit(command)
        return outputs

    def _remove(self, task: Task) -> None:
        super()._remove(task)
        self._backoffs.pop(task.sequence, None)
        self._proposer.forget(task.sequence)

    def _wanted(self) -> dict[Sequence, int]:
        """How many draft tokens to ask for, for each decoding sequence that is not paused."""
        if len(self.scheduler.running) >= self._config.disable_by_batch_size:
            return {}
        wanted = {}
        for sequence in self.scheduler.running:
            backoff, known = self._backoffs[sequence], len(sequence.tokens)
            room = sequence.max_length - 1 - known
            is_due = known > max(sequence.prompt_length, backoff.resume_at) and room > 0
            is_decoding = sequence.uncomputed == 1 and not self._gate.is_slow(sequence)
            if is_due and is_decoding and self._proposer.can_propose(sequence):
                wanted[sequence] = min(backoff.depth, room, self._config.num_speculative_tokens)
        return wanted

    def _record(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._drafted += drafted
        self._accepted += accepted
        self._verified_drafts[accepted] += 1
        backoff = self._backoffs[sequence]
        if accepted == drafted:
            backoff.depth = min(2 * backoff.depth, self._config.num_speculative_tokens)
        else:
            backoff.depth = max(accepted + 1, backoff.depth // 2)
        backoff.pause = 0 if accepted else min(2 * backoff.pause + 1, LONGEST_PAUSE)
        backoff.resume_at = len(sequence.tokens) - 1 + backoff.pause
