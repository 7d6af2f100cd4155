"""The step loop: schedule, execute, and hand the results to the tasks. One thread drives it."""

from typing import NamedTuple

import numpy as np

from jaxinfer.engine.tasks import Task, TaskFactory
from jaxinfer.executor.interface import Executor, Forward, Pending, Sample
from jaxinfer.executor.sampling_inputs import ROW, sampler_rows
from jaxinfer.frontend.request import Output, Request
from jaxinfer.scheduling.plan import Step
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequence import Sequence


class SchedulerStats(NamedTuple):
    running: int
    waiting: int
    num_blocks: int
    used_blocks: float  # held by a sequence
    preemptions: int
    draft_tokens: int = 0
    accepted_tokens: int = 0


class InFlight(NamedTuple):
    step: Step
    results: Pending  # one for each of the step's logits indices


class EngineCore:
    def __init__(self, executor: Executor, scheduler: Scheduler, factory: TaskFactory) -> None:
        self.executor = executor
        self.scheduler = scheduler
        self._factory = factory
        self._tasks: dict[Sequence, Task] = {}
        self._open: dict[Request, set[Task]] = {}
        self._settings = np.zeros(executor.info.num_slots, ROW)  # by slot
        self._has_launched = False
        self._launched: Step | None = None  # its forward pass is submitted, and its sampling not
        self._in_flight: InFlight | None = None

    def step(self) -> list[Output]:
        """Start a step, and return the outputs of the one before it.

        The host reads step N while the device runs the forward pass of step N + 1. So the device
        never waits, and the sampling of N + 1 can still depend on every earlier token.
        """
        self.launch()
        outputs = self._process(self._in_flight) if self._in_flight else []
        self._in_flight = self._sample(self._launched) if self._launched else None
        self._has_launched = False
        return outputs

    def launch(self) -> None:
        """Schedule the next step and submit its forward pass, once for each call of `step`."""
        if self._has_launched:
            return
        self._has_launched, self._launched = True, self._schedule()
        if self._launched:
            self.executor.submit(Forward(self._launched.plan))
            for task in map(self._tasks.__getitem__, self._launched.admitted):
                self._settings[task.sequence.slot] = task.settings
                for command in task.on_admitted():
                    self.executor.submit(command)

    def _schedule(self) -> Step | None:
        return self.scheduler.schedule()

    def _process(self, in_flight: InFlight) -> list[Output]:
        outputs = []
        results = in_flight.results.result()
        for index, result in zip(in_flight.step.logits_indices, results, strict=True):
            task = self._tasks.get(index.sequence)  # None if it has ended since the step began
            if task and (output := task.update(index, result)):
                outputs.append(output)
                if output.finish_reason:
                    self._remove(task)
        return outputs

    def _sample(self, step: Step) -> InFlight:
        indices = [index for index in step.logits_indices if index.sequence in self._tasks]
        masks = {
            row: mask
            for row, index in enumerate(indices)
            if (mask := self._tasks[index.sequence].token_mask(index)) is not None
        }
        results = self.executor.submit(Sample(sampler_rows(indices, self._settings), masks))
        return InFlight(step._replace(logits_indices=indices), results)

    def add(self, request: Request) -> None:
        for task in self._factory.create(request):
            self.scheduler.add(task.sequence)
            self._tasks[task.sequence] = task
            self._open.setdefault(request, set()).add(task)

    def abort(self, request: Request) -> None:
        for task in sorted(self._open.get(request, ()), key=lambda task: task.index):
            self._remove(task)

    def _remove(self, task: Task) -> None:
        self.scheduler.remove(task.sequence, task.is_corrupt)
        del self._tasks[task.sequence]
        self._open[task.request].remove(task)
        if not self._open[task.request]:
            del self._open[task.request]

    @property
    def has_requests(self) -> bool:
        return bool(self._tasks)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return self.has_requests or self._has_launched or self._in_flight is not None

    @property
    def has_results(self) -> bool:
        """Whether `step` would return without waiting for the device."""
        return self._in_flight is None or self._in_flight.results.done()

    def stats(self) -> SchedulerStats:
        scheduler = self.scheduler
        return SchedulerStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            num_blocks=scheduler.cache.num_blocks,
            used_blocks=scheduler.cache.used_blocks,
            preemptions=scheduler.preemptions,
        )
