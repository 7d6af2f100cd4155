"""The step loop: schedule, execute, and hand the results to the tasks. One thread drives it."""

from collections import Counter
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from jaxinfer.engine.constraint import Constraint
from jaxinfer.engine.mask_gate import MaskGate
from jaxinfer.engine.task_factory import TaskFactory
from jaxinfer.engine.tasks import Branching, Task
from jaxinfer.executor.interface import Executor, Forward, Pending, Sample
from jaxinfer.executor.sampling_inputs import ROW, sampler_rows
from jaxinfer.frontend.grammar.messages import Answer
from jaxinfer.frontend.request import Output, Request
from jaxinfer.scheduling.plan import Step
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequence import Owner, Sequence

FIRST_WEIGHT_VERSION = "default"  # as in vLLM


class SchedulerStats(NamedTuple):
    running: int
    waiting: int
    num_blocks: int
    used_blocks: float  # held by a sequence
    preemptions: int
    draft_tokens: int = 0
    accepted_tokens: int = 0
    running_adapters: tuple[str, ...] = ()
    waiting_adapters: tuple[str, ...] = ()
    prompt_tokens: int = 0  # computed or found in the cache, and each only once for a request
    step_tokens: int = 0  # all that the steps have computed
    # Steps by their tokens, rounded up to a power of two, and drafts by their accepted tokens.
    # These are copies that nothing changes, so other threads may read them.
    step_sizes: Counter[int] = Counter()  # noqa: RUF012
    verified_drafts: Counter[int] = Counter()  # noqa: RUF012


class InFlight(NamedTuple):
    step: Step
    results: Pending  # one for each of the step's logits indices
    overlaps: bool  # whether the next step may be planned before they are read


class _Unverified(NamedTuple):
    """A finished reply's last output, which waits for the check against its grammar."""

    constraint: Constraint
    output: Output
    verdict: Future[Answer]


class EngineCore:
    draft_executor: Executor | None = None

    def __init__(self, executor: Executor, scheduler: Scheduler, factory: TaskFactory) -> None:
        self.executor = executor
        self.scheduler = scheduler
        self._factory = factory
        self._weight_version = FIRST_WEIGHT_VERSION
        self._tasks: dict[Sequence, Task] = {}
        self._open: dict[Request, set[Task]] = {}
        self._constraints: dict[Sequence, Constraint] = {}
        self._gate = MaskGate(factory.mask_patience)
        self._unverified: dict[Task, _Unverified] = {}
        self._settings = np.zeros(executor.info.num_slots, ROW)  # by slot
        self._prompt_counted: dict[Request, int] = {}  # tokens of each open request
        self._prompt_tokens = self._step_tokens = 0
        self._step_sizes: Counter[int] = Counter()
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
        return outputs + self._verified() if self._unverified else outputs

    def launch(self) -> None:
        """Schedule the next step and submit its forward pass, once for each call of `step`."""
        if self._has_launched:
            return
        self._gate.hold_slow()
        may_plan = self._in_flight is None or self._in_flight.overlaps
        self._has_launched, self._launched = True, self._schedule() if may_plan else None
        if self._launched:
            self.executor.submit(Forward(self._launched.plan))
            for task in map(self._tasks.__getitem__, self._launched.admitted):
                self._settings[task.sequence.slot] = task.settings
                for command in task.on_admitted():
                    self.executor.submit(command)

    def settle(self) -> list[Output]:
        """Finish the steps that are under way, and start no other."""
        outputs = self.step() if self._has_launched else []
        self._has_launched, self._launched = True, None
        return outputs + self.step()

    def reset_cache(self) -> None:
        """After `settle`. Nothing that was computed is used again: running sequences recompute."""
        self.scheduler.reset()
        for task in self._tasks.values():
            task.on_reset()

    def set_weight_version(self, version: str) -> None:
        """After `settle`."""
        self._weight_version = version
        for task in self._tasks.values():
            task.use_weights(version)

    def _schedule(self) -> Step | None:
        return self.scheduler.schedule()

    def _process(self, in_flight: InFlight) -> list[Output]:
        outputs = []
        results = in_flight.results.result()
        self._count(in_flight.step)
        for index, result in zip(in_flight.step.logits_indices, results, strict=True):
            task = self._tasks.get(index.sequence)  # None if it has ended since the step began
            output = task and task.update(index, result)
            if isinstance(output, Branching):
                outputs += self._branch(output)
            elif task and output:
                if task.followers:
                    outputs += self._release_followers(task, output)
                if not output.finish_reason or self._finish(task, output):
                    outputs.append(output)
        return outputs

    def _count(self, step: Step) -> None:
        """A prompt counts as far as any of its sequences has got, so no token counts twice."""
        if size := len(step.plan.inputs.token_ids):
            self._step_tokens += size
            self._step_sizes[1 << (size - 1).bit_length()] += 1
        for sequence, end in step.prompt_ends.items():
            if (task := self._tasks.get(sequence)) and end > self._prompt_counted[task.request]:
                self._prompt_tokens += end - self._prompt_counted[task.request]
                self._prompt_counted[task.request] = end

    def _branch(self, branching: Branching) -> list[Output]:
        for task in branching.ended:
            self._remove(task)
            self._forget(task)
        for parent, child in branching.forks:
            self.scheduler.fork(parent.sequence, child.sequence)
            self._track(child)
        for task, token in branching.next_tokens:
            task.sequence.append(token)
        return branching.outputs

    def _release_followers(self, task: Task, first: Output) -> list[Output]:
        """They share the prompt's scores, and so also a failure to compute them."""
        followers, task.followers = task.followers, []
        if first.finish_reason == "error":
            return [Output.error(task.request, f.index, str(first.stop_reason)) for f in followers]
        self._start(followers)
        return []

    def _finish(self, task: Task, output: Output) -> bool:
        """Returns whether its last output can be delivered now."""
        verdict, output.weight_versions = None, task.weight_versions
        if (constraint := task.constraint) and output.finish_reason == "stop":
            verdict = constraint.verify(output, self._factory.tokenizer.token_bytes)
        self._remove(task)
        if constraint and verdict:
            self._unverified[task] = _Unverified(constraint, output, verdict)
        else:
            self._forget(task)
        return verdict is None

    def _verified(self) -> list[Output]:
        outputs = []
        for task, (constraint, output, verdict) in list(self._unverified.items()):
            if verdict.done() or self._factory.mask_patience is None:
                outputs.append(constraint.conclude(output, verdict))
                del self._unverified[task]
                self._forget(task)
        return outputs

    def _sample(self, step: Step) -> InFlight:
        indices = [index for index in step.logits_indices if index.sequence in self._tasks]
        if self._constraints and (late := self._gate.collect(indices, self._constraints)):
            # Their hidden states are lost with this step, so they resume from the prefix cache.
            for sequence in late:
                sequence.pending -= 1
                self.scheduler.preempt(sequence)
            indices = [index for index in indices if index.sequence.slot >= 0]
            step = step._replace(drafts={s: d for s, d in step.drafts.items() if s.slot >= 0})
        masks = {
            row: mask
            for row, index in enumerate(indices)
            if (mask := self._tasks[index.sequence].token_mask(index)) is not None
        }
        results = self.executor.submit(Sample(sampler_rows(indices, self._settings), masks))
        overlaps = all(self._tasks[index.sequence].overlaps for index in indices)
        return InFlight(step._replace(logits_indices=indices), results, overlaps)

    def add(self, request: Request, owner: Owner | None = None) -> None:
        self._start(self._factory.create(request, owner or Owner(request.priority)))

    def _start(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.scheduler.add(task.sequence)
            task.use_weights(self._weight_version)
            self._track(task)

    def _track(self, task: Task) -> None:
        self._tasks[task.sequence] = task
        self._open.setdefault(task.request, set()).add(task)
        self._prompt_counted.setdefault(task.request, 0)
        if task.constraint:
            self._constraints[task.sequence] = task.constraint

    def abort(self, request: Request) -> list[Output]:
        """Returns a last output for each choice that had not ended."""
        outputs: dict[int, Output] = {}
        for task in sorted(self._open.get(request, ()), key=lambda task: task.index):
            last = Output(request, task.index, weight_versions=task.weight_versions)
            if task in self._unverified:
                _, last, verdict = self._unverified.pop(task)
                verdict.cancel()
            else:
                self._remove(task)
            self._forget(task)
            outputs |= {index: Output(request, index) for index in task.choices}
            outputs[task.index] = last
        for output in outputs.values():
            output.finish_reason, output.stop_reason = "abort", None
        return list(outputs.values())

    def _remove(self, task: Task) -> None:
        self.scheduler.remove(task.sequence, task.is_corrupt)
        del self._tasks[task.sequence]
        if task.constraint:
            self._constraints.pop(task.sequence).close()
            self._gate.forget(task.sequence)

    def _forget(self, task: Task) -> None:
        self._open[task.request].remove(task)
        if not self._open[task.request]:
            del self._open[task.request], self._prompt_counted[task.request]

    @property
    def requests(self) -> list[Request]:
        return list(self._open)

    @property
    def has_requests(self) -> bool:
        return bool(self._open)

    @property
    def is_stalled(self) -> bool:
        """Whether all that it has waits for a grammar's worker."""
        return self.has_requests and self._in_flight is None and not self._has_launched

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
            running_adapters=scheduler.adapters.in_use,
            waiting_adapters=tuple(scheduler.waiting.adapters),
            prompt_tokens=self._prompt_tokens,
            step_tokens=self._step_tokens,
            step_sizes=self._step_sizes.copy(),
        )
