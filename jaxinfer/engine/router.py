"""Data parallelism: several engines behind one interface, and the choice of one for a request."""

import operator
import time
from collections import OrderedDict
from functools import reduce
from typing import Protocol

from jaxinfer.engine.core import EngineCore, SchedulerStats
from jaxinfer.frontend.request import Output, Request
from jaxinfer.scheduling.block_pool import block_key, root_key
from jaxinfer.scheduling.sequence import Owner

POLL_SECONDS = 1e-4
STALL_SECONDS = 5e-4
PREFIX_STEP = 64  # tokens; shorter shared prefixes are not worth an uneven load
REMEMBERED_PREFIXES = 1 << 16
# A request goes to the replica with its prefix, unless that has this many more sequences.
EXTRA_LOAD = 8


class StepObserver(Protocol):
    def before_step(self) -> None: ...

    def after_step(self, is_busy: bool) -> None: ...


class DataParallelRouter:
    """One thread drives all the replicas: their launches do not block, so more would not help."""

    def __init__(self, engines: list[EngineCore], observer: StepObserver | None = None) -> None:
        self.engines = engines
        self.num_slots = sum(engine.executor.info.num_slots for engine in engines)
        self.block_size = engines[0].executor.info.cache_layout.block_size
        self._observer = observer
        self._prefixes = [OrderedDict[bytes, None]() for _ in engines]

    @property
    def busy(self) -> bool:
        return any(engine.busy for engine in self.engines)

    def stats(self) -> SchedulerStats:
        by_field = zip(*(engine.stats() for engine in self.engines), strict=True)
        return SchedulerStats._make(reduce(operator.add, values) for values in by_field)

    def add(self, request: Request, owner: Owner | None = None) -> None:
        self.engines[self._route(request) if len(self.engines) > 1 else 0].add(request, owner)

    def abort(self, request: Request) -> list[Output]:
        return [output for engine in self.engines for output in engine.abort(request)]

    def abort_all(self) -> list[Output]:
        requests = [request for engine in self.engines for request in engine.requests]
        return [output for request in requests for output in self.abort(request)]

    def settle(self) -> list[Output]:
        return [output for engine in self.engines for output in engine.settle()]

    def reset_cache(self) -> None:
        for engine, prefixes in zip(self.engines, self._prefixes, strict=True):
            engine.reset_cache()
            prefixes.clear()

    def step(self) -> list[Output]:
        """Advance whichever replicas are done first, so that none waits for another's prefill."""
        if self._observer and self.has_requests:
            self._observer.before_step()
        busy = [engine for engine in self.engines if engine.busy]
        if len(busy) > 1:
            for engine in busy:
                engine.launch()
            while not (ready := [engine for engine in busy if engine.has_results]):
                time.sleep(POLL_SECONDS)
            busy = ready
        outputs = [output for engine in busy for output in engine.step()]
        if not outputs and busy and all(engine.is_stalled for engine in busy):
            time.sleep(STALL_SECONDS)
        if self._observer:
            self._observer.after_step(self.has_requests)
        return outputs

    @property
    def has_requests(self) -> bool:
        return any(engine.has_requests for engine in self.engines)

    def _route(self, request: Request) -> int:
        """The replica that has seen the longest part of the prompt, or else the least loaded."""
        keys, ids = [root_key(request.cache_salt, request.adapter)], request.prompt_ids
        for end in range(PREFIX_STEP, len(ids) + 1, PREFIX_STEP):
            keys.append(block_key(keys[-1], ids[end - PREFIX_STEP : end]))
        del keys[0]
        loads = [stats.running + stats.waiting for stats in map(EngineCore.stats, self.engines)]
        chosen = min(
            (index for index, load in enumerate(loads) if load <= min(loads) + EXTRA_LOAD),
            key=lambda index: (-sum(key in self._prefixes[index] for key in keys), loads[index]),
        )
        seen = self._prefixes[chosen]
        for key in keys:
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) > REMEMBERED_PREFIXES:
            seen.popitem(last=False)
        return chosen
