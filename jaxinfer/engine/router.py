"""Copies of a model behind one interface, and the choice of one for each request."""

import time
from collections import OrderedDict

from jaxinfer.engine.core import EngineCore, SchedulerStats
from jaxinfer.executor.device import Runner
from jaxinfer.frontend.request import Output, Request
from jaxinfer.platform.profiling import Profiler
from jaxinfer.scheduling.block_pool import page_key, root_key

POLL_SECONDS = 1e-4
PREFIX_STEP = 64  # tokens; shorter shared prefixes are not worth an uneven load
REMEMBERED_PREFIXES = 1 << 16
# A replica that holds a request's prefix gets it unless it has this many more replies to make.
EXTRA_LOAD = 8


class DataParallelRouter:
    """One thread drives them all: launches do not wait, and the GIL would serialize threads."""

    def __init__(
        self, engines: list[EngineCore], runners: list[Runner], profiler: Profiler | None = None
    ) -> None:
        self.engines = engines
        self.runners = runners  # the drafts' too
        self._profiler = profiler
        self.slots = sum(engine.runner.sizes.slots for engine in engines)
        self.page_size = engines[0].runner.page_size
        self._prefixes = [OrderedDict[bytes, None]() for _ in engines]

    @property
    def busy(self) -> bool:
        return any(engine.busy for engine in self.engines)

    def load(self) -> SchedulerStats:
        return SchedulerStats(
            *map(sum, zip(*(engine.load() for engine in self.engines), strict=True))
        )

    def add(self, request: Request) -> None:
        self.engines[self._route(request) if len(self.engines) > 1 else 0].add(request)

    def abort(self, request: Request) -> None:
        for engine in self.engines:
            engine.abort(request)

    def step(self) -> list[Output]:
        """Advance whichever replicas are done first, so that none waits for another's prefill."""
        busy = [engine for engine in self.engines if engine.busy]
        if self._profiler and busy:
            self._profiler.before_step()
        if len(busy) > 1:
            for engine in busy:
                engine.launch()
            while not (ready := [engine for engine in busy if engine.has_results]):
                time.sleep(POLL_SECONDS)
            busy = ready
        outputs = [output for engine in busy for output in engine.step()]
        if self._profiler:
            self._profiler.after_step(self.busy)
        return outputs

    def _route(self, request: Request) -> int:
        """The replica that has seen the longest part of the prompt, or else the least loaded."""
        keys, ids = [root_key(request.cache_salt)], request.prompt_ids
        for end in range(PREFIX_STEP, len(ids) + 1, PREFIX_STEP):
            keys.append(page_key(keys[-1], ids[end - PREFIX_STEP : end]))
        del keys[0]
        loads = [load.running + load.waiting for load in map(EngineCore.load, self.engines)]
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
